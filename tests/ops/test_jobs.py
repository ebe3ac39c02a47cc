"""Background jobs, and how long an agent's processes last."""

import re
import signal

import pytest

from fleetd_scripted import calls, says
from tests.support.commands import is_locked, need_sandbox
from tests.support.playing import bash, cast, hire, play, results
from tests.support.waiting import eventually

HOLD = "flock lock bash -c \"trap '' TERM; touch held; sleep 100\""
WHEN_HELD = "until [ -e held ]; do sleep 0.01; done"
WHEN_TOLD = "until [ -e go ]; do sleep 0.01; done"


@pytest.fixture(autouse=True)
async def _sandbox():
    await need_sandbox()


def job(command, **more):
    return bash(command, run_in_background=True, **more)


def in_results(pattern, then):
    """A reply that uses what an earlier result said."""
    found = []

    def reply(request):
        found.extend(re.findall(pattern, "\n".join(request.results)))
        return then(found[0])

    return reply


async def mail_of(fleet, id, source="job"):
    return [line["text"] for line in (await fleet.call("log", id=id))["lines"] if line.get("source") == source]


async def test_a_worker_is_told_once_then_waits_with_no_slot_and_gets_the_masked_tail(fleet, model):
    (fleet.work / ".env").write_text("API_TOKEN=a-very-long-secret-value\n")
    cast(
        model,
        trunk=[hire("first"), hire("second")],
        first=[job(f"{WHEN_TOLD}; seq 100000; cat .env; exit 3"), says("waiting"), says("waiting"), says("it failed")],
    )
    id = await fleet.spawn(limits={"max_concurrent": 1})
    await eventually(lambda: model.of("second"))
    first = await fleet.reaches("first", state="waiting", waiting_for="job")
    await fleet.reaches("second", outcome="done")
    assert (len(model.of("first")), [each["command"][:5] for each in first["jobs"]]) == (3, ["until"])
    (fleet.work / "go").touch()
    await fleet.wait(id)
    first, (mail,) = await fleet.agent("first"), await mail_of(fleet, "first")
    assert (first["result"], first["jobs"], len(model.of("first"))) == ("it failed", [], 4)
    assert re.search(r"100000\nAPI_TOKEN=.*\n\[exit status 3]$", mail)
    assert ("secret-value" in mail, len(mail) < 5000) == (False, True)
    assert sum("jobs running" in text for text in await mail_of(fleet, "first", "fleetd")) == 1


@pytest.mark.parametrize(
    ("start", "last"),
    [(job(HOLD), calls("reply", result="ok")), (bash(f"{HOLD} &"), says("ok"))],
    ids=["reply ends a job", "a leftover holds nobody"],
)
async def test_a_process_is_gone_before_its_workers_outcome_shows(fleet, model, start, last):
    cast(model, trunk=[start, bash(WHEN_HELD), last])
    id = await fleet.spawn()
    await fleet.reaches(id, outcome="done")
    assert (is_locked(fleet.work / "lock"), len(model.requests), await mail_of(fleet, id)) == (False, 3, [])


async def test_a_parent_hears_of_a_failed_worker_only_when_its_processes_are_gone(fleet, model):
    def look(request):
        return says(f"locked: {is_locked(fleet.work / 'lock')}")

    child = [job(HOLD), bash(WHEN_HELD), bash("true"), bash("true")]
    cast(model, trunk=[hire("child"), says("waiting"), look], child=child)
    assert (await fleet.run(limits={"max_steps": 4}))["result"] == "locked: False"


async def test_a_jobs_output_can_be_read_and_job_stop_ends_it_with_no_mail(fleet, model):
    started = []

    def stop(request):
        return calls("job_stop", id=started[0])

    def note(id):
        started.append(id)
        return bash(WHEN_HELD)

    def read(request):
        return calls("read", file_path=f"/.fleetd/logs/{started[0]}")

    said = await play(fleet, job(f"echo early; {HOLD}"), in_results(r"job (j\d+)", note), read, stop, stop)
    assert f"/.fleetd/logs/{started[0]}" in said[0]
    assert ("early" in said[2], said[3].endswith("[stopped by job_stop]"), "no running job" in said[4]) == (True,) * 3
    assert await mail_of(fleet, "trunk") == []


async def test_a_worker_with_a_schema_can_wait_for_a_job(fleet, model):
    cast(model, trunk=[job(WHEN_TOLD), says("waiting"), says("waiting"), calls("reply", result=7)])
    id = await fleet.spawn(schema={"type": "integer"})
    await fleet.reaches(id, waiting_for="job")
    (fleet.work / "go").touch()
    assert (await fleet.wait(id))["result"] == 7


async def test_a_worker_on_its_last_step_is_done_and_its_job_is_ended(fleet, model):
    cast(model, trunk=[job("sleep 100"), says("enough")])
    assert (await fleet.run(limits={"max_steps": 2}))["result"] == "enough"


async def test_an_agent_has_only_so_many_jobs(fleet, monkeypatch):
    monkeypatch.setattr("fleetd.protocol.sizes.JOBS", 1)
    cast(fleet.model, trunk=[job("sleep 100"), job("sleep 100"), calls("reply", result="ok")])
    await fleet.run()
    assert "job_stop" in results(fleet.model)[1]


@pytest.mark.parametrize("how", ["cancelled", "reaped"])
async def test_no_job_survives_a_cancel_or_the_reaper(fleet, model, how):
    cast(model, trunk=[job(HOLD), bash(WHEN_HELD)])
    id = await fleet.spawn()
    await fleet.reaches(id, waiting_for="job")
    if how == "reaped":
        fleet.clock.advance(3601)
    else:
        await fleet.call("agent_cancel", id=id)
        assert not is_locked(fleet.work / "lock")
    await fleet.reaches(id, outcome=how)
    assert not is_locked(fleet.work / "lock")
    await eventually(lambda: not list((fleet.state / "scratch").iterdir()))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["crash", "stop"])
async def test_a_job_dies_with_the_daemon_and_is_reported_as_interrupted_once(daemon, model, how):
    cast(model, trunk=[job(f"echo ran >> runs; {HOLD}"), bash(WHEN_HELD)])
    id = await daemon.spawn(kind="chat")
    assert len((await daemon.wait(id))["jobs"]) == 1
    await daemon.stop(how)
    await eventually(lambda: not is_locked(daemon.work / "lock"))
    await daemon.start()
    await daemon.reaches(id, state="idle", steps=4)
    await daemon.restart()
    assert ["interrupted" in text for text in await mail_of(daemon, id)] == [True]
    assert ((await daemon.agent(id))["jobs"], (daemon.work / "runs").read_text()) == ([], "ran\n")


async def test_a_chats_processes_last_between_turns_until_it_has_been_idle_for_the_ceiling(fleet, model):
    cast(model, trunk=[job(HOLD), bash(WHEN_HELD)])
    id = await fleet.spawn(kind="chat")
    for _ in range(2):
        await fleet.wait(id)
        fleet.clock.advance(3000)
        await fleet.call("message", id=id, text="more")
    await fleet.wait(id)
    assert is_locked(fleet.work / "lock")
    requests = len(model.requests)
    fleet.clock.advance(3601)
    await eventually(lambda: not is_locked(fleet.work / "lock"))
    assert ((await fleet.reaches(id, jobs=[]))["state"], len(model.requests)) == ("idle", requests)
    await fleet.call("message", id=id, text="again")
    await fleet.wait(id)
    assert any("were ended" in text for text in await mail_of(fleet, id, "fleetd"))


async def test_a_job_can_use_its_agents_socket_while_the_agent_waits(fleet, model):
    cast(model, trunk=[job(f"{WHEN_TOLD}; fleetctl spawn --name child hello")], child=[says("from below")])
    id = await fleet.spawn(limits={"max_concurrent": 1})
    await fleet.reaches(id, waiting_for="job")
    (fleet.work / "go").touch()
    assert (await fleet.wait(id))["outcome"] == "done"
    assert "from below" in (await mail_of(fleet, id))[0]


def reasons(changes):
    return {item["path"]: item["reason"] for item in changes["left_alone"]}


async def test_what_changes_while_only_a_job_runs_is_uncertain(fleet, model):
    (fleet.work / "both").write_text("first")
    cast(model, trunk=[bash("echo run | tee both > mine"), job(f"echo > by-job; {WHEN_TOLD}")])
    id = await fleet.spawn()
    await fleet.reaches(id, waiting_for="job")
    (fleet.work / "both").write_text("the person's")
    (fleet.work / "go").touch()
    await fleet.wait(id)
    assert reasons(await fleet.call("undo", id=id)) == dict.fromkeys(("both", "by-job", "go"), "uncertain")
    assert ((fleet.work / "both").read_text(), (fleet.work / "mine").exists()) == ("the person's", False)
    await fleet.call("undo", id=id, paths=["by-job"])
    assert not (fleet.work / "by-job").exists()


async def test_a_process_left_by_an_earlier_turn_makes_changes_uncertain_too(fleet, model):
    def meanwhile(request):
        (fleet.work / "theirs").touch()
        return says("ok")

    cast(model, trunk=[bash("touch one; sleep 100 &"), says("ok"), bash("touch two"), meanwhile])
    id = await fleet.spawn(kind="chat")
    await fleet.wait(id)
    await fleet.call("message", id=id, text="more")
    await fleet.wait(id)
    assert reasons(await fleet.call("undo", id=id)) == {"theirs": "uncertain"}
    assert sorted(file.name for file in fleet.work.iterdir()) == ["one", "theirs"]


async def test_a_command_run_apart_has_a_fresh_home_and_tmp_and_no_socket(fleet, model):
    cast(model, trunk=[bash(f"touch ~/mine /tmp/mine; {HOLD} & {WHEN_HELD}")])
    id = await fleet.spawn(kind="chat")
    await fleet.wait(id)
    tree, agent = fleet.committer.loader.get(id)
    text = "! test -e ~/mine -o -e /tmp/mine -o -S $FLEETD_SOCKET && ls held; exit 4"
    assert (await fleet.runtime.commands.run_apart(tree, agent, text, 60)).text == "held\n[exit status 4]"
    await fleet.runtime.processes.end(agent)
    assert not is_locked(fleet.work / "lock")


async def test_the_machines_limits_come_from_flags_and_the_config_and_a_killed_job_says_why(daemon, model):
    daemon.config.write_text('[limits]\nmax_memory = "1.5G"\n')
    assert "1.5 GiB" in (await daemon.fleetctl("limits"))[1]
    assert "write a unit" in (await daemon.fleetctl("limits", "--max-memory", "4"))[2]
    cast(model, trunk=[job("sleep 100 | sleep 100 | sleep 100 | sleep 100")])
    await daemon.fleetctl("spawn", "--name", "trunk", "--max-processes", "3", "--max-memory", "300M", "go")
    assert (await daemon.agent("trunk"))["limits"]["max_memory"] == 300 << 20
    assert "more than 3 processes" in (await mail_of(daemon, "trunk"))[0]
