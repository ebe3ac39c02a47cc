"""A backlog whose tasks conflict and break each other, and the audit that follows it.

The crash test and the soak both kill the daemon under it.
"""

import asyncio
import subprocess
from contextlib import suppress

from fleetd.agent.prompts import INTERRUPTED
from fleetd_scripted import says
from tests.support.folders import commit, git
from tests.support.playing import bash
from tests.support.waiting import SECONDS, deadline

TASKS = ("a", "b", "c")
LISTED = ("a", "b")  # These add a line at the same place, so they conflict. All take the same port at first.
CHECK = """
for port in *.port; do test -e ${port%.port}.doc || exit 1; done
for doc in *.doc; do test -e ${doc%.doc}.port || exit 1; done
test -z "$(cat *.port | sort | uniq -d)" && ! grep '^[<=>]' list
"""
_WORK = """
touch {name}.doc; : > {name}.port
port=1; while grep -qx $port *.port; do port=$((port + 1)); done; echo $port > {name}.port
grep -v '^[<=>]' list > .list.swp; mv .list.swp list
"""
_LIST = "grep -qx {name} list || echo {name} >> list"


async def despite_kills(work, seconds=300):
    async with asyncio.timeout(seconds):
        while True:
            with suppress(ConnectionError, FileNotFoundError):
                return await work()
            await asyncio.sleep(0.02)


def passes(folder):
    return subprocess.run(["bash", "-c", CHECK], cwd=folder, timeout=SECONDS).returncode == 0


class Backlog:
    def __init__(self, fleet, name, *, commits):
        self.fleet, self.name, self.commits = fleet, name, commits
        self.folder, self.guest = fleet.work / name, None
        self.have_worked, self.all_have_worked, self.sent_back = set(), asyncio.Event(), set()
        commit(
            self.folder,
            {"main.port": "1\n", "main.doc": "", "list": "main\n", "check.sh": CHECK, ".gitignore": "*.swp"},
        )
        fleet.model.script = self._script

    def _script(self, request):
        name = request.name
        self.sent_back |= {why for why in ("conflicts", "check failed") if why in "".join(request.news)}
        if not request.results or INTERRUPTED in request.results[0] or "You are not done" in "".join(request.news):
            return bash((_WORK + _LIST * (name in LISTED)).format(name=name))
        self.have_worked.add(name)
        if len(self.have_worked) == len(TASKS):
            self.all_have_worked.set()
        return says(f"did {name}", until=self.all_have_worked)

    async def finish(self):
        """Be the owner until every task has ended. After a crash it repeats its calls, with the same keys."""
        fleet, limits = self.fleet, {"max_tree_tokens": 10**9, "max_tree_usd": 10_000}
        self.guest = await fleet.call("guest", cwd=str(self.folder), limits=limits, key=self.name)
        how = {"until": "bash check.sh", "merge": True, "commit": self.commits, "socket": self.guest["socket"]}
        ids = [(await fleet.call("spawn", prompt=name, name=name, key=self.name + name, **how))["id"] for name in TASKS]
        for id in ids:
            worker = await fleet.wait(id)
            assert (worker["outcome"], worker["merge"]["merged"]) == ("done", True), worker

    async def audit(self):
        folder = self.folder
        await self.fleet.call("agent_cancel", id=self.guest["id"])
        async with deadline("the worktrees to be removed"):
            while git(folder, "branch", "--list", "fleetd/*") or list(folder.glob(".git/worktrees/*")):
                await asyncio.sleep(0.05)
        made = {f"{name}.{kind}" for name in (*TASKS, "main") for kind in ("port", "doc")}
        found = {path.name for path in folder.iterdir()}
        assert found == {*made, "list", "check.sh", ".git", ".gitignore"}, found
        assert sorted((folder / "list").read_text().split()) == [*LISTED, "main"]
        assert passes(folder)
        assert not list(folder.glob(".git/**/*.lock"))
        git(folder, "fsck", "--strict")
        subjects = git(folder, "log", "--format=%s").split()[:-1]
        assert sorted(subjects) == (list(TASKS) if self.commits else [])
        if self.commits:
            assert git(folder, "status", "--porcelain") == ""
            git(folder.parent, "clone", "--quiet", str(folder), copy := f"{folder}-copy")
            for back in range(len(TASKS)):
                git(copy, "checkout", "--quiet", f"origin/main~{back}")
                assert passes(copy)
        assert self.fleet.model.refused == []
