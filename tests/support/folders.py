"""Folders of files, repositories and refusals, for the tests of the file tools."""

import os
import stat
import subprocess

import pytest

from fleetd.protocol.errors import FleetError
from fleetd.workspace.paths.confine import Workspace
from tests.support.programs import need
from tests.support.waiting import SECONDS


def fresh_workspace(tmp_path, monkeypatch):
    """An empty workspace at tmp_path/work, beside an empty home folder."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return Workspace(str((tmp_path / "work").resolve()))


def lay_out(root, files):
    for name, content in files.items():
        path = os.path.join(root, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)


def picture(root):
    """Each path's mode, and its bytes or target."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in (*folders, *files)):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, root)] = (mode, content)
    return found


def git(root, *arguments, stdin=None):
    settings = ("user.name=test", "user.email=test@example.invalid", "protocol.file.allow=always")
    command = [need("git", "git"), *(word for setting in settings for word in ("-c", setting)), *arguments]
    done = subprocess.run(command, cwd=root, input=stdin, capture_output=True, timeout=SECONDS)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout).strip()


def commit(root, files):
    lay_out(root, files)
    if not os.path.exists(os.path.join(root, ".git")):
        git(root, "init", "--initial-branch=main")
    git(root, "add", "--all")
    git(root, "commit", "--message=work")


def refused(saying):
    return pytest.raises(FleetError, match=saying)
