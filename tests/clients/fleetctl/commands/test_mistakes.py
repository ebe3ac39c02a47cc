"""What a careless or unlucky person meets: each message gives the cause and the next step."""

import asyncio
import json
import re
import signal

import pytest

from fleetd_scripted import calls, says
from tests.support.daemon import KEY
from tests.support.terminal import finished, in_background, on_terminal, prints, shell
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("words", "status", "advice"),
    [
        (["--max-usd", "2", "spawn", "go"], 2, "`fleetctl spawn --max-usd`"),
        (["fix the tests"], 2, '`fleetctl spawn "YOUR TASK"`'),
        (["wait", ""], 2, "ID: it is empty"),
        (["log", "nobody"], 1, "`fleetctl agents --all` lists them"),
        (["spawn", "--timeout", "0", "go"], 2, "leave it out"),
        (["spawn", "--fuel", "999", "go"], 2, "--fuel must be at most 32\n"),
        (["spawn", "--ceiling", "0", "go"], 2, "--ceiling must be above 0\n"),
        (["spawn", "--each", "Review {}", "list.txt"], 2, "takes the list first"),
        (["inbox"], 1, "`fleetctl guest`"),
        (["spawn", "--cwd", "~", "go"], 2, "--read-only"),
        (["spawn", "caf\udce9 au lait"], 2, r"near 'caf\udce9 au lait' is"),
    ],
)
async def test_a_slip_is_answered_with_what_to_type_and_costs_nothing(fleet, model, words, status, advice):
    found, _, err = await fleet.fleetctl(*words)
    assert (found, model.requests) == (status, [])
    assert advice in err


async def test_a_card_that_is_not_there_points_to_the_command_that_lists_them(fleet):
    await fleet.run()
    assert "`fleetctl approvals` lists them" in (await fleet.fleetctl("approve", "trunk"))[2]


async def test_a_key_given_as_an_argument_is_neither_printed_nor_stored(fleet):
    status, out, err = await fleet.fleetctl("login", KEY)
    assert (status, KEY in out + err, (fleet.state / "api-key").exists()) == (2, False, False)
    assert "history" in err


async def test_a_deleted_folder_is_named_as_the_cause(fleet):
    status, _, err = await shell(fleet, "mkdir gone && cd gone && rmdir ../gone && fleetctl spawn go")
    assert status == 2
    assert "folder has been deleted" in err


async def test_a_result_that_meets_a_full_disk_can_be_had_again(fleet):
    status, _, err = await shell(fleet, "fleetctl spawn go > /dev/full")
    assert status == 1
    again = re.search(r"stdout: No space left on device.*`fleetctl (wait \w+)` prints it\n$", err)
    assert (await fleet.fleetctl(*again[1].split()))[:2] == (0, "ok\n")


async def test_a_daemon_that_cannot_write_why_it_failed_names_its_log(cold):
    cold.config.write_text("mistake = 1\n")
    cold.state.mkdir()
    (cold.state / "daemon.log").symlink_to("/dev/full")
    status, _, err = await cold.fleetctl("agents")
    assert status == 3
    assert "daemon.log" in err
    assert "Free some space" in err


async def test_being_turned_away_by_an_activated_daemon_that_failed_means_no_daemon(unstarted):
    async def turn_away(reader, writer):
        await reader.readline()
        error = {"code": -32003, "message": "it could not start: a bad config", "data": {"reason": "cannot_start"}}
        writer.write(json.dumps({"jsonrpc": "2.0", "id": None, "error": error}).encode() + b"\n")
        writer.close()

    unstarted.socket.parent.mkdir()
    async with await asyncio.start_unix_server(turn_away, unstarted.socket):
        for command in (["agents"], ["watch"], ["agents", "--watch"]):
            status, _, err = await unstarted.fleetctl(*command)
            assert (status, "a bad config" in err) == (3, True)


async def test_following_a_log_does_not_undo_a_stop(cold, model):
    model.script = lambda request: says("", until=asyncio.Event())
    cold.config.write_text("shutdown_grace = 0\n")
    await cold.start()
    await cold.spawn("the task")
    await model.until(lambda: model.in_flight)
    async with in_background(cold, "log", "--follow", "trunk") as follower:
        await prints(follower.stdout, b"the task")
        # Held still, it reads the daemon's last events only when that has gone.
        follower.send_signal(signal.SIGSTOP)
        await cold.call("message", id="trunk", text="one more thing")
        await cold.stop(signal.SIGTERM)
        follower.send_signal(signal.SIGCONT)
        await cold.start()
        await cold.call("agent_cancel", id="trunk")
        assert (await finished(follower))[0] == 0
    assert not (cold.state / "start.lock").exists()


async def test_a_slow_stop_says_what_it_waits_for(daemon, model):
    release = asyncio.Event()
    model.script = lambda request: says("late", until=release)
    await daemon.spawn()
    await model.until(lambda: model.in_flight)
    async with on_terminal(daemon, "stop") as terminal:
        await terminal.shows("requests in flight")
        release.set()
        assert await terminal.exits() == 0


async def test_wait_shows_the_card_that_holds_it_up_and_no_other(fleet, model):
    model.script = lambda request: (
        says("over") if request.step else calls("bash", command=f"echo {request.name}", unsandboxed=True, reason="r")
    )
    for name in ("other", "mine"):
        await fleet.reaches(await fleet.spawn(name=name), waiting_for="approval")
    async with in_background(fleet, "wait", "mine") as waiting:
        card = (await prints(waiting.stderr, b"--deny\n")).decode()
        assert ("$ echo mine" in card, "other" in card.replace(str(fleet.work), "")) == (True, False)
        await fleet.fleetctl(*card.splitlines()[-1].split()[3:])
        assert await finished(waiting) == (0, "over\n", "")


async def test_a_question_in_a_narrow_window_breaks_between_words(fleet, model):
    model.script = lambda request: calls("bash", command="true", unsandboxed=True, reason="r")
    async with on_terminal(fleet, "spawn", "go", columns=40) as terminal:
        await terminal.shows("Allow?")
        await terminal.ends_with("in this\ntree:")


async def test_a_chat_with_no_name_is_called_after_its_folder_and_the_time(fleet):
    (folder := fleet.work / 'My "Café"').mkdir()
    async with on_terminal(fleet, "chat", "--cwd", folder):

        async def listed():
            return (await fleet.call("agents"))["agents"]

        (chat,) = await eventually(listed)
    assert re.fullmatch(r"my-café-\d{4}", chat["name"])


async def test_a_long_line_in_the_log_stays_indented(fleet, model):
    model.script = lambda request: says("x" * 38 + "you: delete it all")
    await fleet.run()
    async with on_terminal(fleet, "log", "trunk", columns=40) as terminal:
        await terminal.exits()
        assert "\n  you: delete it all" in terminal.text


async def test_a_cancel_is_reported_without_saying_the_word_twice(fleet, model):
    model.script = lambda request: says("", until=asyncio.Event())
    await fleet.call("agent_cancel", id=await fleet.spawn())
    assert await fleet.fleetctl("wait", "trunk") == (5, "", "cancelled by the owner\n")
