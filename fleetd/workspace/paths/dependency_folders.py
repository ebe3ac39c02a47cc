"""Which of the folders that git does not track hold a project's installed dependencies."""

from fleetd.workspace.paths import lookups

_ALWAYS = ("/node_modules", "/bower_components", "/__pypackages__", "/.husky/_")
_MARKS = ("pyvenv.cfg", "conda-meta")
# A person may give these names to a folder of their own, so they count only where the repository ignores them.
_WHEN_IGNORED = (
    "/vendor", "/vendor/bundle", "/deps", "/Pods", "/jspm_packages", "/elm-stuff", "/.dart_tool", "/.pixi", "/.direnv",
    "/.yarn/cache", "/.yarn/unplugged",
)  # fmt: skip


def holds_dependencies(folder: str, *, ignored: bool) -> bool:
    if folder.endswith(_ALWAYS) or (ignored and folder.endswith(_WHEN_IGNORED)):
        return True
    return any(lookups.lexists(f"{folder}/{mark}") for mark in _MARKS)
