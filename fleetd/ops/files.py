"""The file tools."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import replace

from fleetd.fleet.gates import Gate
from fleetd.ops.effects import begin_effects
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.errors import invalid, over_limit
from fleetd.protocol.events import FileChangedEvent
from fleetd.protocol.params import Params
from fleetd.workspace.files import documents, reach, search, writing
from fleetd.workspace.files.grep import OutputMode, Query
from fleetd.workspace.files.grep import grep as search_contents
from fleetd.workspace.files.near_names import note_on
from fleetd.workspace.files.notebook_editing import CellAction, Target
from fleetd.workspace.files.reading import Document
from fleetd.workspace.paths.confine import place_of
from fleetd.workspace.process.programs import finish_in_thread
from fleetd.workspace.results import ToolResult

SEARCH_TIMEOUT = 20.0
DOCUMENT_TIMEOUT = 30.0
_EVENT_CHARS = 100_000
_CELL_ACTION = "Insert `new_string` as that cell, or delete that cell, which starts with `old_string`."

Path = Annotated[str, Meta(min_length=1, max_length=4096)]
Pattern = Annotated[str, Meta(min_length=1, max_length=10_000)]
Count = Annotated[int, Meta(ge=0)]
Folder = Annotated[Path, Meta(description="Where to search. Default: the workspace.")]


class Read(Params, kw_only=True):
    file_path: Path
    offset: Annotated[int, Meta(ge=0, description="The first line or cell to show, counting from 1.")] = 1
    limit: Annotated[int, Meta(ge=1, description="How many.")] | None = None
    pages: Annotated[str, Meta(max_length=200, description="Of a PDF, such as `3` or `1-5`.")] | None = None


class Glob(Params, kw_only=True):
    pattern: Pattern
    path: Folder | None = None


class Grep(Glob, kw_only=True):
    glob: Annotated[Pattern, Meta(description="Only files that match, such as `*.py`.")] | None = None
    type: Annotated[Pattern, Meta(description="Only files of a language, such as `py`.")] | None = None
    output_mode: Annotated[OutputMode, Meta(description="Default: content.")] | None = None
    any_case: bool = field(default=False, name="-i")
    numbers: bool = field(default=True, name="-n")
    after: Count | None = field(default=None, name="-A")
    before: Count | None = field(default=None, name="-B")
    around: Count | None = field(default=None, name="-C")
    head_limit: Count | None = None
    offset: Count = 0
    multiline: bool = False
    # Other names for `-i`, `-C` and an `output_mode`. Stored conversations were shown these, and no new one is.
    ignore_case: bool = False
    context: Count = 0
    files_only: bool = False


class Write(Params, kw_only=True):
    file_path: Path
    content: str


class Edit(Params, kw_only=True):
    file_path: Path
    old_string: str
    new_string: str
    replace_all: bool = False
    cell: Annotated[int, Meta(ge=1, description="Only this cell of a notebook.")] | None = None
    cell_action: Annotated[CellAction, Meta(description=_CELL_ACTION)] | None = None


def _finding_look_alikes(
    handler: Callable[[Request, Any], Awaitable[ToolResult]], param: str = "file_path"
) -> Callable[[Request, Any], Awaitable[ToolResult]]:
    """Give a tool the path as it is on disk, if the model's differs from that only by something invisible."""

    async def handle(request: Request, params: Params) -> ToolResult:
        given, root = getattr(params, param), request.session.workspace.root
        if given is None or (request.session.secrets.has_local_folders and os.path.lexists(os.path.join(root, given))):
            return await handler(request, params)
        path = await asyncio.to_thread(reach.as_on_disk, request.session.workspace, given)
        result = await handler(request, replace(params, **{param: path}))
        if path != given:
            result.text += note_on(*map(request.session.secrets.now.mask, (given, path)))
        return result

    return handle


async def read(request: Request, params: Read) -> ToolResult:
    arguments = (request.session.workspace, params.file_path, params.offset, params.limit, request.session.secrets.now)
    found = reach.read_quickly(*arguments) if request.session.secrets.has_local_folders else None
    found = found or await asyncio.to_thread(reach.read, *arguments)
    if params.pages and isinstance(found, Document) and not found.is_pdf:
        raise invalid("pages is only for a PDF. Choose a notebook's cells with offset and limit.")
    if isinstance(found, Document):
        found = await _read_document(request, found, params)
    if found.saw is not None:
        await request.session.secrets.note(found.saw[0])
    return found


async def _read_document(request: Request, document: Document, params: Read) -> ToolResult:
    arguments = (document, params.offset, params.limit, params.pages, request.session.secrets.now)
    try:
        return await request.runtime.pool.call(documents.read, *arguments, timeout=DOCUMENT_TIMEOUT)
    except TimeoutError:
        advice = "Ask for fewer pages or cells. If one is too much, the file may be damaged."
        raise over_limit(f"Reading {params.file_path} took more than {DOCUMENT_TIMEOUT:g} seconds. {advice}") from None


async def _search(request: Request, function: Callable[..., str], path: str | None, pattern: str, *args: Any) -> str:
    workspace = await asyncio.to_thread(reach.opened_for, request.session.workspace, path, pattern)
    try:
        return await request.runtime.pool.call(function, workspace, *args, timeout=SEARCH_TIMEOUT)
    except TimeoutError:
        raise over_limit(f"the search took more than {SEARCH_TIMEOUT:g} seconds: simplify or narrow it") from None


async def glob(request: Request, params: Glob) -> ToolResult:
    return ToolResult(await _search(request, search.glob, params.path, params.pattern, params.pattern, params.path))


async def grep(request: Request, params: Grep) -> ToolResult:
    around = params.context if params.around is None else params.around
    query = Query(
        params.pattern,
        params.path,
        params.glob,
        params.type,
        ignore_case=params.any_case or params.ignore_case,
        multiline=params.multiline,
        mode=params.output_mode or ("files_with_matches" if params.files_only else "content"),
        before=around if params.before is None else params.before,
        after=around if params.after is None else params.after,
        numbers=params.numbers,
        offset=params.offset,
        limit=params.head_limit,
    )
    found = await _search(request, search_contents, params.path, params.glob or "", query, request.session.secrets.now)
    return ToolResult(found, masked=True)


async def _change(request: Request, function: Callable[..., writing.Written], path: str, *args: Any) -> ToolResult:
    session = request.session
    workspace, real = await asyncio.to_thread(reach.opened_to_change, session.workspace, path)
    await session.secrets.note(real)
    in_workspace = (place := place_of(workspace, real)) is not None and place.real == workspace.root
    if not in_workspace:
        request.runtime.resources.folders.of_agent(session.agent)  # so that its /tmp goes when it ends
    call = await begin_effects(request, writes=in_workspace, file=real)
    known = (session.conversation.seen, session.secrets.now)
    written = await finish_in_thread(function, workspace, path, *args, *known)
    event = FileChangedEvent(agent=session.agent.id, tree=session.tree.id, path=written.path, call=call.id)
    # An editor may write these texts to the file, so texts with secrets are left out, and never masked.
    if not written.has_secrets and len(written.old_text or "") + len(written.new_text) <= _EVENT_CHARS:
        event.old_text, event.new_text = written.old_text, written.new_text
    if in_workspace:
        request.committer.events.emit(session.agent, event)
    return ToolResult(written.summary, saw=(written.path, written.stamp), diff=written.diff)


async def write(request: Request, params: Write) -> ToolResult:
    return await _change(request, writing.write, params.file_path, params.content)


async def edit(request: Request, params: Edit) -> ToolResult:
    function = partial(writing.edit, target=Target(params.cell, params.cell_action))
    return await _change(request, function, params.file_path, params.old_string, params.new_string, params.replace_all)


_READ = (
    "Read a text file, with line numbers, or an image, PDF or notebook. Paths are relative to the workspace. File "
    "tools also reach your own /tmp, and any folders that you were told of. A long file comes in parts."
)
_GLOB = "List the files whose paths match a pattern, such as `src/**/*.py`. It skips what .gitignore names."
_GREP = (
    "Search the contents of files for a regular expression (Python syntax), with ripgrep's options. "
    "It skips what .gitignore names."
)
_WRITE = (
    "Create a file, and any folders above it, or replace the whole of one. To replace a file you must have read it "
    "since it last changed. For part of a file, `edit` is cheaper."
)
_EDIT = (
    "Replace `old_string` in a file, or in a notebook's cells. It must match exactly, without the line numbers of "
    "`read`, and only once unless `replace_all` is set. Line ends are kept for you. It is refused if the file changed "
    "since you read it."
)
OPERATIONS = [
    Operation("read", Gate.ALWAYS, Via.TOOL, Read, _finding_look_alikes(read), _READ),
    Operation("glob", Gate.ALWAYS, Via.TOOL, Glob, _finding_look_alikes(glob, "path"), _GLOB),
    Operation("grep", Gate.ALWAYS, Via.TOOL, Grep, _finding_look_alikes(grep, "path"), _GREP),
    Operation("write", Gate.WRITES, Via.TOOL, Write, _finding_look_alikes(write), _WRITE),
    Operation("edit", Gate.WRITES, Via.TOOL, Edit, _finding_look_alikes(edit), _EDIT),
]
