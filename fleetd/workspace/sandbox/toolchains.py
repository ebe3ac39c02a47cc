"""Which of the person's folders hold toolchains, and so are readable in a sandbox."""

import os
from collections.abc import Iterator
from contextlib import suppress

from fleetd.protocol.toolchain import CERTIFICATE_VARIABLES
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.confine import Workspace, is_hidden
from fleetd.workspace.paths.gitpaths import project_top
from fleetd.workspace.paths.names import within
from fleetd.workspace.ready.layers import supplies_of
from fleetd.workspace.sandbox.command import Command

# Version managers, whose shims lead to programs that are on no PATH: the variable that moves each, and its default.
_MANAGERS = (
    ("PYENV_ROOT", ".pyenv"),
    ("RUSTUP_HOME", ".rustup"),
    ("RBENV_ROOT", ".rbenv"),
    ("NVM_DIR", ".nvm"),
    ("VOLTA_HOME", ".volta"),
    ("SDKMAN_DIR", ".sdkman"),
    ("ASDF_DIR", ".asdf"),
    ("ASDF_DATA_DIR", ".asdf"),
)
_MANAGERS_IN_DATA = (("UV_PYTHON_INSTALL_DIR", "uv/python"), ("MISE_DATA_DIR", "mise"), ("FNM_DIR", "fnm"))
_IN_HOME = (".tool-versions", ".python-version", "miniconda3", "miniforge3", "anaconda3")
_PREFIX_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "GOROOT", "JAVA_HOME", "MAVEN_HOME", "GEM_HOME", "CUDA_HOME")

# One of these beside `bin` marks a folder that holds an installation and nothing else.
_MARKS = ("pyvenv.cfg", "conda-meta", "pkg/tool", "lib/jvm.cfg", "Cellar", "specifications")
_PARTS = ("lib", "lib64", "libexec", "include")
_PROGRAM_FOLDERS = ("bin", "sbin", "shims", ".bin")


def toolchain_paths(command: Command) -> Iterator[str]:
    """Paths to show, some of which do not exist. Only parts of ~/.cargo and its like, which hold credentials."""
    home, env = os.path.expanduser("~"), command.env
    data = command.place("XDG_DATA_HOME", ".local/share")
    yield from (command.place(variable, default) for variable, default in _MANAGERS)
    yield from (command.place(variable, os.path.join(data, default)) for variable, default in _MANAGERS_IN_DATA)
    yield from (os.path.join(home, name) for name in _IN_HOME)
    for path in filter(os.path.isabs, (env.get(variable, "") for variable in CERTIFICATE_VARIABLES)):
        lookups.depend_on(path)
        with suppress(OSError):
            if os.stat(path).st_mode & 0o004:
                yield path
    folders = env.get("PATH", "").split(":")
    folders += (os.path.join(env[variable], "bin") for variable in _PREFIX_VARIABLES if variable in env)
    for folder in dict.fromkeys(map(os.path.normpath, filter(os.path.isabs, folders))):
        yield from _program_folder(folder, command.workspace)
    # A project's virtualenv is often used without being activated.
    ws, supplies = command.workspace, supplies_of(command.workspace)
    usual = (f"{folder}/{name}" for folder in (ws.root, project_top(ws.root) or ws.root) for name in (".venv", "venv"))
    for folder in dict.fromkeys((*usual, *supplies.folders)):
        yield from _interpreter_of(folder)
    for layer in supplies.layers:
        # Nothing may be shown at the checkout's own path: a hook that names its interpreter would take it to work.
        yield from (_leaving(path, layer.lower) for path in _interpreter_of(layer.lower))


def installation(folder: str) -> Iterator[str]:
    """What the programs in a real `bin` folder need from beside it."""
    prefix, name = os.path.split(folder)
    if name != "bin":
        return
    yield folder
    if any(lookups.exists(os.path.join(prefix, mark)) for mark in _MARKS):
        yield prefix
        yield from _interpreter_of(prefix)
        return
    # ~/.local/share holds every application's data, and ~/lib is the person's own.
    if prefix != lookups.realpath(os.path.expanduser("~")):
        parts = _PARTS if os.path.basename(prefix) == ".local" else (*_PARTS, "share")
        yield from (path for part in parts if not lookups.islink(path := os.path.join(prefix, part)))


def _program_folder(folder: str, workspace: Workspace) -> Iterator[str]:
    """Agents write to workspaces, virtualenvs and node_modules, so a link there must not choose what is shown."""
    real = lookups.realpath(folder)
    prefix, name = os.path.split(real)
    in_reach = any(within(path, workspace.root) and not is_hidden(workspace, path) for path in (folder, real))
    if _is_virtualenv(prefix):
        yield from (folder, *installation(real)) if name == "bin" else ()
    elif not in_reach and (name in _PROGRAM_FOLDERS or real == folder):
        yield folder
        yield from installation(real)
        if name != ".bin" and real not in ("/usr/bin", "/usr/sbin"):
            yield from _linked_programs(real)


def _linked_programs(folder: str) -> Iterator[str]:
    """pipx, `uv tool` and npm put a link on PATH, and the installation elsewhere."""
    with suppress(OSError):
        links = {os.path.join(folder, os.readlink(entry)) for entry in lookups.entries(folder) if entry.is_symlink()}
        homes = set()
        for link in sorted(links):
            if os.path.dirname(link) != folder and _is_program(link):
                yield link
                homes.add(os.path.dirname(lookups.realpath(link)))
        for home in sorted(homes):
            yield from installation(home)


def _interpreter_of(virtualenv: str) -> Iterator[str]:
    python = os.path.join(virtualenv, "bin", "python")
    if _is_virtualenv(virtualenv) and _is_program(python):
        folder, name = os.path.split(lookups.realpath(python))
        if name.startswith(("python", "pypy")) and not _is_virtualenv(os.path.dirname(folder)):
            yield python
            yield from installation(folder)


def _leaving(path: str, folder: str) -> str:
    """Where a chain of links first leads outside a folder."""
    for _ in range(40):
        if within(path, folder) and lookups.islink(path):
            path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    return "" if within(path, folder) else path


def _is_virtualenv(folder: str) -> bool:
    return lookups.exists(os.path.join(folder, "pyvenv.cfg"))


def _is_program(path: str) -> bool:
    return lookups.isfile(path) and os.access(path, os.X_OK)
