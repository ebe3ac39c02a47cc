"""The files that tools leave behind and make again when they need them. They are nobody's work."""

import os

from fleetd.workspace.paths.dependency_folders import holds_dependencies
from fleetd.workspace.paths.gitpaths import REGENERABLE, has_cache_tag

# No person gives these names to their own files, so they count even where a repository does not ignore them.
_FOLDERS = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".nyc_output")
_FILES = (".coverage", ".eslintcache", ".stylelintcache", ".phpunit.result.cache")
_FILE_ENDINGS = (".pyc", ".tsbuildinfo")
_IGNORED_FOLDERS = REGENERABLE | {".eggs", ".turbo", ".next", ".nuxt", ".svelte-kit", ".parcel-cache", ".vite"}


def is_leftover(root: str, path: str, *, ignored: bool) -> bool:
    """`path` is untracked, and is spelt as `git status` spells it: a folder ends with a slash."""
    *folders, file = path.split("/")
    if file in _FILES or file.endswith(_FILE_ENDINGS):
        return True
    if any(name in _FOLDERS or name.endswith(".egg-info") for name in folders):
        return True
    if not ignored:
        return False
    above = [os.path.join(root, *folders[: depth + 1]) for depth in range(len(folders))]
    return not _IGNORED_FOLDERS.isdisjoint(folders) or any(
        has_cache_tag(folder) or holds_dependencies(folder, ignored=True) for folder in above
    )
