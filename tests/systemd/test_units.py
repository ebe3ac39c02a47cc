"""The unit files, and what `service install` adds to them. None of this needs a running systemd."""

import os
import subprocess
import sys

import pytest

from fleetctl.exits import CommandError
from fleetctl.service import unit_files
from tests.support.daemon import KEY
from tests.support.programs import need


@pytest.fixture(autouse=True)
def _places(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETD_SOCKET", "/run/user/1000/my é 100%/fleetd.sock")
    monkeypatch.setenv("FLEETD_STATE_DIR", str(tmp_path / 'a "b" %z $c\\d'))


def complaints(tmp_path, units):
    """verify exits 0 for a setting that it ignores, so what it prints counts too."""
    command = [need("systemd-analyze", "systemd"), "--user", "--man=no", "--generators=no", "verify", *units]
    env = {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "PATH": os.defpath}
    verified = subprocess.run(command, env=env, capture_output=True, text=True)
    return verified.returncode, [line for line in verified.stderr.splitlines() if "fleetd" in line]


def test_the_shipped_units_pass_verify(tmp_path):
    units = sorted(unit_files.SHIPPED.iterdir())
    assert len(units) == 4
    assert complaints(tmp_path, units) == (0, [])


@pytest.mark.parametrize("folder", ["plain", 'Zoë\'s "venv" \\', "100% of $HOME ${x} é"])
def test_the_installed_units_pass_verify_wherever_python_is(tmp_path, monkeypatch, folder):
    (python := tmp_path / folder / "python").parent.mkdir()
    python.symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(python))
    unit_files.write(units := tmp_path / "units", unit_files.wanted())
    assert complaints(tmp_path, [units / "fleetd.service", units / "fleetd.socket"]) == (0, [])
    assert not unit_files.outdated(units)
    monkeypatch.setattr(sys, "executable", "/another/python")
    assert unit_files.outdated(units)


def test_the_address_of_the_api_is_recorded_and_the_key_is_not(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:8080/a%20b")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    written = "".join(unit_files.wanted().values())
    assert 'Environment="ANTHROPIC_BASE_URL=http://127.0.0.1:8080/a%%20b"\n' in written
    assert KEY not in written


def test_a_projects_own_programs_are_left_off_the_path(tmp_path, monkeypatch):
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/pyvenv.cfg").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}/venv/bin:.::/p/node_modules/.bin:/opt/node/bin:/usr/bin:/usr/bin")
    assert unit_files.carried()["PATH"] == "/opt/node/bin:/usr/bin"


@pytest.mark.parametrize(
    ("variable", "value"),
    [("FLEETD_CONFIG", "/a\nExecStartPre=/bin/true"), ("FLEETD_CONFIG", "/\udcff"), ("FLEETD_SOCKET", "/" + "é" * 60)],
)
def test_a_place_that_a_unit_cannot_hold_is_refused_by_name(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(CommandError, match=variable):
        unit_files.wanted()


@pytest.mark.parametrize("action", ["install", "status", "uninstall"])
async def test_without_a_user_manager_the_command_says_so_and_writes_nothing(unstarted, action):
    status, _, err = await unstarted.fleetctl("service", action, env={"PATH": str(unstarted.home)})
    assert status == 1
    assert "no systemd user manager" in err
    assert list(unstarted.home.iterdir()) == []
