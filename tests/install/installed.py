"""A newcomer's first commands, on each installed copy. `make install-test` runs these, and `make test` does not."""

import shutil
from contextlib import asynccontextmanager

import pytest

from tests.install.ways import WAYS, home_of
from tests.support.daemon import KEY
from tests.systemd.login import logged_in, runs
from tests.systemd.machine import root_folder

LONG = "/".join(["a long näme"] * 12)


@pytest.fixture(params=WAYS, ids="-".join)
def log_in(request, model):
    @asynccontextmanager
    async def fresh(**options):
        home = home_of(root_folder(), *request.param)
        for left in (".config", ".local/state/fleetd", LONG):
            shutil.rmtree(home / left, ignore_errors=True)
        async with logged_in(home, model, **options) as user:
            await user.write("project/README.md", "A project.\n")
            yield user

    return fresh


def long_places(user, *kinds):
    return {f"XDG_{kind}": f"{user.home}/{LONG}/{kind}" for kind in kinds}


async def check_an_agent_delegates_from_its_sandbox(user, model):
    trunk, child = runs("fleetctl spawn --name child go && echo made > file"), runs("echo from $FLEETD_SOCKET")
    model.script = lambda request: child(request) if request.name == "child" else trunk(request)
    await user.output("fleetctl", "spawn", "--name", "trunk", "go")
    assert "from /.fleetd/socket" in model.of("trunk")[1].results[0]
    assert (user.work / "file").read_text() == "made\n"


async def test_the_demo_needs_no_key_and_leaves_nothing(log_in):
    async with log_in(manager=False) as user:
        del user.env["XDG_RUNTIME_DIR"], user.env["ANTHROPIC_BASE_URL"]
        before = set(user.home.rglob("*"))
        status, out, err = await user.run("fleetctl", "demo")
        assert status == 0, err
        assert "scripted" in out + err
        assert [path for path in set(user.home.rglob("*")) - before if "__pycache__" not in path.parts] == []


@pytest.mark.parametrize("runtime", ["long", "none"])
async def test_spawn_works_with_long_places_and_no_systemd(log_in, model, runtime):
    async with log_in(manager=False) as user:
        user.env |= long_places(user, "STATE_HOME", "CONFIG_HOME", "RUNTIME_DIR") | {"ANTHROPIC_API_KEY": KEY}
        await user.output("mkdir", "-p", user.env["XDG_RUNTIME_DIR"])
        if runtime == "none":
            del user.env["XDG_RUNTIME_DIR"]
        await check_an_agent_delegates_from_its_sandbox(user, model)
        status, _, err = await user.run("fleetctl", "service", "install")
        assert status == 1
        assert "no systemd user manager" in err


@pytest.mark.parametrize("places", ["usual", "long, with no runtime variable"])
async def test_the_service_installs_and_runs_a_tree(log_in, model, places):
    async with log_in() as user:
        if places != "usual":
            user.env |= long_places(user, "STATE_HOME", "CONFIG_HOME")
            del user.env["XDG_RUNTIME_DIR"]
        await user.store_key()
        pid = (await user.json("service", "install"))["pid"]
        await check_an_agent_delegates_from_its_sandbox(user, model)
        assert (await user.json("status"))["pid"] == pid
        assert "systemd runs the daemon" in await user.output("fleetctl", "doctor")
        assert (await user.json("service", "uninstall"))["installed"] is False
