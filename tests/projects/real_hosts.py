"""Run by `make projects`: real package managers against their real registries, and a real PostgreSQL."""

import asyncio
import glob
import os
import shutil
import socket
from pathlib import Path

import pytest

from fleetd.protocol.toolchain import toolchain_env
from tests.support.playing import bash, cast, play, results
from tests.support.sites import PUBLIC
from tests.support.waiting import eventually

FETCHED = Path(os.environ["PROJECTS"])
DATABASE_TEST = """
import os, psycopg

def test_a_row_is_stored():
    with psycopg.connect(host="localhost", port=os.environ["PGPORT"], user="shop", dbname="postgres") as database:
        database.execute("create table orders as select 42 as total")
        assert database.execute("select total from orders").fetchone() == (42,)
"""
JAVA_PROGRAM = """
class Get {
    public static void main(String[] arguments) throws Exception {
        java.net.URI.create("http://a.test/").toURL().openStream().transferTo(System.out);
    }
}
"""


async def run(daemon, model, commands, *flags):
    """The results of a tree that has nobody to ask, from a terminal with this one's mirrors and certificates."""
    cast(model, trunk=list(map(bash, commands)))
    env = {name: value for name, value in toolchain_env(os.environ).items() if not name.startswith("XDG_")}
    env["PATH"] = f"{FETCHED}/venv/bin:{daemon.env['PATH']}"
    status, _, err = await daemon.fleetctl("spawn", "--name", "trunk", "--approvals", "deny", *flags, "go", env=env)
    assert status == 0, err
    return results(model)[-len(commands) :]


def postgres_program(name):
    found = shutil.which(name) or max(glob.glob(f"/usr/lib/postgresql/*/bin/{name}"), default=None)
    assert found, "this check needs PostgreSQL's server: sudo apt install postgresql"
    return found


@pytest.fixture
async def postgres(tmp_path):
    """The port of a new server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    data, log = tmp_path / "database", tmp_path / "database.log"
    making = await asyncio.create_subprocess_exec(postgres_program("initdb"), "-N", "-Atrust", "-Ushop", data)
    assert await making.wait() == 0
    with log.open("w") as file:
        options = ("-D", data, "-p", str(port), "-h", "127.0.0.1", "-k", "", "-c", "lc_messages=C")
        server = await asyncio.create_subprocess_exec(postgres_program("postgres"), *options, stderr=file)
    try:
        await eventually(lambda: "ready to accept connections" in log.read_text(), log.read_text)
        yield port
    finally:
        server.terminate()
        await server.wait()


@pytest.mark.parametrize(
    "install",
    [
        "python -m pip install -q --target lib six==1.17.0 && cd lib && python -S -c 'import six; print(6 * 7)'",
        "uv venv -qc && uv pip install -q six==1.17.0 && .venv/bin/python -c 'import six; print(6 * 7)'",
        """npm install --no-audit minimist@1.2.8 && node -p 'require("minimist")(["-n", "42"]).n'""",
    ],
    ids=["pip", "uv", "npm"],
)
async def test_packages_are_installed_with_only_packages_allowed(daemon, model, install):
    (daemon.work / "package.json").write_text("{}")
    (refused,) = await run(daemon, model, [install])
    assert (refused.startswith("error: "), 'hosts: ["packages"]' in refused) == (True, True), refused
    (installed,) = await run(daemon, model, [install], "--allow-host", "packages")
    assert installed.endswith("42\n[exit status 0]"), installed


async def test_java_finds_the_proxy(fleet, sites):
    """It does not read the usual variables. `sites` stands for what lies beyond the proxy."""
    sites.names["a.test"] = [PUBLIC]
    await sites.web(stands_for=80)
    (fleet.work / "Get.java").write_text(JAVA_PROGRAM)
    (said,) = await play(fleet, bash("java Get.java"), allow_hosts=["a.test"])
    assert said.endswith("SERVED\n[exit status 0]"), said


async def test_tests_run_against_the_persons_postgresql(daemon, model, postgres):
    (daemon.work / "test_orders.py").write_text(DATABASE_TEST)
    tests = [f"PGPORT={postgres} python -m pytest -q"]
    (refused,) = await run(daemon, model, tests)
    assert ("1 failed" in refused, f'hosts: ["localhost:{postgres}"]' in refused) == (True, True), refused
    (passed,) = await run(daemon, model, tests, "--allow-host", f"localhost:{postgres}")
    assert ("1 passed" in passed, passed.endswith("[exit status 0]")) == (True, True), passed
