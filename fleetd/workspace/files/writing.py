"""The `write` and `edit` tools. They block, so call them in a thread."""

import os
import stat
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from msgspec import Struct

from fleetd.protocol.errors import FleetError, invalid, wrong_state
from fleetd.protocol.figures import plural
from fleetd.workspace.encoding import BOM, UTF_8, Decoded, Replacement, decode, ending_like
from fleetd.workspace.files.matching import Change, Part, check_size, find
from fleetd.workspace.files.notebook_editing import ANY_CELL, Target, check_still_valid, edit_notebook
from fleetd.workspace.files.notebook_json import is_notebook, problem_of
from fleetd.workspace.files.reading import contents, stamp_of
from fleetd.workspace.files.short_diff import short_diff
from fleetd.workspace.paths.atomic import fill, staging, version
from fleetd.workspace.paths.confine import Workspace, locate_writable, open_folder, refusal, reopen
from fleetd.workspace.paths.locks import lock_for
from fleetd.workspace.paths.names import printable
from fleetd.workspace.secrets.masking import NO_SECRETS, FileSecrets, Secrets

BY_OWN_COMMAND = "~"
"""It marks the stamp of a file that the agent's own command changed. `edit` accepts that, since it keeps the rest of
the file. `write` does not, since it would replace text that the agent has never seen."""


class Written(Struct, frozen=True):
    """`old_text` is None for a new file. `summary` is for the model. The texts are not masked, but `diff` is."""

    path: str
    stamp: str
    old_text: str | None
    new_text: str
    summary: str
    has_secrets: bool
    diff: str


def write(ws: Workspace, path: str, content: str, seen: Mapping[str, str], secrets: Secrets = NO_SECRETS) -> Written:
    """Create a file, or replace one that this agent has seen as it is now. `seen` maps real paths to stamps."""
    _check_text(content)
    if path.endswith("/"):
        raise invalid(f"{printable(path)} names a folder. Name a file: its folders are made as needed.")

    def rewrite(old: str | None, was_seen: bool, held: FileSecrets) -> tuple[list[Replacement], str]:
        lines = plural(content.count("\n") + (content[-1:] not in ("", "\n")), "line")
        if old is None:
            return [(0, 0, held.restore(content))], f"Created {path} ({lines})."
        if not was_seen:
            raise wrong_state(f"{path} exists, and you have not read it. Read it first, so that nothing is lost.")
        bom = BOM if old.startswith(BOM) else ""
        new = bom + ending_like(old, held.restore(content).removeprefix(bom))
        if _has_cells(path, old):
            check_still_valid(path, new)
        return [(0, len(old), new)], f"Wrote {path} ({lines})."

    return _change(ws, path, seen, secrets, rewrite, create=True)


def edit(
    ws: Workspace,
    path: str,
    old: str,
    new: str,
    replace_all: bool,
    seen: Mapping[str, str],
    secrets: Secrets = NO_SECRETS,
    target: Target = ANY_CELL,
) -> Written:
    """Replace text that occurs once, or everywhere. The match shows that the agent knows the file, read or not."""
    _check_text(old + new)
    if not old.removeprefix(BOM) and (old or target == ANY_CELL):
        raise invalid("old_string is empty. Give the text to replace, or use write for a whole file.")
    if old == new and target.action is None:
        raise invalid("old_string and new_string are the same, so nothing would change. Give the new text.")
    change = Change(old, new, replace_all)

    def rewrite(text: str | None, _was_seen: bool, held: FileSecrets) -> tuple[list[Replacement], str]:
        if text is None:
            raise invalid(f"{path} does not exist. Use write to create it.")
        if _has_cells(path, text):
            return edit_notebook(path, text, change, target, secrets)
        if target != ANY_CELL:
            raise invalid(f"{path} is no valid notebook, so it has no cells. Leave out cell and cell_action.")
        matches = find(path, [Part(text, held.places)], change, held)
        return matches.places[0][1], matches.summary

    return _change(ws, path, seen, secrets, rewrite, create=False)


def _has_cells(path: str, text: str) -> bool:
    return is_notebook(path) and problem_of(text) is None


def _change(
    ws: Workspace,
    path: str,
    seen: Mapping[str, str],
    secrets: Secrets,
    rewrite: Callable[[str | None, bool, FileSecrets], tuple[list[Replacement], str]],
    *,
    create: bool,
) -> Written:
    real = locate_writable(ws, path)
    if real == ws.root:
        raise invalid(f"{path!r} is the workspace's own folder. Name a file.")
    parent, name = os.path.split(real)
    key = printable(real)
    try:
        with lock_for("write", real), ExitStack() as stack:
            folder = open_folder(parent, create=create)
            stack.callback(os.close, folder)
            status, before = _present(path, folder, name)
            known = seen.get(key, "") if create else seen.get(key, "").removeprefix(BY_OWN_COMMAND)
            if before is not None and known and known != stamp_of(before.data):
                raise _stale(path)
            held = FileSecrets(secrets.for_file(real, before), path, before.text if before else "")
            replacements, summary = rewrite(before.text if before else None, key in seen, held)
            after = (before or Decoded("", UTF_8, b"")).replaced(replacements)
            check_size(len(after.data))
            held.check(after.text)
            if after != before:
                _put(path, folder, name, after.data, status)
    except OSError as error:
        raise refusal(path, error) from None
    has_secrets = bool(held.places or secrets.for_file(real, after).find(after.text))
    old, texts = before.text if before else None, [before.text if before else "", after.text]
    if has_secrets:
        texts = list(map(secrets.for_file(real, before).for_file(real, after).mask, texts))
    return Written(key, stamp_of(after.data), old, after.text, summary, has_secrets, short_diff(*texts))


def _present(path: str, folder: int, name: str) -> tuple[os.stat_result | None, Decoded | None]:
    try:
        pinned = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    except FileNotFoundError:
        return None, None
    with ExitStack() as stack:
        stack.callback(os.close, pinned)
        status = os.fstat(pinned)
        if not stat.S_ISREG(status.st_mode):
            raise invalid(f"{path} is a folder, or something else that is no regular file. Name a file.")
        if not status.st_mode & 0o222 or not os.access(name, os.W_OK, dir_fd=folder):
            raise wrong_state(f"{path} is read-only. If it is meant to change, run chmod u+w on it first.")
        check_size(status.st_size)
        stack.callback(os.close, fd := reopen(pinned))
        decoded = decode(contents(fd, status.st_size))
    if decoded is None:
        raise invalid(f"{path} is a binary file, which this would corrupt. Use bash to change or remove it.")
    return status, decoded


def _put(path: str, folder: int, name: str, data: bytes, old: os.stat_result | None) -> None:
    with staging(folder) as staged:
        fill(folder, staged, data, old.st_mode if old else None, copy_metadata_from=name if old else None)
        # The lock keeps out other agents' tools. A person or a command may have written during the sync.
        try:
            now = version(os.lstat(name, dir_fd=folder))
        except FileNotFoundError:
            now = None
        if now != (version(old) if old else None):
            raise _stale(path)
        os.rename(staged, name, src_dir_fd=folder, dst_dir_fd=folder)
    os.fsync(folder)


def _stale(path: str) -> FleetError:
    return wrong_state(f"{path} has changed since you last read it. Read it again, then redo your change.")


def _check_text(text: str) -> None:
    check_size(len(text))
    if printable(text) != text:
        raise invalid("The text holds half of a surrogate pair, which is not Unicode. Remove it.")
