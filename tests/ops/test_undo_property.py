"""An agent's tools and commands, interleaved at random with a person's edits and git operations.

`UNDO_SEEDS=500` runs more of them.
"""

import os
import random

import pytest

from fleetd_scripted import calls, says
from tests.support.commands import need_sandbox
from tests.support.folders import commit, git, lay_out
from tests.support.playing import bash
from tests.support.turns import files_of, git_picture, shell

FILES = ["a", "b", "src/c", "src/deep/d", "new", "data/rows", "data/more/rows"]
BRANCHES = ["main", "topic", "spare"]
DEEDS = [
    *["mkdir -p $(dirname {file}); echo {mark} >> {file}"] * 6,
    "rm -f {file}",
    "rm -rf src",
    "mv {file} {other}",
    "chmod +x {file}",
    "git add {file}",
    "git add -A; git commit -qm {mark}",
    "git commit -qam {mark}",
    "git commit -q --amend -m {mark}",
    "git switch -q {branch}",
    "git switch -qc {mark}",
    "git branch -D {branch}",
    "git branch -f {branch}",
    "git tag -f v1",
    "git stash push -qm {mark}",
    "git stash pop -q",
    "git stash drop -q",
    "git reset -q --hard",
    "git reset -q --hard HEAD~",
    "git merge -q --no-edit {branch}",
    "git clean -qfdx",
    "git gc -q",
]
ONLY_THE_AGENT = ["git reflog expire --expire=now --expire-unreachable=now --all; git gc -q --prune=now"]


def deed(chance, mark, more=()):
    file, other = chance.sample(FILES, 2)
    return chance.choice([*DEEDS, *more]).format(file=file, other=other, branch=chance.choice(BRANCHES), mark=mark)


class History:
    """Who changed each file and each part of git, worked out from whole pictures and not from fleetd's own records."""

    def __init__(self, root):
        self.root, self.deeds, self.changes = root, [], {}
        self.now = self.look()

    def look(self):
        found = {path: state for path, state in files_of(self.root).items() if state[1] is not None}
        parts = git_picture(self.root)
        parts |= {f"stash/{line}": "stored" for line in parts.pop("stash").splitlines()}
        return found | {f"git:{name}": value for name, value in parts.items()}

    def note(self, author):
        old, self.now = self.now, self.look()
        for key in old.keys() | self.now.keys():
            if old.get(key) != self.now.get(key):
                self.changes.setdefault(key, []).append((author, old.get(key), self.now.get(key)))

    def person(self, chance):
        for _ in range(chance.choice([0, 0, 1, 2])):
            self.deeds.append(("person", text := deed(chance, f"person{len(self.deeds)}")))
            shell(self.root, text, check=False)
        self.note("person")

    def only_by(self, author):
        return {key: series for key, series in self.changes.items() if {who for who, _, _ in series} == {author}}


def persons_last_word(series):
    """The state in which the person last left it, unless that only brought back what the run had made."""
    author, _, value = next((change for change in reversed(series) if change[0] == "person"), (None, None, None))
    by_run = [after for who, _, after in series if who == "run"]
    return [value] if author and value not in by_run and not (value is None and by_run) else []


@pytest.mark.parametrize("seed", range(int(os.environ.get("UNDO_SEEDS", "8"))))
async def test_undo_takes_nothing_of_the_persons_and_a_second_undo_restores_everything(fleet, model, seed):
    await need_sandbox()
    chance, root = random.Random(seed), fleet.work
    lay_out(fleet.home, {".gitconfig": "[user]\nname = test\nemail = test@example.invalid\n"})
    commit(root, {".gitignore": "data/\n", "a": "a\n", "b": "b\n", "src/c": "c\n", "data/rows": "rows\n"})
    shell(root, "git switch -qc topic; echo t >> b; git commit -qam t; git switch -q main; echo s >> a; git stash -q")
    history = History(root)

    def script(request):
        history.note("run")
        if request.step:
            history.person(chance)
        if request.step == 8:
            return says("ok")
        mark, file = f"run{len(history.deeds)}", chance.choice(FILES)
        if request.step == 0 or chance.random() < 0.25:
            history.deeds.append(("run", f"write {(file := file if request.step else 'first')}"))
            return calls("read", file_path=file) + calls("write", file_path=file, content=f"{mark}\n")
        history.deeds.append(("run", text := deed(chance, mark, ONLY_THE_AGENT)))
        return bash(text)

    model.script = script
    id = (await fleet.run())["id"]
    history.person(chance)
    before = history.now
    if (await fleet.call("diff", id=id))["checkpoint"] is None:
        assert "first" not in before, history.deeds
        return
    done = await fleet.call("undo", id=id, keep_later=True)
    after, named = history.look(), {item["path"] for item in done["left_alone"]}
    git(root, "fsck", "--no-dangling", "--no-reflogs")

    for key, series in history.only_by("person").items():
        assert after.get(key) == before.get(key), (key, series, history.deeds)
    for key, series in history.changes.items():
        for value in persons_last_word(series):
            assert after.get(key) in (value, before.get(key)), (key, series, history.deeds)
    for key, series in history.only_by("run").items():
        is_named = key.removeprefix("git:").split("/")[0] in named or key.removeprefix("git:") in named
        assert after.get(key) == series[0][1] or is_named, (key, series, history.deeds)

    await fleet.call("undo", id=id)
    assert history.look() == before, history.deeds
    git(root, "fsck", "--no-dangling", "--no-reflogs")
