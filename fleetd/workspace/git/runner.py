"""Running git outside the sandbox on a repository that an agent could write to, so that it runs nothing else."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from fleetd.protocol.errors import wrong_state
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.gitconfig import Config, personal_configs, small_text
from fleetd.workspace.paths.gitpaths import project_top
from fleetd.workspace.paths.names import printable
from fleetd.workspace.process.started import STARTED

CHECKOUT_SECONDS = 600
_QUERY_SECONDS = 60
_START_SECONDS = 2.0  # Git takes its locks within this time of being started.
_FIRST_WITH_MERGE_TREE, _FIRST_WITH_REFTABLE = (2, 38), (2, 45)
_PERSONAL = ("HOME", "XDG_CONFIG_HOME")
_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.untrackedCache": "false",
    "core.splitIndex": "false",
    "submodule.recurse": "false",
    "core.packedGitWindowSize": "64m",  # A helper process, and so its git, has too little address space for more.
    "core.packedGitLimit": "512m",
    "gc.auto": "0",
    "maintenance.auto": "false",
}
UNDER_WAY = ("rebase-merge", "rebase-apply", "sequencer", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
"""A git folder has one of these while a rebase, a merge or the like is unfinished."""
OWN_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "fleetd"), ("EMAIL", "fleetd@localhost"))
}
"""The variables for a commit in fleetd's name."""
# Filters and hooks in the configuration have names of their own, so each is found and then switched off.
_SWITCHES = {
    "filter": {"clean": "", "smudge": "", "process": "", "required": "false"},
    "hook": {"enabled": "false"},
}


class Git:
    """Git in one place: a git folder, with or without a working tree. It looks for neither by itself. Calls block.

    `lock` is a descriptor that git keeps open for as long as it runs. A private repository is one that only fleetd
    writes to, and its git reads no config of the person's. Of `identity`, only the variables that name an author or a
    committer are used.
    """

    def __init__(
        self,
        git_folder: str,
        tree: str | None = None,
        *,
        index: str | None = None,
        lock: int | None = None,
        is_private: bool = False,
        identity: dict[str, str] | None = None,
    ) -> None:
        self._inherited = () if lock is None else (lock,)
        self._place = [f"--git-dir={git_folder}", *([f"--work-tree={tree}"] if tree else [])]
        self._git_folder = git_folder
        self._cwd = tree or "/"
        self._env = {name: os.environ[name] for name in _PERSONAL if name in os.environ}
        # With no protocol allowed, a partial clone cannot start ssh or a remote helper.
        self._env |= {"LC_ALL": "C", "GIT_ALLOW_PROTOCOL": "", "GIT_OPTIONAL_LOCKS": "0", "GIT_LITERAL_PATHSPECS": "1"}
        self._env |= {"GIT_NO_REPLACE_OBJECTS": "1"}  # An agent can write the refs that swap one object for another.
        self._env |= {"GIT_INDEX_FILE": index} if index else {}
        self._env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", **OWN_IDENTITY} if is_private else {}
        self._env |= {name: value for name, value in (identity or {}).items() if name in OWN_IDENTITY}
        self._settings: dict[str, str] | None = _SETTINGS if is_private else None

    def __call__(self, *arguments: str, stdin: str = "", timeout: float = _QUERY_SECONDS, most_status: int = 0) -> str:
        """Its output. An exit status above `most_status` is a refusal in git's own words."""
        return self._run(arguments, self._safe_settings(timeout), stdin, timeout, most_status)

    def filters(self) -> set[str]:
        """The names of the filters that are configured, none of which this git runs."""
        keys = self._safe_settings(_QUERY_SECONDS)
        return {key.removeprefix("filter.").rpartition(".")[0] for key in keys if key.startswith("filter.")}

    def _safe_settings(self, timeout: float) -> dict[str, str]:
        if self._settings is None:
            key = (program(self._git_folder), *map(self._env.get, _PERSONAL))
            self._settings = _last_settings(self._git_folder).get(lambda: self._find_settings(timeout), key)
        return self._settings

    def _find_settings(self, timeout: float) -> dict[str, str]:
        configuration(self._git_folder)
        settings = dict(_SETTINGS)
        listing = self._run(("config", "--list", "--show-scope", "--name-only", "-z"), _SETTINGS, "", timeout)
        scopes, keys = listing.split("\0")[::2], listing.split("\0")[1::2]
        # Git skips the config of a repository that is broken, as by a missing HEAD, and that can be mended unnoticed.
        if "local" not in scopes or any(key.startswith("includeif.onbranch:") for key in keys):
            lookups.depend_on_unknown()
        for key in keys:
            driver = key.rpartition(".")[0]
            if "." in driver:
                switches = _SWITCHES.get(key.partition(".")[0], {})
                settings.update({f"{driver}.{name}": value for name, value in switches.items()})
        return settings

    def _run(
        self, arguments: tuple[str, ...], settings: dict[str, str], stdin: str, timeout: float, most_status: int = 0
    ) -> str:
        env = self._env | {"GIT_CONFIG_COUNT": str(len(settings))}
        for index, (key, value) in enumerate(settings.items()):
            env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        # A git older than 2.31 would overlook those variables. It refuses this option, which came with them.
        command = [
            program(self._git_folder),
            "--config-env=core.hooksPath=GIT_CONFIG_VALUE_0",
            *self._place,
            *arguments,
        ]
        try:
            done = subprocess.run(
                command,
                input=os.fsencode(stdin),
                capture_output=True,
                cwd=self._cwd,
                env=env,
                timeout=timeout,
                start_new_session=True,
                pass_fds=self._inherited,
            )
        except OSError:
            lookups.depend_on_unknown()
            raise
        except subprocess.TimeoutExpired:
            lookups.depend_on_unknown()
            raise wrong_state(f"git {arguments[0]} took over {timeout:g} seconds. Check the repository.") from None
        if done.stderr.startswith(b"unknown option: --config-env"):
            raise wrong_state("This needs git 2.31 or newer. Upgrade git.")
        if not 0 <= done.returncode <= most_status:
            lookups.depend_on_unknown()  # The next run may work, though no path has changed.
            raise wrong_state(f"git {arguments[0]} failed: {printable(os.fsdecode(done.stderr[-1000:])).strip()}")
        return os.fsdecode(done.stdout).removesuffix("\n")


_last_settings = lookups.RememberedByKey[dict[str, str]]()


def configuration(git_folder: str) -> Config:
    """All that git may read for this folder. A result that is being remembered then depends on those files."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(program(git_folder))))
    own = (f"{_common_folder(git_folder)}/config", f"{git_folder}/config.worktree")
    return Config([f"{prefix}/etc/gitconfig", *personal_configs(), *own])


def _common_folder(git_folder: str) -> str:
    return os.path.join(git_folder, small_text(f"{git_folder}/commondir").strip())


def nul_terminated(paths: Iterable[str]) -> str:
    """The form in which git reads a list of paths under `-z`."""
    return "".join(f"{path}\0" for path in paths)


def program(git_folder: str | None = None) -> str:
    """The system's git comes first, because the daemon's PATH may lead into a workspace's virtualenv."""
    folders = filter(os.path.isabs, ("/usr/local/bin", "/usr/bin", "/bin", *os.get_exec_path()))
    found = shutil.which("git", path=os.pathsep.join(folders))
    if not found:
        raise wrong_state("This needs git, which is not installed. Install it.")
    if git_folder and _has_reftable(git_folder) and _version(found) < _FIRST_WITH_REFTABLE:
        return _newer_program()
    return found


def check_can_merge() -> None:
    if (found := _version(program())) < _FIRST_WITH_MERGE_TREE:
        raise wrong_state(f"merging needs git 2.38 or newer, and this is {'.'.join(map(str, found))}: upgrade git")


def _has_reftable(git_folder: str) -> bool:
    return lookups.isdir(os.path.join(_common_folder(git_folder), "reftable"))


def _newer_program() -> str:
    """A git on the daemon's PATH that no agent can have put there: it is older than the daemon, and in no project."""
    for folder in filter(os.path.isabs, os.get_exec_path()):
        if found := shutil.which("git", path=folder):
            real = os.path.realpath(found)
            is_old = max(os.lstat(found).st_ctime, os.stat(real).st_ctime) < STARTED
            if is_old and not project_top(os.path.dirname(real)) and _version(real) >= _FIRST_WITH_REFTABLE:
                return real
    raise wrong_state("This repository uses reftable, which needs git 2.45. Restart fleetd with one on its PATH.")


def _version(path: str) -> tuple[int, ...]:
    return _version_of_file(path, os.stat(path).st_ctime_ns)


@cache
def _version_of_file(path: str, _changed: int) -> tuple[int, ...]:
    """Git may be upgraded while the daemon runs."""
    said = subprocess.run([path, "version"], capture_output=True, text=True, env={}, timeout=_QUERY_SECONDS).stdout
    return tuple(map(int, re.findall(r"\d+", said)[:2]))


def remove_locks(paths: Iterable[str], *, taken_at: float) -> None:
    """Remove the locks of a git of fleetd's that started at this time and was killed. One of any other age stays."""
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            if 0 <= os.lstat(path).st_mtime - taken_at <= _START_SECONDS:
                os.unlink(path)
