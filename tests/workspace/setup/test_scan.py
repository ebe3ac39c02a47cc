import json
import os
from pathlib import Path

import pytest

from fleetd.ops.own_setup import summary
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.setup import expansion, front_matter, instructions
from fleetd.workspace.setup.reader import FILE_CHARS, MOST_NAMES
from fleetd.workspace.setup.scan import scan
from tests.support.folders import commit, lay_out

SKILL = "---\nname: {}\ndescription: Use when: it fits\n---\n{}"


def texts(ws):
    return [each.text for each in scan(ws).instructions]


def causes(setup):
    return {each.path: each.why for each in setup.unused}


def test_instructions_come_outermost_first_and_each_once(ws, tmp_path):
    lay_out(tmp_path, {"AGENTS.md": "beyond", "home/.claude/CLAUDE.md": "mine", "home/.codex/AGENTS.md": "mine"})
    files = {"AGENTS.md": "top", ".claude/CLAUDE.md": "@../AGENTS.md", ".claude/rules/deep/a.md": "rule"}
    commit(ws.root, files | {"a/AGENTS.md": "replaced", "a/AGENTS.override.md": "override", "a/b/AGENTS.md": "later"})
    lay_out(ws.root, {"CLAUDE.local.md": "local"})
    Path(ws.root, "CLAUDE.md").symlink_to("AGENTS.md")
    assert texts(Workspace(f"{ws.root}/a")) == ["mine", "top", "@../AGENTS.md", "local", "rule", "override"]


def test_imports_go_four_hops_and_are_not_read_in_code(ws):
    main = "See @d/1.md. Mail a@no.md, `@no.md`\n\n```\n@no.md\n```\n\n- @my\\ __notes__.md @alice @gone.md"
    chain = {f"d/{number}.md": f"{number} @{number + 1}.md @1.md" for number in range(1, 7)}
    lay_out(ws.root, chain | {"CLAUDE.md": main, "no.md": "no", "my __notes__.md": "notes"})
    assert [text.split()[0] for text in texts(ws)] == ["See", "1", "2", "3", "4", "notes"]
    assert causes(scan(ws)) == {
        "d/5.md": "it is more than 4 imports away",
        "CLAUDE.md": "it imports @gone.md, which does not exist",
    }


def test_no_import_or_link_reaches_what_the_file_tools_cannot(ws, tmp_path):
    deny = json.dumps({"permissions": {"deny": ["Read(denied.md)"]}})
    imports = "@~/.claude/other.md @../../out.md @../untracked.md @denied.md @../tracked.md"
    commit(ws.root, {"a/CLAUDE.md": imports, "tracked.md": "tracked", ".claude/settings.json": deny})
    hush = ("out.md", "work/untracked.md", "work/a/denied.md", "home/.claude/other.md", "home/.claude/key.json")
    lay_out(tmp_path, dict.fromkeys((*hush, "home/notes.md", "outside/x/SKILL.md"), "HUSH"))
    lay_out(tmp_path, {"home/.claude/CLAUDE.md": "@part.md @key.json @~/notes.md", "home/.claude/part.md": "part"})
    Path(ws.root, "a/AGENTS.md").symlink_to("../untracked.md")
    Path(ws.root, ".claude/skills").symlink_to(tmp_path / "outside")
    os.mkfifo(f"{ws.root}/a/CLAUDE.local.md")
    setup = scan(Workspace(f"{ws.root}/a"))
    assert "HUSH" not in repr(setup)
    assert {"part", "tracked"} < {each.text for each in setup.instructions}
    assert (len(setup.unused), setup.skill_dirs) == (9, [])


@pytest.mark.parametrize(
    "saved",
    [lambda t: "\ufeff" + t, lambda t: t.replace("\n", "\r\n"), lambda t: "\n \n" + t.replace("\n", "\n\n") + "\n\n"],
    ids=["BOM", "CRLF", "blank lines"],
)
def test_how_a_file_was_saved_makes_no_difference(ws, saved):
    files = {
        ".claude/rules/py.md": "---\npaths:\n  - *.py\n  - src/**/*.{c,h}\n---\nRule",
        ".claude/skills/x/SKILL.md": SKILL.format("release", "Body"),
        ".claude/commands/git/push.md": "---\nargument-hint: [remote] [branch]\n---\nPush $0",
        ".claude/agents/r.md": "---\nname: r\ndescription: Finds: bugs\nuser: hi\ntools: Read, Bash(ls:*)\n---\nRole",
        ".codex/agents/c.toml": 'name = "c"\ndescription = "d"\ndeveloper_instructions = "Codex"\n',
        ".claude/settings.json": '{\n"permissions": {"deny": ["Read(./.env)", "Edit(/db/**)", "WebFetch"]}\n}',
    }
    lay_out(ws.root, files)
    clean = scan(ws)
    assert clean.instructions[0].paths == ("*.py", "src/**/*.{c,h}")
    assert clean.skills["release"].description == "Use when: it fits"
    assert clean.commands["git:push"].arguments == "[remote] [branch]"
    role = clean.roles["r"]
    assert (role.description, role.tools, clean.roles["c"].prompt) == ("Finds: bugs user: hi", ("read",), "Codex")
    denied = clean.denied
    assert (denied.rules, denied.protect, denied.tools) == (
        3,
        [f"{ws.root}/.claude/settings.json", f"{ws.root}/db"],
        ["web_fetch"],
    )
    lay_out(ws.root, {name: saved(text) for name, text in files.items()})
    assert scan(ws) == clean


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (".claude/skills/x/SKILL.md", "---\nname: [x\n---\nBody", "not valid YAML"),
        (".claude/skills/x/SKILL.md", "---\nname: x\nBody", "no closing"),
        (".claude/agents/x.md", "---\nname: ../x\n---\nBody", "its name"),
        (".claude/skills/x/SKILL.md", b"\0\1\2\3\0\0\0\xff" * 9, "not text"),
        (".claude/commands/x.md", "---\n- a\n---\nBody", "key: value"),
        (
            ".claude/commands/x.md",
            "---\nuser-invocable: " + "[" * 3000 + "]" * 3000 + "\n---\nBody",
            "text|nested|YAML",
        ),
        (".claude/agents/x.md", "---\nname: x\ntools: {Read: true}\n---\nBody", "`tools` must be text"),
        (".claude/agents/x.md", "---\nname: x\nmaxTurns: many\n---\nBody", "maxTurns"),
        (".codex/agents/x.toml", "name = ", "not valid TOML"),
        (".claude/settings.json", "{,}", "none of its deny rules"),
        (".claude/settings.json", '{"hooks": {"Stop": []}}', "`hooks` are not run"),
        (".claude/settings.json", '{"permissions": {"deny": ["Bash(rm:*)", 3]}}', "Bash(rm:*), 3"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_skipped_with_its_cause(ws, name, content, cause):
    lay_out(ws.root, {name: content, ".agents/skills/good/SKILL.md": SKILL.format("good", "Body")})
    setup = scan(ws)
    assert any(part in causes(setup)[name] for part in cause.split("|"))
    assert (list(setup.skills), setup.commands, setup.roles) == (["good"], {}, {})


def test_a_scan_is_bounded_and_says_what_it_left_out(ws):
    lay_out(ws.root, {name: name + "é" * 500_000 for name in ("AGENTS.md", "CLAUDE.md")})
    lay_out(ws.root, {f".claude/commands/{number}.txt": "" for number in range(MOST_NAMES + 5)})
    Path(ws.root, ".claude/rules").symlink_to(".")
    setup = scan(ws)
    assert [each.label for each in setup.instructions] == ["CLAUDE.md"]
    assert FILE_CHARS < len(setup.instructions[0].text) < FILE_CHARS + 100
    assert f"{instructions.MOST_CHARS:,} characters in all" in causes(setup)["AGENTS.md"]
    assert "names" in causes(setup)[".claude/commands"]


def test_an_empty_list_of_tools_is_not_a_missing_one():
    assert ["tools" in front_matter.split(f"---\ntools:{value}\n---")[0] for value in (" []", "")] == [True, False]


@pytest.mark.parametrize(
    ("body", "arguments", "wanted"),
    [
        ("Fix $ARGUMENTS.", "it's $0 !`id`", "Fix it's $0 !`id`."),
        ("$1 to $ARGUMENTS[0], for $5 or $1.50", "'a b' c", "c to a b, for $5 or $1.50"),
        ("Review.", "the parser", "Review.\n\nARGUMENTS: the parser"),
        ("Now: !`date`. Wow!`x`", "", "Now: $ARGUMENTS. Wow!`x`"),
    ],
)
async def test_arguments_and_output_are_filled_in_once(body, arguments, wanted):
    async def run(script):
        return "$ARGUMENTS"

    assert await expansion.expanded(body, arguments, run) == wanted


def test_a_deny_rule_that_names_no_tool_is_listed_and_not_counted(ws):
    lay_out(ws.root, {".claude/settings.json": json.dumps({"permissions": {"deny": [".env", "Bsah", "Bash"]}})})
    setup = scan(ws)
    assert setup.denied.rules == 1
    assert causes(setup)[".claude/settings.json"].endswith(": .env, Bsah")


def test_a_deny_rule_holds_with_quotes_around_its_path(ws):
    deny = json.dumps({"permissions": {"deny": ['Read("my notes.md")', "Edit('db/**')"]}})
    lay_out(ws.root, {".claude/settings.json": deny, "CLAUDE.md": "@my\\ notes.md", "my notes.md": "HUSH"})
    setup = scan(ws)
    assert "HUSH" not in repr(setup)
    assert f"{ws.root}/db" in setup.denied.protect


@pytest.mark.parametrize("key", ["disallowedTools", "disallowed-tools"])
def test_a_description_with_a_colon_does_not_swallow_the_tools_that_a_role_denies(ws, key):
    lay_out(ws.root, {".claude/agents/r.md": f"---\nname: r\ndescription: Use when: asked\n{key}: Write\n---\nRole"})
    role = scan(ws).roles["r"]
    assert (role.description, role.denied) == ("Use when: asked", ("write",))


def test_the_opening_says_that_the_deny_rules_of_a_broken_file_do_not_hold(ws):
    broken = '{"permissions": {"deny": ["Read(.env)",]}}'
    lay_out(ws.root, {".claude/settings.json": broken, ".claude/settings.local.json": "{}"})
    assert summary(scan(ws)) == (
        ".claude/settings.json cannot be used, so no deny rule in it holds. `fleetctl doctor` lists 1 not used."
    )
