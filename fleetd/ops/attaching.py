"""Capturing the attachments of a prompt or a message. Whatever is wrong with one is refused here, before it is sent."""

import asyncio
import base64
from collections.abc import AsyncIterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fleetd.fleet import mail
from fleetd.fleet.gates import Gate
from fleetd.fleet.records import AgentRecord, ToolLimit
from fleetd.fleet.tree import Tree
from fleetd.fleet.tree_records import Grants
from fleetd.ops.files import DOCUMENT_TIMEOUT
from fleetd.ops.operation import Operation, Request, Via
from fleetd.protocol.errors import invalid, over_limit, wrong_state
from fleetd.protocol.params import Attachment, Upload
from fleetd.protocol.results import Attached, Uploaded
from fleetd.runtime.attachments import Stored
from fleetd.runtime.secrets import AgentSecrets
from fleetd.runtime.workspaces import workspace_of
from fleetd.workspace.files import attachments
from fleetd.workspace.files.attachments import Converted, Loaded
from fleetd.workspace.paths.confine import Shown, Workspace
from fleetd.workspace.paths.names import one_line
from fleetd.workspace.secrets.masking import Secrets


class Recipient(Struct, frozen=True):
    """What decides how an attachment is read and shown. At `spawn`, the agent does not exist yet."""

    tree: str
    model: str
    workspace: Workspace
    secrets: AgentSecrets
    tool_limits: tuple[ToolLimit, ...]

    @classmethod
    def of(cls, request: Request, tree: Tree, agent: AgentRecord, model: str | None = None) -> "Recipient":
        runtime = request.runtime
        workspace = workspace_of(runtime.places, tree, agent)
        # To the owner, /tmp is the machine's and not the agent's.
        workspace = replace(workspace, shown=tuple(each for each in workspace.shown if each.path == each.real))
        return cls(tree.id, model or agent.model, workspace, runtime.secrets_of(tree, agent), agent.tool_limits)

    @classmethod
    def of_new_tree(
        cls, request: Request, id: str, model: str, cwd: str, grants: Grants, tool_limits: tuple[ToolLimit, ...]
    ) -> "Recipient":
        runtime, shown = request.runtime, tuple(Shown(folder, folder) for folder in grants.add_dirs)
        workspace = Workspace(cwd, runtime.places.hidden, shown, tuple(grants.hide), project=grants.project)
        return cls(id, model, workspace, runtime.secrets_for(grants, cwd), tool_limits)


async def capture(request: Request, to: Recipient, given: Sequence[Attachment | str]) -> tuple[Attached, ...]:
    """The attachments of one message. The model gets each as it is at this moment."""
    contents = list({each.attached: each async for each in _contents(request, to, given)}.values())
    if excess := mail.excess(attached := tuple(each.attached for each in contents)):
        raise invalid(f"The attachments come to more than {excess}. Send them in several messages.")
    await _keep(request, to, contents)
    return attached


async def _contents(request: Request, to: Recipient, given: Sequence[Attachment | str]) -> AsyncIterator[Stored]:
    runtime = request.runtime
    model = await runtime.catalog.model(to.model, runtime.settings.now.of_model(to.model))
    for each in given:
        stored = await _stored(request, to, Attachment(path=each) if isinstance(each, str) else each, model.sees_images)
        if stored.images and not model.sees_images:
            raise invalid(
                f"{to.model} cannot see images, so {stored.attached.name} cannot be attached. Choose another model."
            )
        yield stored


async def _keep(request: Request, to: Recipient, contents: list[Stored]) -> None:
    runtime = request.runtime
    try:
        await asyncio.to_thread(runtime.attachments.keep, to.tree, contents)
    except OSError as error:
        raise wrong_state(f"The attachments cannot be stored in {runtime.places.state}: {error.strerror}.") from None


async def _stored(request: Request, to: Recipient, given: Attachment, sees_images: bool) -> Stored:
    if given.id is not None:
        if stored := await asyncio.to_thread(request.runtime.attachments.find, to.tree, given.id):
            return stored
        raise invalid(f"attachments: this tree has none with the id {given.id}. Use one that `upload` gave for it.")
    if given.path is None:
        loaded = await asyncio.to_thread(_inline, given)
    elif request.caller.id is not None:
        raise invalid("attachments: only the owner can attach by `path`. Send `data` or `text`, or name the file.")
    elif any("read" in limit.denied for limit in to.tool_limits):
        raise invalid(f"{one_line(given.path)} cannot be attached, because a deny rule keeps this agent from reading.")
    else:
        loaded = await asyncio.to_thread(attachments.load, to.workspace, given.path)
    secrets = await to.secrets.refresh()
    loaded = replace(loaded, name=one_line(secrets.mask(given.name or loaded.name)))
    return Stored.of(loaded.name, await _converted(request, loaded, secrets, sees_images))


def _inline(given: Attachment) -> Loaded:
    """The content decides what it is. A `media_type` that says otherwise shows that the content is damaged."""
    if given.data is None:
        return Loaded(given.name or "text", (given.text or "").encode())
    claimed = (given.media_type or "").lower()
    name = given.name or ("image" if claimed.startswith("image/") else "file")
    try:
        loaded = Loaded(name, base64.b64decode("".join(given.data.split()), validate=True))
    except ValueError:
        raise invalid(
            f"attachments: the `data` of {one_line(name)} is not base64. Leave out any `data:` prefix."
        ) from None
    is_binary = claimed == "application/pdf" or (claimed.startswith("image/") and "xml" not in claimed)
    if is_binary and not (loaded.is_image or loaded.is_pdf):
        raise invalid(f"{one_line(name)} is not a PDF, or a PNG, JPEG, GIF or WebP image. Convert it to one of those.")
    return loaded


async def _converted(request: Request, loaded: Loaded, secrets: Secrets, sees_images: bool) -> Converted:
    if not loaded.is_document:
        return await asyncio.to_thread(attachments.convert, loaded, secrets, sees_images)
    try:
        pool = request.runtime.pool
        return await pool.call(attachments.convert, loaded, secrets, sees_images, timeout=DOCUMENT_TIMEOUT)
    except TimeoutError:
        took = f"Reading {loaded.name} took more than {DOCUMENT_TIMEOUT:g} seconds"
        raise over_limit(f"{took}. It may be damaged. If it is not, attach a part of it.") from None


async def upload(request: Request, params: Upload) -> Uploaded:
    tree, agent = request.find(params.id)
    model = None if tree.has_model(agent) else tree.record.grants.worker_model
    to = Recipient.of(request, tree, agent, model)
    contents = [each async for each in _contents(request, to, params.attachments)]
    await _keep(request, to, contents)
    return Uploaded([each.attached for each in contents])


_UPLOAD = (
    "Store attachments for an agent's tree, and send nothing. Any caller in the tree can then attach them by `id`, "
    "which is how a guest gives many workers the same file."
)
OPERATIONS = [Operation("upload", Gate.OWNER, Via.METHOD, Upload, upload, _UPLOAD, Uploaded)]
