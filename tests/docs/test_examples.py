"""What the manual and `--help` show is tried against the product, so that it cannot go stale."""

import asyncio
import json
import os
import re
import sys
from itertools import chain

import pytest
from msgspec.structs import asdict

from fleetctl.commands import ALIASES, COMMANDS, load
from fleetctl.session.tree_flags import chosen_limits
from fleetctl.term.parsing import Parser
from fleetd.config import read_settings
from fleetd.protocol.agents import Limits
from fleetd_scripted import calls, says
from tests.docs import manual
from tests.docs.manual import PAGES, ROOT
from tests.support.commands import need_sandbox
from tests.support.daemon import KEY
from tests.support.terminal import finished, shell


def each_block(language):
    found = {f"{page}:{n}": code for page in PAGES for n, code in enumerate(manual.blocks(page, language), 1)}
    assert found, f"the manual has no {language} block"
    return pytest.mark.parametrize("code", found.values(), ids=list(found))


def parser_of(name):
    parser = Parser(f"fleetctl {name}")
    load(ALIASES.get(name, name), parser)
    return parser


def accepted(script):
    """The names of the script's `fleetctl` commands. One that its parser refuses raises the usage error."""
    commands = list(manual.fleetctl_commands(script))
    for name, *words in commands:
        parser_of(name).read(words)
    return [name for name, *_ in commands]


@each_block("sh")
def test_each_fleetctl_in_a_shell_block_is_accepted(code):
    assert len(accepted(code)) == len(re.findall(r"\bfleetctl ", code))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_example_in_a_commands_help_is_accepted(name):
    examples = parser_of(name).epilog
    assert name in (names := accepted(examples))
    assert len(names) == len(re.findall(r"\bfleetctl ", examples))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_description_fits_in_80_columns(name):
    assert [line for line in parser_of(name).description.splitlines() if len(line) > 80] == []


async def test_each_example_in_the_main_help_is_accepted(unstarted):
    _, out, _ = await unstarted.fleetctl("--help")
    assert "spawn" in accepted(re.search(r"Examples:\n(.*?)\n\n", out, re.DOTALL)[1])


@pytest.mark.parametrize("page", PAGES)
def test_each_command_that_a_sentence_names_exists_with_its_flags(page):
    for span in manual.code_spans(page):
        if named := re.match(r"fleetctl\s+([a-z]\S*)", span):
            flags = set(re.findall(r"--[\w-]+", parser_of(named[1]).format_help()))
            assert set(re.findall(r"--[\w-]+", span)) <= flags, span


def newcomers_model(request):
    if request.name == "fix" and request.step == 0:
        return calls("write", file_path="fixed.py", content="mended = True\n")
    if "docstring" in request.prompt and not request.results:
        return calls("write", file_path="documented.py", content="documented = True\n")
    return says(f"answered: {request.prompt.rstrip('?')}")


async def test_getting_started_runs_from_top_to_bottom(unstarted, model):
    await need_sandbox()
    model.script = newcomers_model
    del unstarted.env["ANTHROPIC_API_KEY"]
    await unstarted.start()
    install, *steps = manual.blocks("docs/guides/getting-started.md", "sh")
    assert "fleetctl" not in install
    printed = {}
    for line in "".join(steps).splitlines():
        assert line.startswith("fleetctl "), "only fleetctl is safe to run here"
        typed = f"echo {KEY} | " if line == "fleetctl login" else ""
        status, out, err = await shell(unstarted, typed + line)
        assert status == 0, f"{line}\n{out}{err}"
        printed[line.partition("#")[0].strip()] = out
    assert "+mended = True" in printed["fleetctl diff fix"]
    assert "fixed.py" in printed["fleetctl log fix"]
    assert list(unstarted.work.iterdir()) == []
    assert printed["fleetctl wait fix"] == "answered: Give it a docstring too\n"
    assert re.findall(r"^\+(\w+) = True", printed["fleetctl diff fix --all"], re.MULTILINE) == ["documented", "mended"]
    assert "What does this project do?" in printed["fleetctl runs --here"]
    assert "Fix the bug in discount()" in printed["fleetctl runs --search discount"]


@each_block("python")
async def test_each_python_block_runs(fleet, code):
    await fleet.run()
    pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
    command = (sys.executable, "-W", "error", "-c", code)
    status, out, err = await finished(
        await asyncio.create_subprocess_exec(*command, env=fleet.env, cwd=fleet.work, **pipes)
    )
    assert (status, err) == (0, "")
    assert re.search(r"\bok", out)


@each_block("toml")
def test_each_toml_block_is_a_config_file_that_sets_something(code, tmp_path):
    config = tmp_path / "config.toml"
    defaults = read_settings(str(config), {})
    config.write_text(code, encoding="utf-8")
    assert read_settings(str(config), {}) != defaults


@each_block("json")
def test_each_json_block_parses_and_its_fleetctl_command_is_accepted(code):
    def check(entry):
        if entry.get("command") == "fleetctl":
            name, *words = entry["args"]
            parser_of(name).read(words)
        return entry

    assert json.loads(code, object_hook=check)


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for link in manual.links(page):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {link.partition("#")[0] for link in manual.links("README.md")} == {"README.md"}


@pytest.mark.parametrize("page", PAGES)
def test_each_make_target_exists(page):
    rules = "".join(map(manual.text_of, ["Makefile", *ROOT.glob("tests/*/targets.mk")]))
    code = "\n".join([*manual.code_spans(page), *manual.blocks(page, "sh")])
    named = re.findall(r"^make ([a-z][\w-]*)", code, re.MULTILINE)
    assert set(named) <= set(re.findall(r"^([\w-]+):", rules, re.MULTILINE))


def test_each_path_on_the_architecture_page_exists():
    paths = [span for span in manual.code_spans("docs/architecture.md") if re.search(r"/|\.(py|toml)$", span)]
    assert paths
    folders = [ROOT / folder for folder in (".", "fleetd", "fleetd/workspace", "clients")]
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


def with_this_ram(default):
    return default.replace("Half of the RAM", str(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2))


@pytest.mark.parametrize(("page", "heading", "column"), [("README.md", "Flag", 0), ("docs/limits.md", "Key", 1)])
def test_a_table_of_seatbelts_has_each_flag_with_its_default(page, heading, column):
    rows = [row[column : column + 2] for row in manual.table(page, heading) if row[column].startswith("--")]
    assert chosen_limits(parser_of("limits").read(list(map(with_this_ram, chain(*rows))))) == asdict(Limits())


def test_the_defaults_of_the_config_files_limits_are_those_of_the_code(tmp_path):
    defaults, config = asdict(Limits()), tmp_path / "config.toml"
    rows = [row for row in manual.table("docs/configuration.md", "Key") if row[0] in defaults]
    config.write_text(
        "\n".join(["[limits]", *(f"{key} = {with_this_ram(default.partition('`')[0])}" for key, default, _ in rows)])
    )
    assert asdict(read_settings(str(config), {}).limits) == defaults
