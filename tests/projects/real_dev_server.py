"""Run by `make projects`. Vite's dev server is started, edited and fetched, each in a tool call of its own."""

import os
import shutil
from pathlib import Path

import pytest

from fleetd_scripted import calls
from tests.support.folders import commit
from tests.support.playing import bash, cast, results

FETCHED = Path(os.environ["PROJECTS"])
SERVE = "npm run dev"
FILES = {
    ".gitignore": "node_modules/\n",
    "package.json": '{"type": "module", "scripts": {"dev": "vite --port 5173 --strictPort"}}',
    "index.html": '<script type="module" src="/main.ts"></script>\n',
    "main.ts": 'const greeting: string = "first words";\nconsole.log(greeting);\n',
}


def fetch(wanted):
    script = 'fetch("http://localhost:5173/main.ts").then((answer) => answer.text()).then(console.log)'
    return bash(f"until node -e '{script}' 2>/dev/null | grep '{wanted}'; do sleep 0.2; done", timeout=40)


def servers_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process.name] if (process / "cwd").readlink() == folder else []
        except OSError:
            continue
    return found


@pytest.mark.parametrize("start", [bash(SERVE, run_in_background=True), bash(f"{SERVE} &")], ids=["job", "ampersand"])
async def test_a_node_dev_server_is_started_edited_and_fetched(daemon, model, start):
    shutil.copytree(FETCHED / "vite/node_modules", daemon.work / "node_modules", symlinks=True)
    commit(daemon.work, FILES)
    edit = calls("edit", file_path="main.ts", old_string="first", new_string="second")
    steps = [start, fetch("first words"), calls("read", file_path="main.ts"), edit, fetch("second words")]
    cast(model, trunk=[*steps, bash("cat /.fleetd/logs/*"), calls("reply", result="it serves the new words")])
    status, out, err = await daemon.fleetctl("spawn", "--name", "trunk", "--approvals", "deny", "change the greeting")
    _, first, _, _, second, log = results(model)
    assert (status, out) == (0, "it serves the new words\n"), err
    assert (first, second) == tuple(f'const greeting = "{n} words";\n[exit status 0]' for n in ("first", "second"))
    assert ("VITE" in log, servers_in(daemon.work)) == (True, [])
