import asyncio
import os
import re
import sys

import pytest

from fleetd.protocol.sizes import TOOL_RESULT_CHARS
from fleetd.workspace.sandbox.output import HEAD_BYTES, TAIL_BYTES
from fleetd_scripted import calls, says
from tests.support import mcp_server
from tests.support.daemon import KEY
from tests.support.folders import commit, git, lay_out
from tests.support.playing import bash, cast, hire, next_card, play, results

SECRET = "QZQZ-made-up-9f3K-QZQZ"
ENV = f"DEBUG=0\nSTRIPE_KEY={SECRET}\nANTHROPIC_API_KEY={KEY}\n"
READ = calls("read", file_path=".env")
SERVER = {"command": sys.executable, "args": [mcp_server.__file__, "more"]}


def placeholder(text):
    return re.search(r"\[secret:STRIPE_KEY:\w+\]", text)[0]


def assert_nothing_leaked(fleet):
    assert not [request for request in fleet.model.requests if "QZQ" in str(request.body)]
    assert not [file for file in fleet.state.glob("*") if file.is_file() and b"QZQZ" in file.read_bytes()]


async def test_an_env_file_that_is_read_and_written_back_after_a_restart_keeps_its_secrets(daemon, model):
    def write_back(_):
        text = re.sub(r"(?m)^\d+\t", "", results(model)[0])
        return calls("write", file_path=".env", content=text.replace("DEBUG=0", "DEBUG=1") + "\n")

    lay_out(daemon.work, {".env": ENV})
    cast(model, trunk=[READ, says("read"), write_back, READ])
    id = (await daemon.run(kind="chat"))["id"]
    await daemon.restart()
    await daemon.call("message", id=id, text="turn debugging on")
    await daemon.wait(id)
    assert (daemon.work / ".env").read_text() == ENV.replace("DEBUG=0", "DEBUG=1")
    assert placeholder(results(model)[0]) == placeholder(results(model)[-1])
    assert_nothing_leaked(daemon)


async def test_no_tool_and_no_instruction_shows_a_secret(fleet):
    commit(fleet.work, {"AGENTS.md": f"Use {SECRET}", "log": f"sent {SECRET}", SECRET: ""})
    git(fleet.work, "remote", "add", "origin", "https://me:QZQZ@example.invalid/r.git")
    lay_out(fleet.work, {"api/.env": ENV})
    said = await play(
        fleet,
        calls("read", file_path="log") + calls("read", file_path=".") + calls("glob", pattern="*"),
        calls("grep", pattern="sent") + calls("read", file_path=".git/config") + bash("git remote -v"),
        calls("edit", file_path="log", old_string="sent", new_string="got"),
        bash(". api/.env; echo ${#STRIPE_KEY} $STRIPE_KEY"),
    )
    assert ["[secret:" in text for text in said] == [True] * 6 + [False, True]
    assert said[-1].startswith(f"{len(SECRET)} [secret:STRIPE_KEY:")
    assert_nothing_leaked(fleet)


@pytest.mark.parametrize(
    "command",
    [
        "cat .env; rm .env",
        "mkdir a; echo NEW_KEY=$(echo qzqz-new-value | tr qz QZ) > a/.env; cut -d= -f2 a/.env",
        "echo NEW_KEY=$(echo qzqz-new-value-1 | tr qz QZ) > .env.tmp; cat .env.tmp; rm .env.tmp",
        "sed -i s/made/changed/ .env; cat .env",
        f". ./.env; printf %{HEAD_BYTES - 5}s%s%300000s%s%{TAIL_BYTES - 5}s . $STRIPE_KEY . $STRIPE_KEY .",
        "iconv -t UTF-16 .env > wide.env; cat wide.env",
    ],
    ids=["deleted", "made", "made and deleted", "changed", "cut", "UTF-16"],
)
async def test_a_commands_output_is_masked_whatever_it_does_to_the_file(fleet, command):
    lay_out(fleet.work, {".env": ENV})
    (said,) = await play(fleet, bash(command))
    assert ("[secret:" in said, "Q" in said) == (True, False)
    assert_nothing_leaked(fleet)


async def test_a_file_that_the_person_makes_during_the_run_counts_at_once(fleet):
    def after_the_person(_):
        lay_out(fleet.work, {".env": ENV, "log": SECRET})
        return calls("read", file_path="log")

    assert placeholder((await play(fleet, calls("glob", pattern="*"), after_the_person))[1])


async def test_a_pipe_named_env_is_not_opened_and_an_example_stays_readable(fleet):
    os.mkfifo(fleet.work / ".env")
    lay_out(fleet.work, {".env.example": "STRIPE_KEY=sk_test_1234567890\n"})
    said = await play(fleet, bash("cat .env.example"), calls("read", file_path=".env.example"))
    assert all("STRIPE_KEY=sk_test_1234567890" in text for text in said)


@pytest.mark.parametrize("params", [{"cwd": "pkg"}, {"worktree": True}], ids=["subfolder", "worktree"])
@pytest.mark.parametrize("who", ["trunk", "kid"])
async def test_the_projects_secrets_are_kept_from_an_agent_that_works_elsewhere(fleet, model, who, params):
    commit(fleet.work, {"log": SECRET, "pkg/log": SECRET})
    lay_out(fleet.work, {".env": ENV})
    look = [calls("read", file_path="log")]
    if who == "kid":
        cast(model, trunk=[hire("kid", **params)], kid=look)
        await fleet.run()
    else:
        cast(model, trunk=look)
        await fleet.run(**params if "worktree" in params else {"cwd": str(fleet.work / "pkg")})
    assert placeholder(results(model, who)[0])
    assert_nothing_leaked(fleet)


async def test_a_passed_variable_and_the_api_key_are_masked_and_restored_in_any_file(fleet, model):
    def rewrite(request):
        return calls("write", file_path="a", content=request.results[0].removeprefix("1\t") + " more")

    lay_out(fleet.work, {"a": f"{SECRET} {KEY}"})
    said = await play(fleet, calls("read", file_path="a"), rewrite, env={"STRIPE_KEY": SECRET})
    assert re.fullmatch(r"1\t\[secret:STRIPE_KEY:\w+\] \[secret:API_KEY:\w+\]", said[0])
    assert (fleet.work / "a").read_text() == f"{SECRET} {KEY} more"


async def test_a_command_a_search_or_an_mcp_call_with_a_placeholder_is_refused(fleet):
    def use_it(request):
        mark = placeholder(request.results[0])
        return bash(f"echo {mark} > out") + calls("grep", pattern=re.escape(mark)) + calls("mcp__s__echo", text=mark)

    lay_out(fleet.work, {".env": ENV})
    _, *refusals = await play(fleet, READ, use_it, mcp_servers={"s": SERVER})
    assert [". ./.env" in text for text in refusals] == [True] * 3
    assert not (fleet.work / "out").exists()


async def test_an_mcp_result_or_error_is_masked_before_it_is_cut(fleet):
    fleet.config.write_text(
        f"[mcp_servers.s]\ncommand = {SERVER['command']!r}\nargs = {SERVER['args']!r}\n"
        "env = { SERVICE_TOKEN = 'made-up-token-QZQZ' }\n"
    )
    lay_out(fleet.work, {".env": ENV, "long": ("." * 100 + SECRET) * 2000})
    long, env, died = await play(
        fleet, calls("mcp__s__echo", file="long"), calls("mcp__s__env"), calls("mcp__s__die", then="." * 994)
    )
    assert (len(long) <= TOOL_RESULT_CHARS + 100, "saved whole in" in long) == (True, True)
    assert ("[secret:SERVICE_TOKEN:" in env, "Its log ends" in died) == (True, True)
    assert_nothing_leaked(fleet)


async def test_an_editor_gets_no_text_of_a_file_with_a_secret(fleet):
    lay_out(fleet.work, {".env": ENV, "a": "DEBUG=0"})
    edits = [calls("edit", file_path=path, old_string="DEBUG=0", new_string="DEBUG=1") for path in (".env", "a")]
    async with fleet.watching() as wire:
        await play(fleet, *edits)
        changes = [await wire.event(type="file_changed", path=str(fleet.work / path)) for path in (".env", "a")]
    texts = [(change.get("old_text"), change.get("new_text")) for change in changes]
    assert texts == [(None, None), ("DEBUG=0", "DEBUG=1")]


async def test_a_prompt_loses_the_projects_secrets_and_keeps_a_new_one(fleet, model):
    lay_out(fleet.work, {".env": ENV})
    await fleet.run(f"Add db://me:hunter2@host to this file: STRIPE_KEY={SECRET}")
    assert re.fullmatch(r"Add db://me:hunter2@host to this file: STRIPE_KEY=\[secret:.*\]", model.requests[0].prompt)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_a_short_password_is_masked_in_any_encoding_and_with_crlf(fleet, encoding):
    lay_out(fleet.work, {".env": f"PASSWORD=QZQ\u00e9\r\nA_TOKEN=QZQ\r\n{ENV}".encode(encoding)})
    grep = calls("grep", pattern="DEBUG", context=2)
    said = await play(fleet, READ, grep, bash("cat .env"), bash(". ./.env 2>/dev/null; declare -p A_TOKEN"))
    assert ["[secret:PASSWORD:" in text for text in said[:3]] == [True] * 3
    assert "Q" not in "".join(said)


@pytest.mark.parametrize("allow", [True, False])
async def test_the_owners_note_on_an_approval_is_masked(fleet, model, allow):
    lay_out(fleet.work, {".env": ENV})
    cast(model, trunk=[bash("true", network=True, reason="why not")])
    id = await fleet.spawn()
    await fleet.call("approve", id=(await next_card(fleet))["id"], allow=allow, text=f"It is {SECRET}")
    await fleet.wait(id)
    assert (bool(placeholder(results(model)[0])), SECRET in results(model)[0]) == (True, False)


async def test_a_branch_gets_its_parents_unread_message_without_the_secrets_in_it(fleet, model):
    lay_out(fleet.work, {".env": ENV})
    hold = asyncio.Event()
    model.script = lambda request: says("ok", until=hold if request.name == "trunk" else None)
    id = await fleet.spawn(kind="chat")
    await model.until(lambda: model.in_flight)
    await fleet.call("message", id=id, text=f"try {SECRET}")
    await fleet.wait((await fleet.call("branch", id=id, name="twig", prompt="go on"))["id"])
    hold.set()
    assert "try [secret:STRIPE_KEY:" in model.of("twig")[0].heard
    assert not [request for request in model.requests if "QZQ" in str(request.body)]
