"""`web_fetch`, which reads a page from a host that the tree may reach."""

import asyncio
from contextlib import suppress
from typing import Annotated
from urllib.parse import unquote

from msgspec import Meta

from fleetd.fleet.gates import Gate
from fleetd.ops import asking
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.errors import invalid, over_limit
from fleetd.protocol.params import Params
from fleetd.runtime.allow_lists import allow_list
from fleetd.workspace.encoding import decode
from fleetd.workspace.network.fetch import Fetcher, Page
from fleetd.workspace.network.markdown import to_markdown
from fleetd.workspace.network.routes import Refused
from fleetd.workspace.results import ToolResult

PAGE_CHARS = 30_000
_ERROR_CHARS = 2_000
_CONVERT_SECONDS = 30.0
_HTML = ("text/html", "application/xhtml+xml")


class WebFetch(Params, kw_only=True):
    url: Annotated[str, Meta(max_length=8_000)]
    offset: Annotated[int, Meta(ge=0, description="Characters to skip, to read on in a long page.")] = 0
    prompt: Annotated[str, Meta(description="What you need it for, for the owner.")] | None = None


async def web_fetch(request: Request, params: WebFetch) -> ToolResult:
    session, notes = request.session, []
    session.secrets.now.refuse_placeholders(f"{params.url} {unquote(params.url)}")

    async def ask(url: str, refusal: Refused) -> None:
        reason = f"{refusal}. {(params.prompt or '')[:2_000]}".strip()
        notes.append(await asking.for_hosts(request, f"web_fetch {url}", [refusal.entry], reason))

    own = request.runtime.processes.server_of(session.agent)
    page = await Fetcher(allow_list(session.tree), ask, own).fetch(params.url)
    text, failed = await _text_of(request, page), page.status >= 400
    secrets = await session.secrets.refresh()
    start, end = (0, _ERROR_CHARS) if failed else (params.offset, params.offset + PAGE_CHARS)
    if start and start >= len(text):
        raise invalid(f"offset: the page has only {len(text):,} characters")
    lines = [f"[The owner allowed this, and said: {secrets.mask_known(note)}]" for note in notes if note]
    lines += (secrets.mask(f"[{page.url} answered {page.status}]"), secrets.mask(text, start, end))
    if end < len(text) and not failed:
        lines.append(f"[{len(text) - end:,} more characters: call again with offset {end}]")
    return ToolResult("\n".join(lines).rstrip(), is_error=failed, masked=True)


async def _text_of(request: Request, page: Page) -> str:
    if page.media_type in _HTML:
        try:
            arguments = (page.body, page.charset, str(page.url))
            return await request.runtime.pool.call(to_markdown, *arguments, timeout=_CONVERT_SECONDS)
        except (TimeoutError, MemoryError):
            raise over_limit(f"{page.url} is too complex to convert. Download it with bash and curl.") from None
    if page.charset and page.media_type.startswith("text/"):
        with suppress(LookupError, ValueError):
            return page.body.decode(page.charset, errors="replace").removeprefix("\ufeff")
    if page.media_type == "application/pdf" or (decoded := await asyncio.to_thread(decode, page.body)) is None:
        raise invalid(f"{page.url} is {page.media_type[:100]}, and not text. Download it with bash and curl.")
    return decoded.text.removeprefix("\ufeff")


_WEB_FETCH = "Get a web page as Markdown. It reaches the hosts that commands do. {other_hosts}"
OPERATIONS = [Operation("web_fetch", Gate.ALWAYS, Via.TOOL, WebFetch, web_fetch, _WEB_FETCH)]
