"""Giving a fresh worktree what its checkout has and git does not: dependency folders and local files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from fleetd.workspace.git.worktree_notes import layers_folder
from fleetd.workspace.paths.confine import Workspace, hidden_by_owner, hidden_within
from fleetd.workspace.paths.dependency_folders import holds_dependencies
from fleetd.workspace.paths.gitconfig import small_text
from fleetd.workspace.paths.gitpaths import has_cache_tag, repositories_above
from fleetd.workspace.paths.ignore import Rules, is_ignored
from fleetd.workspace.paths.names import moved, printable, within
from fleetd.workspace.paths.walk import walk
from fleetd.workspace.ready.copying import Copier, Item, is_small, items
from fleetd.workspace.ready.environment import variables_for
from fleetd.workspace.ready.layers import Layer, Supplies, supplies_at
from fleetd.workspace.ready.relocation import Relocation
from fleetd.workspace.secrets.values import is_env_file

# The ignored files that a project needs in order to run. They are read as the first lines of .worktreeinclude.
_USUAL = """
*.egg-info/
_version.py
.pnp.*
.python-version
.tool-versions
local.properties
**/.bundle/config
"""


def supply(ws: Workspace, env: dict[str, str], *, overlays: bool) -> None:
    """Supply the fresh worktree that holds this workspace. With no `overlays`, every folder is copied. This blocks."""
    supplier = _Supplier(ws, overlays)
    supplier.run(local_files=True)
    supplier.supplies.env = variables_for(env, ws, supplier.supplies)
    if supplier.supplies.folders or supplier.supplies.env:  # Saving waits for the disk.
        supplier.supplies.save()


def mend(ws: Workspace, *, overlays: bool) -> None:
    """Share again the folders whose source has gone, as a parent's worktree may have. This blocks."""
    supplies = supplies_at(ws.copies[0][0])
    if lost := [layer for layer in supplies.layers if layer.is_waiting and not layer.has_lower]:
        for layer in lost:
            os.rmdir(layer.place)
        supplier = _Supplier(ws, overlays)
        supplier.supplies = replace(supplies, layers=[layer for layer in supplies.layers if layer not in lost])
        supplier.run(local_files=False)
        supplier.supplies.save()


def _source_of(ws: Workspace) -> str:
    """The nearest checkout that still exists."""
    return next((checkout for _, checkout in ws.copies if os.path.lexists(f"{checkout}/.git")), ws.copies[-1][1])


class _Supplier:
    def __init__(self, ws: Workspace, overlays: bool) -> None:
        self._ws, self._overlays, self._top, self._source = ws, overlays, ws.copies[0][0], _source_of(ws)
        self._source_ws = replace(ws, root=self._source, shown=())
        self._hidden = {*hidden_within(self._source_ws), *hidden_by_owner(self._source_ws)}
        self._inherited = {layer.place: layer for layer in supplies_at(self._source).shared()}
        self._listed = small_text(f"{self._source}/.worktreeinclude")
        self._included = Rules().adding(self._source, _USUAL + self._listed.removeprefix("\ufeff").replace("\r", ""))
        aliases = (alias for alias in ws.aliases if os.path.realpath(alias) == ws.copies[-1][1])
        self.supplies = Supplies(self._top, [*(checkout for _, checkout in ws.copies), *aliases])
        self._relocation = Relocation(self.supplies.checkouts, self._top)

    def run(self, *, local_files: bool) -> None:
        for folder in walk(self._source_ws, self._source):
            base, known = f"{self._source}/{folder.prefix}", set(folder.files)
            with os.scandir(folder.fd) as listing:
                others = [entry for entry in listing if entry.name not in known and entry.name != ".git"]
            for entry in others:
                path, ignored = base + entry.name, entry.name not in folder.folders
                if path in self._hidden or printable(path) != path:
                    continue
                if self._is_dependency(entry, path, ignored=ignored):
                    if not ignored:
                        folder.folders.remove(entry.name)
                    self._give_folder(path)
                elif not ignored and not os.path.isdir(self._place(path)) and os.path.lexists(f"{path}/.git"):
                    folder.folders.remove(entry.name)  # It is another repository, or one of the person's worktrees.
                elif ignored and local_files:
                    self._give_ignored(Item(folder.prefix, entry, folder.fd))

    def _is_dependency(self, entry: os.DirEntry[str], path: str, *, ignored: bool) -> bool:
        if not entry.is_dir(follow_symlinks=False):
            return False
        is_listed_cache = ignored and self._is_included(path, is_folder=True) and has_cache_tag(path)
        return path in self._inherited or is_listed_cache or holds_dependencies(path, ignored=ignored)

    def _place(self, path: str) -> str:
        return moved(path, self._source, self._top)

    def _is_free(self, place: str) -> bool:
        return not os.path.lexists(place) and os.path.realpath(place) == place

    def _is_ignored(self, place: str, *, is_folder: bool) -> bool:
        return is_ignored(next(repositories_above(os.path.dirname(place))), place, is_folder=is_folder)

    def _give_folder(self, path: str) -> None:
        place, inherited = self._place(path), self._inherited.get(path)
        if not self._is_free(place):
            return
        ignored = self._is_ignored(place, is_folder=True)
        if not ignored and not os.path.isdir(os.path.dirname(place)):
            return
        os.makedirs(place)
        self.supplies.folders.append(place)
        stack, target = [inherited.upper, inherited.lower] if inherited else [path], place
        hidden: list[str] = []

        def skip(name: str) -> bool:
            if is_skipped := f"{path}/{name}" in self._hidden:
                hidden.append(name)
            return is_skipped

        # No mount can protect a path inside an overlay, and each mount slows the start of a sandbox.
        if not self._overlays or is_small(stack) or any(within(each, place) for each in self._ws.protected):
            Copier(self._relocation, self._source, path, place).everything(stack, skip)
        else:
            os.makedirs(layers_folder(self._top), 0o700, exist_ok=True)
            layer = Layer(place, stack[-1], tempfile.mkdtemp(dir=layers_folder(self._top)))
            os.mkdir(target := layer.upper)
            copier = Copier(self._relocation, self._source, path, layer.upper)
            if inherited:
                copier.upper_layer(inherited.upper)
            for item in items([layer.upper, layer.lower], skip):
                with suppress(FileNotFoundError, PermissionError):
                    copier.relocate(item)
            for name in hidden:
                if not os.path.isdir(f"{layer.upper}/{name}"):
                    copier.mark_deleted(name)
            self.supplies.layers.append(layer)
        if not ignored:
            Path(target, ".gitignore").unlink(missing_ok=True)
            Path(target, ".gitignore").write_text("*\n")

    def _is_included(self, path: str, *, is_folder: bool) -> bool:
        folder, name = os.path.split(path)
        if self._included.ignore(f"{folder}/", name, is_folder):
            return True
        return folder != self._source and self._is_included(folder, is_folder=True)

    def _give_ignored(self, ignored: Item) -> None:
        """An agent in a subfolder may read no ignored file outside it, so it gets none."""
        for item in self._files_of(ignored):
            path = f"{self._source}/{item.prefix}{item.entry.name}"
            place, is_link = self._place(path), item.entry.is_symlink()
            is_env = item is ignored and is_env_file(path)
            if not (is_env or self._is_included(path, is_folder=False)):
                if not (is_link and holds_dependencies(path, ignored=True)):
                    continue
            elif not within(place, self._ws.root) and not item.entry.name.startswith(".pnp."):
                continue
            if self._is_free(place) and self._is_ignored(place, is_folder=False):
                os.makedirs(os.path.dirname(place), exist_ok=True)
                copier = Copier(self._relocation, self._source, self._source, self._top)
                with suppress(FileNotFoundError, PermissionError):
                    if not (is_env and copier.rewrite(item)):
                        copier.copy(item)

    def _files_of(self, ignored: Item) -> Iterator[Item]:
        prefix = f"{ignored.prefix}{ignored.entry.name}/"
        path = f"{self._source}/{prefix}"[:-1]

        def skip(name: str) -> bool:
            if os.path.basename(name) == ".git" or (inner := f"{path}/{name}") in self._hidden:
                return True
            return os.path.lexists(f"{inner}/.git") or holds_dependencies(inner, ignored=False)

        if not ignored.entry.is_dir(follow_symlinks=False):
            yield ignored
        elif self._listed or self._is_included(path, is_folder=True) or path.endswith("/.bundle"):
            for item in items([path], skip):
                if not item.entry.is_dir(follow_symlinks=False):
                    yield Item(prefix + item.prefix, item.entry, item.fd)
