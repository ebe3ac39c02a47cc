"""Run by `make projects`: real uv and pnpm projects in worktrees, and a real pre-commit hook."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from fleetd.protocol.toolchain import toolchain_env
from tests.support.folders import commit, git, lay_out, picture
from tests.support.playing import bash, cast, hire, results

FETCHED = Path(os.environ["PROJECTS"])
WORKERS = ("one", "two", "three")
HOOKS = """
repos:
- repo: local
  hooks:
  - {id: spaces, name: spaces, language: python, entry: trailing-whitespace-fixer,
     additional_dependencies: [pre-commit-hooks]}
"""
APP_TEST = "require('tape')('no', t => { t.equal(require('minimist')(['--no-a']).a, false); t.end() })"


@pytest.fixture
def terminal(daemon):
    """The variables of the person's terminal, with this one's mirrors and certificates."""
    lay_out(daemon.home, {".gitconfig": "[user]\nname = test\nemail = test@example.invalid\n"})
    env = {name: value for name, value in toolchain_env(os.environ).items() if not name.startswith("XDG_")}
    path = f"{FETCHED}/venv/bin:{FETCHED}/pnpm/bin:{daemon.env['PATH']}"
    return {name: value for name, value in env.items() if "CACHE" not in name.upper()} | {"PATH": path}


def by_hand(daemon, terminal, command):
    done = subprocess.run(
        command, shell=True, cwd=daemon.work, env=terminal | {"HOME": str(daemon.home)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


async def spawn(daemon, terminal, *flags):
    status, _, err = await daemon.fleetctl(
        "spawn", "--name", "trunk", "--approvals", "deny", *flags, "go", env=terminal
    )
    assert status == 0, err


async def three_workers(daemon, model, terminal, tests, plant):
    """Each runs the tests with no network. One plants a bug first, which only its own tests must see."""
    before = {path: entry for path, entry in picture(daemon.work).items() if not path.startswith(".git/")}
    parts = {name: [bash(f"git status -s; {tests}")] for name in WORKERS} | {"two": [bash(f"{plant}; {tests}")]}
    cast(model, trunk=[hire(name, worktree=True) for name in WORKERS], **parts)
    await spawn(daemon, terminal)
    found = [results(model, name)[0] for name in WORKERS]
    assert [text.endswith("[exit status 0]") for text in found] == [True, False, True], found
    assert {path: entry for path, entry in picture(daemon.work).items() if not path.startswith(".git/")} == before
    assert len(list(daemon.state.glob("worktrees/*/"))) == 1, "only the worktree with the bug holds work"
    return found


async def test_three_workers_run_a_uv_projects_tests(daemon, model, terminal):
    unpack = f"tar -xf {FETCHED}/itsdangerous-2.2.0.tar.gz --strip-components=1"
    by_hand(daemon, terminal, f"{unpack} && uv add --dev pytest freezegun")
    commit(daemon.work, {".gitignore": "__pycache__/\n"})
    chosen = "-q --tb=no tests/test_itsdangerous/test_encoding.py tests/test_itsdangerous/test_signer.py"
    tests = f".venv/bin/pytest {chosen} | tail -1; uv run pytest {chosen}"
    plant = "sed -i 's/rstrip(b\"=\")/upper()/' src/itsdangerous/encoding.py"
    found = await three_workers(daemon, model, terminal, tests, plant)
    assert [(text.count(" passed"), text.count(" failed")) for text in found] == [(2, 0), (2, 2), (2, 0)], found


async def test_three_workers_run_a_pnpm_workspaces_tests(daemon, model, terminal):
    def package(name, **more):
        return json.dumps({"name": name, "version": "1.2.8", "devDependencies": {"tape": "5"}} | more)

    (daemon.work / "packages/minimist").mkdir(parents=True)
    by_hand(daemon, terminal, f"tar -xf {FETCHED}/minimist-1.2.8.tgz --strip-components=1 -C packages/minimist")
    app = package("app", scripts={"test": "tape test.js"}, dependencies={"minimist": "workspace:*"})
    files = {
        "package.json": '{"private": true}',
        "pnpm-workspace.yaml": "packages: [packages/*]\n",
        "packages/minimist/package.json": package("minimist"),
        "packages/app/package.json": app,
        "packages/app/test.js": APP_TEST,
    }
    lay_out(daemon.work, files)
    by_hand(daemon, terminal, "pnpm install")
    commit(daemon.work, {".gitignore": "node_modules/\n"})
    plant = "sed -i 's/setArg(key, false/setArg(key, 0/' packages/minimist/index.js"
    found = await three_workers(daemon, model, terminal, "pnpm --recursive test", plant)
    assert [("# ok" in text, "not ok" in text) for text in found] == [(True, False), (False, True), (True, False)], (
        found
    )


@pytest.mark.parametrize("flags", [(), ("--worktree",)], ids=["checkout", "worktree"])
async def test_a_commit_passes_a_real_pre_commit_hook(daemon, model, terminal, flags):
    """pre-commit is in the project's virtualenv, which is not active."""
    commit(daemon.work, {".pre-commit-config.yaml": HOOKS})
    install = "uv venv && uv pip install pre-commit && .venv/bin/pre-commit install --install-hooks"
    by_hand(daemon, terminal, install)
    cache = picture(daemon.home / ".cache/pre-commit")
    cast(model, trunk=[bash("echo 'a ' > a; git add a; git commit -m mine"), bash("git commit -am mine")])
    await spawn(daemon, terminal, *flags)
    refused, passed = results(model)
    assert ("Fixing a" in refused, "Passed" in passed, passed.endswith("[exit status 0]")) == (True,) * 3, passed
    assert "mine" in git(daemon.work, "log", "--all", "--format=%s")
    assert picture(daemon.home / ".cache/pre-commit") == cache
