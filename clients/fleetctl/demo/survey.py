"""The script of the first scene. It knows the folder only by what the tools return."""

import json
import posixpath
import re

from fleetd.protocol.figures import plural
from fleetd_scripted import Reply, ScriptedRequest, calls, says

TASK = "Summarise each package in this folder, one worker each"
_MOST_WORKERS = 6
_WORKER_TASK = "Summarise the package at "
_MARKERS = ("__init__.py", "package.json", "Cargo.toml", "go.mod")
_DESCRIBERS = (*_MARKERS[:3], "README.md", "README.rst", "README.txt", "README")
_OUTCOME = re.compile(r'<mail from="agent" id="\w+" name="[^"]*" outcome="\w+">\n(.*?)\n</mail>', re.DOTALL)
_CUT = re.compile(r"\[The first [\d,]+ of ([\d,]+)\.")
_DESCRIPTION = re.compile(r'^\s*\d+\t\s*"?description"?\s*[:=]\s*"(.+)"', re.MULTILINE)
_DOCSTRING = re.compile(r'^\s*\d+\t[ru]?"""(?:\n\s*\d+\t)?(.+?)(?:"""|$)', re.MULTILINE)
_SENTENCE = re.compile(r"^\s*\d+\t(\w.*)", re.MULTILINE)


class Survey:
    def __init__(self) -> None:
        self.folders: list[str] = []
        self.left_out = False
        self._contents: dict[str, str] = {}

    def __call__(self, request: ScriptedRequest) -> Reply:
        return self._lead(request) if request.prompt == TASK else self._work(request)

    def _lead(self, request: ScriptedRequest) -> Reply:
        if request.step == 0:
            return calls("glob", pattern=f"{{*,*/*}}/{{{','.join(_MARKERS)}}}") + calls("glob", pattern="*/")
        if request.step == 1:
            if request.results[1].startswith("error: "):
                return calls("reply", result=request.results[1], unfinished=True)
            packages = _packages(*map(_paths, request.results))
            self.folders, self.left_out = packages[:_MOST_WORKERS], len(packages) > _MOST_WORKERS
            return sum(map(_delegate, self.folders), Reply())
        found = _OUTCOME.findall(request.heard)
        return says("\n".join(sorted(found)) if len(found) >= len(self.folders) else "The workers are reading.")

    def _work(self, request: ScriptedRequest) -> Reply:
        folder = json.loads(request.prompt.removeprefix(_WORKER_TASK))
        if request.step == 0:
            return calls("glob", pattern="*", path=folder)
        result = request.results[0]
        if request.step > 1:
            return says(f"{folder}: {self._contents[folder]}. {_gist(result)}".rstrip())
        self._contents[folder] = _count(result)
        files = {posixpath.basename(path): path for path in _paths(result)}
        if describer := next((files[name] for name in _DESCRIBERS if name in files), None):
            return calls("read", file_path=describer, limit=30)
        return says(f"{folder}: {self._contents[folder]}.")


def _delegate(folder: str) -> Reply:
    name = re.sub(r"[^\w. -]", "_", posixpath.basename(folder))[:40] if folder != "." else "this folder"
    return calls("amnemon", name=name, prompt=_WORKER_TASK + json.dumps(folder))


def _paths(listing: str) -> list[str]:
    if listing.startswith(("error: ", "Nothing matches ")):
        return []
    return [line for line in listing.split("\n") if not _CUT.match(line)]


def _packages(markers: list[str], folders: list[str]) -> list[str]:
    """Return the outermost packages. If there are none, return the subfolders, or failing that the folder itself."""

    def visible(paths: list[str]) -> list[str]:
        names = sorted(set(map(posixpath.dirname, paths)))
        return [name for name in names if not re.search(r"(^|/)(\.|node_modules)", name)]

    packages = visible(markers)
    return [name for name in packages if posixpath.dirname(name) not in packages] or visible(folders) or ["."]


def _count(listing: str) -> str:
    if listing.startswith("error: "):
        return "it could not be listed"
    if cut := _CUT.search(listing):
        return f"{cut[1]} files and folders"
    paths = _paths(listing)
    folders = sum(path.endswith("/") for path in paths)
    counts = [plural(count, noun) for count, noun in ((len(paths) - folders, "file"), (folders, "folder")) if count]
    return " and ".join(counts) or "empty"


def _gist(text: str) -> str:
    """Find a short description of a package in the text of one of its files."""
    found = (
        _DESCRIPTION.search(text) or _DOCSTRING.search(text) or (None if "import " in text else _SENTENCE.search(text))
    )
    return found[1].strip()[:160] if found else ""
