import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleetd.workspace.files import grep as grepping
from fleetd.workspace.files import search
from fleetd.workspace.files.grep import Query
from fleetd.workspace.files.search import glob
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.paths.walk import walk
from fleetd.workspace.process.pool import Pool
from tests.support.folders import git, lay_out, refused

PROJECT = {
    ".gitignore": "\ufeffbuild/\r\n*.log\r\n",
    ".git/config": "needle",
    ".github/ci.yml": "needle",
    "a.py": "one\r\nneedle\r\nthree\r\n",
    "src/b.py": "Needle",
    "src/deep/c.ts": "needle",
    "src/run.log": "needle",
    "build/out.py": "needle",
    "blob": b"\0needle",
}


def grep(ws, pattern, path=None, glob=None, ignore_case=False, context=0, files_only=False):
    mode = "files_with_matches" if files_only else "content"
    query = Query(pattern, path, glob, ignore_case=ignore_case, mode=mode, before=context, after=context)
    return grepping.grep(ws, query)


@pytest.mark.parametrize(
    ("pattern", "path", "found"),
    [
        ("*", None, ".github/ .gitignore a.py blob src/"),
        ("**/*.{py,ts}", None, "a.py src/b.py src/deep/c.ts"),
        ("*", "src", "src/b.py src/deep/"),
        ("./*/deep/*", None, "src/deep/c.ts"),
        ("*/", None, ".github/ src/"),
        ("ROOT/src/*.py", None, "src/b.py"),
        ("build/*.py", None, "build/out.py"),
    ],
)
def test_glob_lists_what_is_not_ignored_unless_its_folder_is_named(ws, pattern, path, found):
    lay_out(ws.root, PROJECT)
    assert glob(ws, pattern.replace("ROOT", ws.root), path).split("\n") == found.split()


def test_grep_searches_dot_files_but_not_git_ignored_or_binary_ones(ws):
    lay_out(ws.root, PROJECT)
    assert grep(ws, "^needle$") == "a.py:2:needle\n.github/ci.yml:1:needle\nsrc/deep/c.ts:1:needle"
    assert grep(ws, "needle", glob="*.py", ignore_case=True, files_only=True) == "a.py\nsrc/b.py"
    assert grep(ws, "needle", "src", glob="!*.ts", ignore_case=True) == "src/b.py:1:Needle"
    assert grep(ws, "needle", "src/run.log") == "src/run.log:1:needle"
    assert grep(ws, r"\Aneedle(?!\s)", "a.py") == "a.py:2:needle"
    assert glob(ws, ".git/*", None).startswith("Nothing matches")


@pytest.mark.parametrize("padding", [0, 5 << 20])
def test_context_lines_are_merged_and_groups_are_set_apart(ws, padding):
    lay_out(ws.root, {"f": "x\na\nx\nb\nc\nd\nx\ne\n" + "." * padding})
    assert grep(ws, "x", context=1) == "f:1:x\nf-2-a\nf:3:x\nf-4-b\n--\nf-6-d\nf:7:x\nf-8-e"


def test_long_answers_are_cut_and_say_so(ws):
    lay_out(ws.root, {f"many/{n}": "hit" for n in range(600)} | {"wide": "." * 9000 + "pin" + "." * 9000})
    assert glob(ws, "many/*", None).endswith("[The first 500 of 600. Narrow the pattern or the path.]")
    assert grep(ws, "hit").split("\n")[500].startswith("[There are more")
    assert grep(ws, "pin") == f"wide:1:[cut] {'.' * 100}pin{'.' * 297} [cut]"


def test_odd_names_stay_one_line_of_valid_text(ws):
    lay_out(ws.root, {"a\nb": "x", "caf\udce9": b"x\xe9"})
    assert glob(ws, "*", None) == "a\\nb\ncaf\\udce9"
    assert grep(ws, "x") == "a\\nb:1:x\ncaf\\udce9:1:xé"


def test_a_bad_pattern_or_path_is_explained(ws):
    with refused("backslash"):
        grep(ws, "f(")
    with refused("does not exist"):
        grep(ws, "x", "missing")
    with refused("outside"):
        glob(ws, "../*", None)
    with refused("braces"):
        glob(ws, "{a,b}" * 30, None)
    assert "**/*.py" in glob(ws, "*.py", None)


async def test_a_pattern_that_never_ends_is_stopped(ws):
    lay_out(ws.root, {"f": "a" * 100 + "!"})
    pool = Pool()
    assert await pool.call(search.glob, ws, "*", None, timeout=None) == "f"
    with pytest.raises(TimeoutError):
        await pool.call(grepping.grep, ws, Query(r"(a+)+\1\d|(?(1)x|y)"), timeout=0.2)
    await pool.close()


def test_a_remembered_folder_is_read_again_when_its_names_or_its_rules_change(ws, monkeypatch):
    monkeypatch.setattr("fleetd.workspace.paths.walk.time", SimpleNamespace(clock_gettime_ns=lambda _: 2**63))
    lay_out(ws.root, {".gitignore": "*.a", "d/x.a": "", "d/x.b": ""})
    assert glob(ws, "d/*", None) == glob(ws, "**/x.*", None) == "d/x.b"
    Path(ws.root, ".gitignore").write_text("*.b")
    assert glob(ws, "**/x.*", None) == "d/x.a"
    lay_out(ws.root, {"d/x.c": ""})
    os.utime(f"{ws.root}/d", (1, 1))  # The stand-in clock cannot tell that the folder changed twice in one tick.
    assert glob(ws, "**/x.*", None) == "d/x.a\nd/x.c"
    assert glob(Workspace(ws.root, hide=("**/*.c",)), "**/x.*", None) == "d/x.a"
    assert glob(ws, "**/x.*", None) == "d/x.a\nd/x.c"


def test_a_file_is_found_the_moment_that_it_is_made(ws):
    for number in range(200):
        Path(ws.root, str(number)).touch()
        assert glob(ws, str(number), None) == str(number)


def test_a_repository_above_counts_unless_it_ignores_the_whole_workspace(ws, tmp_path):
    lay_out(tmp_path, {".git/HEAD": "", ".gitignore": "*.log\n", "work/a.log": "", "work/b": ""})
    assert glob(ws, "*", None) == "b"
    lay_out(tmp_path, {".gitignore": "*\n"})
    assert glob(Workspace(ws.root), "*", None) == "a.log\nb"


def test_the_walk_ignores_exactly_what_git_does(ws):
    chance = random.Random(7)
    names = ["a.c", "b.o", ".x", "#h", "!n", "s p", "{a}", "café"]
    folders = ["", "d/", "d/e/", "d/e/d/", "e/", ".f/"]
    patterns = [
        r"*",
        r"*.o",
        r"/a.c",
        r"d",
        r"d/",
        r"/d/*",
        r"d/**",
        r"**/e",
        r"e/d",
        r"**/d/*.c",
        r"d/**/b.o",
        r"[ab].?",
        r"[!a]*",
        r"\#h",
        r"\!n",
        r"#h",
        r"{a}",
        r".*",
        r"*/",
        r"d/*/",
        r"?",
        r"**",
        r"/*",
        r"[",
    ]
    patterns += ["s p", "a.c  ", "[[:alpha:]].c", "e/**/"]
    git(ws.root, "init")
    lay_out(ws.root, {folder + name: "" for folder in folders for name in names})
    for _ in range(150):
        rules = {
            file: "\n".join(chance.choice(["", "", "!"]) + chance.choice(patterns) for _ in range(chance.randrange(4)))
            for file in (".gitignore", "d/.gitignore", ".git/info/exclude", "../home/.config/git/ignore")
        }
        lay_out(ws.root, rules)
        expected = set(git(ws.root, "ls-files", "-z", "--others", "--exclude-standard").split("\0")) - {""}
        assert {folder.prefix + name for folder in walk(ws, ws.root) for name in folder.files} == expected, rules
