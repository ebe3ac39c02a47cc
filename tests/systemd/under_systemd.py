"""The installed wheel under a real user manager. `make systemd-test` runs these, and `make test` does not."""

import asyncio
import json
import os
import shlex
import signal
import stat
import tempfile
from pathlib import Path

import pytest

from fleetd_scripted import calls, says
from tests.support.daemon import KEY, eventually
from tests.systemd.login import logged_in, make_owned, runs
from tests.systemd.machine import CHECKOUT, SYSTEM_PYTHON, USER, root_folder

CONFIG = ".config/fleetd/config.toml"
UNITS = ".config/systemd/user"
SHOP_TESTS = """
import unittest, shop
class Shop(unittest.TestCase):
    def test_total(self):
        self.assertEqual(shop.total([1, 2]), 3)
"""
RAW_CLIENT = """
import socket, sys
client = socket.socket(socket.AF_UNIX)
client.connect(sys.argv[1])
client.sendall(b'{"jsonrpc": "2.0", "id": 1, "method": "status"}\\n')
print(client.makefile().readline())
"""


@pytest.fixture
async def user(model):
    folder = Path(tempfile.mkdtemp(dir=root_folder()))
    folder.chmod(0o755)
    make_owned(home := folder / "Zoë O'Hara")
    async with logged_in(home, model) as login:
        # The script that pip writes does not survive a dollar sign in its path.
        python = shlex.quote(f"{(root_folder() / 'venv').resolve()}/bin/python")
        await login.write(".local/bin/fleetctl", f'#!/bin/sh\nexec {python} -P -m fleetctl "$@"\n')
        (home / ".local/bin/fleetctl").chmod(0o755)
        yield login


@pytest.fixture
async def served(user):
    await user.store_key()
    await user.output("fleetctl", "service", "install")
    return user


async def raw_status(user):
    """The answer to a client that can neither start the daemon nor try again."""
    return json.loads(await user.output(SYSTEM_PYTHON, "-c", RAW_CLIENT, user.socket))


async def tree_in_flight(user, model):
    """An attached run, whose worker is in the middle of a request until the event is set."""
    release = asyncio.Event()

    def script(request):
        if request.name == "leaf":
            return says("42", until=release)
        if request.step == 0:
            return calls("amnemon", prompt="count", name="leaf")
        return says("the leaf says 42" if "42" in "".join(request.news) else "resting")

    model.script = script
    client = await user.start("fleetctl", "spawn", "--name", "trunk", "go")
    await model.until(lambda: model.of("leaf") and len(model.of("trunk")) == 2 and model.in_flight == 1)
    return client, release


async def test_a_connection_starts_the_daemon_and_asking_after_it_does_not(served):
    await served.systemctl("stop", "fleetd.service")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (served.socket, served.socket.parent)] == [0o600, 0o700]
    assert (await served.run("fleetctl", "status"))[0] == 3
    assert (await served.run("fleetctl", "service", "status"))[0] == 3
    assert await served.show("ActiveState") == "inactive"
    pid = (await raw_status(served))["result"]["pid"]
    await served.reaches("ActiveState", "active")
    assert await served.show("MainPID") == str(pid)
    assert f"{pid}, run by systemd" in await served.output("fleetctl", "status")
    assert "systemd runs the daemon" in await served.output("fleetctl", "doctor")


async def test_a_sandboxed_command_runs_under_the_hardening(served, model):
    model.script = runs("grep Seccomp: /proc/self/status; fleetctl agents; echo hi > made; ls ~/.local/state")
    out = await served.output("fleetctl", "spawn", "--name", "trunk", "go")
    assert "Seccomp:\t2" in out
    assert "trunk" in out
    assert "No such file" in out
    assert (served.work / "made").read_text() == "hi\n"


async def test_an_approved_command_has_the_home_folder_and_can_leave_the_hardening(served, model):
    command = "touch ~/outside; systemd-run --user --pipe --quiet grep NoNewPrivs /proc/self/status"
    model.script = runs(command, unsandboxed=True, reason="to test")
    trunk = await served.output("fleetctl", "spawn", "-d", "go")

    async def cards():
        return (await served.json("approvals"))["approvals"]

    await served.output("fleetctl", "approve", (await eventually(cards))[0]["id"])
    assert "NoNewPrivs:\t0" in await served.output("fleetctl", "wait", trunk)
    assert (served.home / "outside").exists()


async def test_the_manuals_drop_in_lifts_the_hardening(served):
    blocks = (CHECKOUT / "docs/service.md").read_text().split("```ini\n")
    await served.override(next(block for block in blocks if "NoNewPrivileges=no" in block).partition("```")[0])
    pid = (await served.json("restart"))["pid"]
    assert "NoNewPrivs:\t0" in Path(f"/proc/{pid}/status").read_text()


async def test_a_restart_lets_the_request_in_flight_finish(served, model):
    client, release = await tree_in_flight(served, model)
    restart = asyncio.create_task(served.output("fleetctl", "restart"))
    await served.reaches("ActiveState", "deactivating")
    release.set()
    assert "restarted" in await restart
    assert (await client.communicate())[0] == b"the leaf says 42\n"
    assert len(model.of("leaf")) == 1


async def test_a_tree_goes_on_after_a_kill(served, model):
    client, release = await tree_in_flight(served, model)
    os.kill(int(await served.show("MainPID")), signal.SIGKILL)
    await model.until(lambda: len(model.of("leaf")) == 2)
    release.set()
    assert (await client.communicate())[0] == b"the leaf says 42\n"
    assert await served.show("NRestarts") == "1"


async def test_a_tree_goes_on_after_a_power_cut_with_no_client(served, model):
    client, release = await tree_in_flight(served, model)
    client.kill()
    await client.communicate()
    await served.power_off()
    release.set()
    await served.boot()
    await model.until(lambda: len(model.of("trunk")) == 3)
    assert await served.output("fleetctl", "wait", "trunk") == "the leaf says 42"


async def test_the_watchdog_spares_an_idle_daemon_and_replaces_a_stuck_one(served):
    await served.override("[Service]\nWatchdogSec=4\n")
    pid = (await served.json("restart"))["pid"]
    await asyncio.sleep(6)
    assert await served.show("MainPID") == str(pid)
    os.kill(pid, signal.SIGSTOP)
    await served.reaches("NRestarts", "1")
    assert (await raw_status(served))["result"]["pid"] != pid
    assert "Watchdog timeout" in await served.journal("most recent call first")


async def test_a_bad_config_is_told_to_each_client_and_mending_it_is_enough(served):
    await served.systemctl("stop", "fleetd.service")
    await served.write(CONFIG, "[limits]\nfule = 1\n")
    for _ in range(7):
        assert "fule" in (await raw_status(served))["error"]["message"]
        await served.reaches("ActiveState", "failed")
    assert (await served.journal("fule")).count("fule") <= 7
    for words in (["agents"], ["status"], ["doctor"], ["service", "status"], ["restart"]):
        status, out, err = await served.run("fleetctl", *words)
        assert status != 0
        assert "fule" in out + err
        await served.reaches("ActiveState", "failed")
    await served.write(CONFIG, "[limits]\nfuel = 1\n")
    assert (await raw_status(served))["result"]["config_problem"] is None


async def test_a_missing_program_is_named_and_installing_again_mends_it(served):
    drop_in = served.home / UNITS / "fleetd.service.d/10-install.conf"
    drop_in.write_text("[Service]\nExecStart=\nExecStart=/gone/python\n")
    await served.systemctl("daemon-reload")
    await served.systemctl("stop", "fleetd.service")
    status, _, err = await served.run("fleetctl", "agents")
    assert status == 3
    assert "run `fleetctl service install` again" in err
    assert (await served.json("service", "install"))["service"] == "active"


async def test_stop_closes_the_socket_and_the_next_commands_start_the_service(served):
    assert await served.output("fleetctl", "stop") == "stopped"
    assert not served.socket.exists()
    await asyncio.gather(*(served.output("env", "-u", "XDG_RUNTIME_DIR", "fleetctl", "agents") for _ in range(5)))
    assert await served.show("MainPID") == str((await served.json("status"))["pid"])
    served.socket.unlink()
    await served.output("fleetctl", "agents")
    assert not (served.home / ".local/state/fleetd/daemon.log").exists()


async def test_a_credential_gives_the_key_and_the_log_reads_well_without_it(user, model):
    await user.write("key", f"{KEY}\n")
    await user.override("[Service]\nLoadCredential=anthropic-api-key:%h/key\n")
    await user.output("fleetctl", "service", "install")
    assert (await user.json("status"))["key_source"] == "a systemd credential"
    model.script = lambda request: says(f"{request.key} is revoked", status=401)
    assert (await user.run("fleetctl", "spawn", "go"))[0] == 1
    assert [request.key for request in model.requests] == [KEY]
    await user.output("fleetctl", "stop")
    log = await user.journal("stopping")
    assert "]: ready version=" in log
    assert "<6>" not in log
    assert KEY not in log
    entries = map(json.loads, (await user.journal("stopping", "--output=json")).splitlines())
    assert {(e["SYSLOG_IDENTIFIER"], e["PRIORITY"]) for e in entries if e["MESSAGE"] == "stopping"} == {("fleetd", "6")}


async def test_the_timer_runs_the_example_job_which_tests_and_mends_a_project(served, model):
    await served.write("project/shop.py", "def total(prices):\n    return max(prices)\n")
    await served.write("project/test_shop.py", SHOP_TESTS)
    await served.write("project/.gitignore", "__pycache__/\n")
    await served.write(".gitconfig", "[user]\nname = z\nemail = z@z\n")
    await served.output("sh", "-c", "git init -q && git add -A && git commit -qm first")
    steps = [
        calls("bash", command="python3 -B -m unittest"),
        calls("bash", command="sed -i s/max/sum/ shop.py && python3 -m unittest && git commit -qam 'Add prices up'"),
        says("all tests pass"),
    ]
    model.script = lambda request: steps[request.step]
    for name in ("fleetd-nightly.service", "fleetd-nightly.timer"):
        await served.write(f"{UNITS}/{name}", (CHECKOUT / "systemd" / name).read_text())
    await served.override("[Timer]\nOnActiveSec=1ms\nAccuracySec=1ms\n", "fleetd-nightly.timer")
    await served.systemctl("enable", "--now", "fleetd-nightly.timer")
    assert "all tests pass" in await served.journal("Finished", unit="fleetd-nightly.service")
    before, after = (request.results[0] for request in model.requests[1:])
    assert ("FAILED (failures=1)" in before, after.endswith("OK\n[exit status 0]")) == (True, True), (before, after)
    assert "Add prices up" in await served.output("git", "log", "--branches=fleetd*", "--format=%s")
    assert "max" in await served.output("cat", "shop.py")
    await served.systemctl("start", "fleetd-nightly.service")
    assert [request.prompt[:14] for request in model.requests if not request.step] == ["Run the tests."] * 2


async def test_a_trees_commands_have_a_cgroup_and_a_job_is_interrupted_by_a_restart(served, model):
    job = calls("bash", command="sleep 100", run_in_background=True)
    model.script = lambda request: says("ok") if request.step else job
    await served.output("fleetctl", "spawn", "--detach", "--name", "trunk", "go")
    await model.until(lambda: len(model.requests) == 3)
    unit = Path("/sys/fs/cgroup" + await served.show("ControlGroup"))
    (tree,) = unit.glob("tree-*")
    names = {Path(f"/proc/{pid}/comm").read_text().strip() for pid in (tree / "cgroup.procs").read_text().split()}
    assert names & {"bash", "sleep"}
    assert await served.show("MainPID") in (unit / "daemon/cgroup.procs").read_text().split()
    await served.systemctl("kill", "--kill-whom=main", "--signal=KILL", "fleetd.service")
    await model.until(lambda: len(model.requests) == 4)
    assert ("interrupted" in "".join(model.requests[3].news), tree.exists()) == (True, False)


async def test_install_takes_live_trees_over_but_not_without_their_key(user, model):
    user.env["ANTHROPIC_API_KEY"] = KEY
    await user.write(CONFIG, "shutdown_grace = 0\n")
    client, release = await tree_in_flight(user, model)
    status, _, err = await user.run("fleetctl", "service", "install")
    assert status == 1
    assert "fleetctl login" in err
    assert not (user.home / UNITS).exists()
    await user.store_key()
    await user.output("fleetctl", "service", "install")
    release.set()
    assert (await client.communicate())[0] == b"the leaf says 42\n"
    assert await user.show("MainPID") == str((await user.json("status"))["pid"])


async def test_install_warns_of_a_key_that_only_the_terminal_has_and_can_be_repeated(user):
    _, out, err = await user.run("fleetctl", "service", "install", env={"ANTHROPIC_API_KEY": KEY})
    assert "loginctl enable-linger" in out
    assert "printenv ANTHROPIC_API_KEY | fleetctl login" in err
    assert KEY not in out + err + await user.systemctl("cat", "fleetd.service", "fleetd.socket")
    pid = await user.show("MainPID")
    (linger := Path("/var/lib/systemd/linger", USER)).touch()
    again = await user.output("fleetctl", "service", "install")
    linger.unlink()
    assert again.startswith("already installed")
    assert "linger" not in again
    assert await user.show("MainPID") == pid


async def test_odd_places_reach_the_service_and_installing_again_moves_it(served):
    odd, old_socket = served.home / 'a "%h" $x\\é', served.socket
    places = {"FLEETD_SOCKET": f"{odd}/s", "FLEETD_STATE_DIR": f"{odd}/state", "XDG_CONFIG_HOME": f"{odd}/config"}
    served.env |= places
    await served.output("fleetctl", "service", "install")
    await served.output("fleetctl", "stop")
    status = await served.json("restart")
    assert (status["state_dir"], status["config_file"]) == (f"{odd}/state", f"{odd}/config/fleetd/config.toml")
    assert await served.show("MainPID") == str(status["pid"])
    assert not old_socket.exists()


async def test_uninstall_keeps_the_state_and_the_persons_own_drop_in(served):
    trunk = (await served.json("spawn", "go"))["id"]
    await served.override("[Service]\nNice=5\n")
    assert [(await served.json("service", "uninstall"))["changed"] for _ in range(2)] == [True, False]
    assert [path.name for path in (served.home / UNITS).rglob("*") if not path.is_dir()] == ["override.conf"]
    assert not served.socket.exists()
    assert await served.output("fleetctl", "wait", trunk) == "ok"
    assert await served.show("MainPID") == "0"
