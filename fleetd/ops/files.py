"""The file tools."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from fleetd.fleet.gates import Gate
from fleetd.ops.effects import begin_effects
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.errors import over_limit
from fleetd.protocol.events import FileChangedEvent
from fleetd.protocol.params import Params
from fleetd.workspace.files import reading, search, writing
from fleetd.workspace.paths.confine import locate_writable
from fleetd.workspace.process.programs import finish_in_thread
from fleetd.workspace.results import ToolResult

SEARCH_TIMEOUT = 20.0
_EVENT_CHARS = 100_000

Path = Annotated[str, Meta(min_length=1, max_length=4096)]
Pattern = Annotated[str, Meta(min_length=1, max_length=10_000)]
Folder = Annotated[Path, Meta(description="Where to search. Default: the workspace.")]


class Read(Params, kw_only=True):
    file_path: Path
    offset: Annotated[int, Meta(ge=0, description="The first line to show, counting from 1.")] = 1
    limit: Annotated[int, Meta(ge=1, description="How many lines.")] | None = None


class Glob(Params, kw_only=True):
    pattern: Pattern
    path: Folder | None = None


class Grep(Glob, kw_only=True):
    glob: Annotated[Pattern, Meta(description="Only files that match, such as `*.py`.")] | None = None
    ignore_case: bool = False
    context: Annotated[int, Meta(ge=0, le=20, description="Lines to show around each match.")] = 0
    files_only: Annotated[bool, Meta(description="List only the files.")] = False


class Write(Params, kw_only=True):
    file_path: Path
    content: str


class Edit(Params, kw_only=True):
    file_path: Path
    old_string: str
    new_string: str
    replace_all: bool = False


async def read(request: Request, params: Read) -> ToolResult:
    arguments = (params.file_path, params.offset, params.limit, request.session.secrets.now)
    found = await asyncio.to_thread(reading.read, request.session.workspace, *arguments)
    if found.saw is not None:
        await request.session.secrets.note(found.saw[0])
    return found


async def _search(request: Request, function: Callable[..., str], *args: Any) -> str:
    try:
        return await request.runtime.pool.call(function, request.session.workspace, *args, timeout=SEARCH_TIMEOUT)
    except TimeoutError:
        raise over_limit(f"the search took more than {SEARCH_TIMEOUT:g} seconds: simplify or narrow it") from None


async def glob(request: Request, params: Glob) -> str:
    return await _search(request, search.glob, params.pattern, params.path)


async def grep(request: Request, params: Grep) -> ToolResult:
    options = (params.path, params.glob, params.ignore_case, params.context, params.files_only)
    found = await _search(request, search.grep, params.pattern, *options, request.session.secrets.now)
    return ToolResult(found, masked=True)


async def _change(request: Request, function: Callable[..., writing.Written], path: str, *args: Any) -> ToolResult:
    workspace, session = request.session.workspace, request.session
    real = await asyncio.to_thread(locate_writable, workspace, path)
    await session.secrets.note(real)
    call = await begin_effects(request, writes=True, file=real)
    known = (session.conversation.seen, session.secrets.now)
    written = await finish_in_thread(function, workspace, path, *args, *known)
    event = FileChangedEvent(agent=session.agent.id, tree=session.tree.id, path=written.path, call=call.id)
    # An editor may write these texts to the file, so texts with secrets are left out, and never masked.
    if not written.has_secrets and len(written.old_text or "") + len(written.new_text) <= _EVENT_CHARS:
        event.old_text, event.new_text = written.old_text, written.new_text
    request.committer.events.emit(session.agent, event)
    return ToolResult(written.summary, saw=(written.path, written.stamp))


async def write(request: Request, params: Write) -> ToolResult:
    return await _change(request, writing.write, params.file_path, params.content)


async def edit(request: Request, params: Edit) -> ToolResult:
    return await _change(
        request, writing.edit, params.file_path, params.old_string, params.new_string, params.replace_all
    )


_READ = (
    "Read a text file, with line numbers, or look at an image. Paths are relative to the workspace, and no file tool "
    "reaches outside it. A long file comes in parts."
)
_GLOB = "List the files whose paths match a pattern, such as `src/**/*.py`. It skips what .gitignore names."
_GREP = "Search the contents of files for a regular expression (Python syntax). It skips what .gitignore names."
_WRITE = (
    "Create a file, and any folders above it, or replace the whole of one. To replace a file you must have read it "
    "since it last changed. For part of a file, `edit` is cheaper."
)
_EDIT = (
    "Replace `old_string` in a file. It must match exactly, without the line numbers of `read`, and only once unless "
    "`replace_all` is set. Line ends are kept for you. It is refused if the file changed since you read it."
)
OPERATIONS = [
    Operation("read", Gate.ALWAYS, Via.TOOL, Read, read, _READ),
    Operation("glob", Gate.ALWAYS, Via.TOOL, Glob, glob, _GLOB),
    Operation("grep", Gate.ALWAYS, Via.TOOL, Grep, grep, _GREP),
    Operation("write", Gate.WRITES, Via.TOOL, Write, write, _WRITE),
    Operation("edit", Gate.WRITES, Via.TOOL, Edit, edit, _EDIT),
]
