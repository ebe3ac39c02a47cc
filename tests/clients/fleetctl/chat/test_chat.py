import asyncio
import signal
import stat
from contextlib import asynccontextmanager

import pytest

from fleetd_scripted import Fault, Reply, calls, says
from tests.support.commands import need_sandbox
from tests.support.terminal import on_terminal
from tests.support.waiting import eventually

CTRL_C, CTRL_D, UP, ALT_ENTER = "\x03", "\x04", "\x1b[A", "\x1b\r"


def echoes(request):
    return says("a summary" if request.wants_summary else f"heard {request.prompt}")


@asynccontextmanager
async def chatting(fleet, *args, **options):
    async with on_terminal(fleet, "chat", "--name", "talk", *args, **{"lines": 100} | options) as terminal:
        await terminal.shows("talk ")
        yield terminal


async def say(terminal, text, until):
    terminal.type(f"{text}\r")
    await terminal.shows(until)


async def test_a_chat_is_left_and_returned_to(fleet, model):
    model.script = echoes
    async with chatting(fleet, "--max-steps", "7", "one") as terminal:
        await terminal.shows("turn 1 · $")
        await say(terminal, "two", "turn 2")
        terminal.type(CTRL_D)
        assert await terminal.exits() == 0
        agent = await fleet.agent("talk")
        assert f"Return with: fleetctl attach {agent['id']}" in terminal.text
    assert (agent["state"], agent["limits"]["max_steps"]) == ("idle", 7)
    async with on_terminal(fleet, "attach", "talk") as terminal:
        await terminal.shows("talk idle")
        assert "> one\n\n  heard one\n\nturn 1\n\n> two\n\n  heard two" in terminal.text
        await say(terminal, "three", "heard three")


async def test_the_status_does_not_show_before_the_conversation_that_it_belongs_to(fleet, model, monkeypatch):
    model.script = echoes
    await fleet.run("one", kind="chat", name="talk")
    checkpoints, asked, release = fleet.runtime.resources.checkpoints, asyncio.Event(), asyncio.Event()

    async def held_diff(*args, diff=checkpoints.diff, **options):
        asked.set()
        await release.wait()
        return await diff(*args, **options)

    monkeypatch.setattr(checkpoints, "diff", held_diff)
    async with on_terminal(fleet, "attach", "talk") as terminal:
        await eventually(asked.is_set)
        terminal.resize(90, 50)  # This makes it work out the status again.
        terminal.type("draft")
        await terminal.shows("> draft")
        early = terminal.text
        release.set()
        await terminal.shows("heard one\n\nturn 1\n\ntalk idle")
    assert "talk idle" not in early


async def test_a_chat_in_which_nothing_was_said_is_not_kept(fleet):
    async with chatting(fleet) as terminal:
        terminal.type(CTRL_D)
        assert await terminal.exits() == 0
    assert (await fleet.call("agents"))["agents"] == []


async def test_a_line_typed_just_before_ctrl_d_is_sent_and_the_turn_goes_on(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: says("late", until=release)
    async with chatting(fleet) as terminal:
        terminal.type(f"work\r{CTRL_D}")
        assert await terminal.exits() == 0
        assert "goes on without you" in terminal.text
    release.set()
    assert (await fleet.wait("talk"))["result"] == "late"


async def test_markdown_shows_while_it_streams_and_ctrl_c_keeps_what_came(fleet, model):
    model.script = lambda request: says("**First** part.\n\nSecond part " + "and on " * 20, fault=Fault.STALL, piece=8)
    async with chatting(fleet, "go") as terminal:
        await terminal.shows("  First part.\n\n  Second part")
        terminal.type(CTRL_C)
        await terminal.shows("interrupted")
        assert terminal.text.count("Second part") == 1
        model.script = echoes
        await say(terminal, "again", "heard again")


async def test_a_charge_that_is_only_assumed_is_explained(fleet, model):
    model.script = lambda request: says("an answer " * 20, fault=None if request.attempt else Fault.CUT)
    async with chatting(fleet, "go") as terminal:
        await terminal.shows("the most that it can have cost")


async def test_a_message_steers_a_turn_that_is_under_way(fleet, model):
    release = asyncio.Event()
    model.script = lambda request: (
        echoes(request) if request.step else Reply(calls=[("glob", {"pattern": "*"})], until=release)
    )
    async with chatting(fleet, "go") as terminal:
        await model.until(lambda: model.in_flight)
        terminal.type("go left\r")
        await terminal.shows("> go left\n\ntalk running")
        release.set()
        await terminal.shows("heard go left")
    assert (await fleet.agent("talk"))["turns"] == 1


async def test_a_retry_voids_the_text_so_far(fleet, model):
    model.script = lambda request: (
        says("right") if request.attempt else says("wrong\n\n" + "more " * 40, fault=Fault.CUT, pace=0.01)
    )
    async with chatting(fleet, "go") as terminal:
        await terminal.shows("trying again")
        await terminal.shows("turn 1")
        assert terminal.text.index("wrong") < terminal.text.index("does not count") < terminal.text.index("right")
        assert "more" not in terminal.text


async def test_a_failed_turn_says_why_and_the_chat_goes_on(fleet, model):
    model.script = lambda request: says("no such thing", status=400) if request.prompt == "go" else echoes(request)
    async with chatting(fleet, "go") as terminal:
        await terminal.shows("failed: ")
        await terminal.shows("no such thing")
        await say(terminal, "again", "heard again")


@pytest.mark.parametrize(
    ("keys", "sent"),
    [
        (f"a{ALT_ENTER}b\\\rc\r", "a\nb\nc"),
        ("\x1b[200~see me\r\n  é\r\x1b[201~!\r", "see me\n  é\n!"),
        (f"junk{CTRL_C}ac\x1b[Db\r", "abc"),
        ("/etc/hosts is wrong\r", "/etc/hosts is wrong"),
        ("/tmp is full\r", "/tmp is full"),
        (" /help is a route\r", "/help is a route"),
    ],
)
async def test_what_is_typed_is_sent_as_one_message(fleet, model, keys, sent):
    async with chatting(fleet) as terminal:
        terminal.type(keys)
        await terminal.shows("turn 1")
    assert [request.prompt for request in model.requests] == [sent]


async def test_history_is_private_outlives_the_chat_and_holds_no_key(fleet, model):
    async with chatting(fleet) as terminal:
        await say(terminal, "remember me", "turn 1")
        await say(terminal, "use sk-ant-secret", "turn 2")
    history = fleet.state / "chat-history"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    assert "secret" not in history.read_text()
    async with chatting(fleet) as terminal:
        terminal.type(UP)
        await terminal.shows("> remember me")


async def test_commands_complete_and_a_wrong_one_is_not_sent(fleet, model):
    async with chatting(fleet) as terminal:
        terminal.type("/bra")
        await terminal.shows("Fork this conversation")
        await say(terminal, "nhc", "Did you mean /branch?")
        await say(terminal, "/branch --turn 9", "there is no turn 9")
        await say(terminal, "/help", "Alt-Enter")
    assert model.requests == []


async def test_a_branch_from_an_earlier_turn_forgets_the_later_ones(fleet, model):
    model.script = echoes
    async with chatting(fleet, "apples") as terminal:
        await terminal.shows("turn 1")
        await say(terminal, "pears", "turn 2")
        await say(terminal, "/branch --turn 1 plums", "heard plums")
        assert "apples" in model.requests[-1].heard
        assert "pears" not in model.requests[-1].heard
        await say(terminal, "/agents", "└ branch-1")
        await say(terminal, "/switch talk", "── talk")
        await say(terminal, "figs", "heard figs\n\nturn 3")
        assert "plums" not in model.requests[-1].heard
        await say(terminal, "/branch", "branch-2 idle")
        await say(terminal, "dates", "heard dates")
        assert "figs" in model.requests[-1].heard
    assert [agent["fuel"] for agent in await fleet.tree("talk")] == [3, 2, 2]


async def test_diff_undo_cost_and_compact(fleet, model):
    model.script = lambda request: (
        echoes(request) if request.step else calls("write", file_path="a.txt", content="new line\n")
    )
    async with chatting(fleet, "go") as terminal:
        await terminal.shows("1 file changed: /diff")
        await say(terminal, "/diff", "+new line")
        await say(terminal, "/undo", "removed  a.txt")
        assert not (fleet.work / "a.txt").exists()
        await say(terminal, "/diff", "The change was undone")
        await say(terminal, "/undo", "redid the change to 1 file")
        assert (fleet.work / "a.txt").exists()
        await say(terminal, "/cost", f"{model.tokens:,} of 600,000 tokens")
        await say(terminal, "/compact", "replaced by a summary")


async def test_a_workers_card_is_asked_in_place_and_a_draft_does_not_answer_it(fleet, model):
    release = asyncio.Event()

    def script(request):
        if request.step:
            return says("over")
        if request.name == "talk":
            return calls("amnemon", name="helper", prompt="run it")
        return Reply(calls=[("bash", {"command": "touch ran", "unsandboxed": True, "reason": "must"})], until=release)

    model.script = script
    async with chatting(fleet, "go") as terminal:
        await terminal.shows("helper  running")
        terminal.type("yes")
        await terminal.shows("> yes")
        release.set()
        await terminal.shows("Allow?")
        assert "talk > helper" in terminal.text
        await say(terminal, "", "Allow? [y]es, [n]o, [a]lways in this tree:\nAllow?")
        assert not (fleet.work / "ran").exists()
        await say(terminal, "y", "helper: done")
        await terminal.shows("turn 1")
        await terminal.ends_with("> yes")
    assert (fleet.work / "ran").exists()


async def test_a_card_can_be_put_off_and_ctrl_c_at_it_interrupts(fleet, model):
    model.script = lambda request: calls("bash", command="touch ran", unsandboxed=True, reason="must")
    async with chatting(fleet, "go") as terminal:
        await terminal.shows("Allow?")
        terminal.type(CTRL_D)
        await terminal.shows("Enter shows the card")
        terminal.type("\r")
        await terminal.shows("Allow?", times=2)
        terminal.type(CTRL_C)
        await terminal.shows("talk idle")
    assert not (fleet.work / "ran").exists()


async def test_a_top_up_can_be_declined_and_then_given(fleet, model):
    model.script = echoes
    async with chatting(fleet, "--max-tokens", "100", "go") as terminal:
        await terminal.shows("go on? [y/N]")
        await say(terminal, "n", "Enter tops up")
        assert model.requests == []
        terminal.type("\r")
        await terminal.shows("go on? [y/N]", times=2)
        await say(terminal, "y", "heard go")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
async def test_a_chat_carries_on_across_a_restart(daemon, model, how):
    daemon.config.write_text("shutdown_grace = 0\n")
    await daemon.restart()
    model.script = lambda request: (
        says("lost words " * 20, fault=Fault.STALL) if not (request.attempt or request.step) else echoes(request)
    )
    async with chatting(daemon, "one") as terminal:
        await terminal.shows("lost words")
        await daemon.restart(how)
        await terminal.shows("heard one")
        await say(terminal, "two", "heard two")
        assert "lost words" not in terminal.text


async def test_attach_shows_an_ended_worker_and_a_message_revives_it(fleet, model):
    model.script = lambda request: calls("reply", result=f"result of {request.prompt}")
    await fleet.run("the job")
    async with on_terminal(fleet, "attach", "trunk") as terminal:
        await terminal.shows("trunk done")
        assert "result of the job" in terminal.text
        await say(terminal, "more", "result of more")


async def test_attach_asks_a_waiting_card_and_ctrl_c_does_not_end_a_worker(fleet, model):
    model.script = lambda request: (
        says("", until=asyncio.Event()) if request.step else calls("bash", command="true", unsandboxed=True, reason="x")
    )
    await fleet.reaches(await fleet.spawn(), waiting_for="approval")
    async with on_terminal(fleet, "attach", "trunk") as terminal:
        await terminal.shows("Allow?")
        await say(terminal, "y", "trunk running")
        terminal.type(CTRL_C)
        await terminal.shows("no turn to interrupt")
        assert (await fleet.agent("trunk"))["outcome"] is None
        await say(terminal, "/cancel", "trunk cancelled")


async def test_attach_shows_the_workers_of_a_guest(fleet, model):
    model.script = lambda request: says("", until=asyncio.Event())
    guest = await fleet.call("guest", cwd=str(fleet.work), name="script")
    await fleet.call("spawn", socket=guest["socket"], prompt="go", name="helper")
    async with on_terminal(fleet, "attach", "script") as terminal:
        await terminal.shows("helper  running")
        assert "a guest" in terminal.text


@pytest.mark.parametrize("command", [["chat"], ["attach", "x"]])
async def test_without_a_terminal_it_says_what_to_use(fleet, command):
    status, _, err = await fleet.fleetctl(*command)
    assert (status, "needs a terminal" in err) == (2, True)


async def test_ctrl_c_on_a_draft_clears_it_and_keeps_the_wakeups(fleet, model):
    model.script = lambda request: echoes(request) if request.step else calls("schedule", note="later", after=3600)
    async with chatting(fleet, "--allow-schedule", "go") as terminal:
        await terminal.shows("turn 1")
        await terminal.shows("talk sleeping")
        terminal.type(f"a draft{CTRL_C}{CTRL_C}")
        await terminal.shows("Nothing is running")
        assert "a draft" not in terminal.text
    assert (await fleet.agent("talk"))["waiting_for"] == "wakeup"


async def test_an_unused_chat_ends_when_its_terminal_is_killed(fleet):
    async with chatting(fleet) as terminal:
        terminal.child.kill(signal.SIGKILL)
        await fleet.reaches("talk", outcome="cancelled")


async def test_a_turns_ending_names_a_loss_first_and_only_once(fleet, model):
    await need_sandbox()
    with open(fleet.work / "huge", "wb") as sparse:
        sparse.truncate(300 << 20)
    model.script = lambda request: says("Done.") if request.step % 2 else calls("bash", command=request.prompt)
    async with chatting(fleet, "echo > huge") as terminal:
        await terminal.shows("1 file changed: /diff")
        lost = (await fleet.call("diff", id="talk"))["lost"]  # A file system with reflinks can save even this file.
        ending = "  Done.\n\n" + "Lost, because it was too large to copy first: huge\n" * len(lost) + "turn 1"
        await terminal.shows(ending)
    async with on_terminal(fleet, "attach", "talk") as terminal:
        await terminal.shows(ending)
        await say(terminal, "true", "turn 2")
        assert terminal.text.count("Lost") == len(lost)


async def test_a_job_is_shown_while_it_runs_and_its_end_wakes_the_chat(fleet, model):
    await need_sandbox()
    job = calls("bash", command="until [ -e go ]; do sleep 0.01; done; exit 3", run_in_background=True)
    model.script = lambda request: (job, says("started"), says("it failed"))[request.step]
    async with chatting(fleet, "serve") as terminal:
        await terminal.shows("turn 1")
        await terminal.shows("talk idle")
        await terminal.shows("1 job: until [ -e go ]")
        (fleet.work / "go").touch()
        await terminal.shows("it failed")
        assert "exit 3 [exit status 3]" in terminal.text
