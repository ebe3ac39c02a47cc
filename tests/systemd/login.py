"""An ordinary user on the machine, with a terminal's environment and a systemd user manager."""

import asyncio
import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

from fleetd_scripted import calls, says
from tests.support.daemon import KEY, eventually
from tests.systemd.machine import AS_USER, MANAGER_CGROUP, RUNTIME, UID, USER, remove_cgroup

_PIPES = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)


def make_owned(*folders):
    for folder in folders:
        folder.mkdir(mode=0o700)
        os.chown(folder, UID, UID)


def runs(command, **options):
    """A script in which an agent runs the command, and answers with what it printed."""
    return lambda request: says(request.results[0]) if request.step else calls("bash", command=command, **options)


class Login:
    def __init__(self, home, model):
        self.home, self.work, self.manager = home, home / "project", None
        self.socket = RUNTIME / "fleetd/fleetd.sock"
        self._session = {"HOME": str(home), "USER": USER, "LANG": "C.UTF-8", "XDG_RUNTIME_DIR": str(RUNTIME)}
        self.env = self._session | {"PATH": f"{home}/.local/bin:/usr/bin:/bin", "ANTHROPIC_BASE_URL": model.url}

    async def start(self, *command, env=None, stdin=subprocess.DEVNULL):
        return await asyncio.create_subprocess_exec(
            *AS_USER, *map(str, command), env=self.env | (env or {}), cwd=self.work, stdin=stdin, **_PIPES
        )

    async def run(self, *command, stdin="", env=None):
        """The exit status, stdout and stderr."""
        process = await self.start(*command, env=env, stdin=subprocess.PIPE if stdin else subprocess.DEVNULL)
        out, err = await process.communicate(stdin.encode() or None)
        return process.returncode, out.decode(), err.decode()

    async def output(self, *command, **options):
        """What a command that must succeed printed."""
        status, out, err = await self.run(*command, **options)
        assert status == 0, out + err
        return out.strip()

    async def json(self, *words, **options):
        return json.loads(await self.output("fleetctl", *words, "--json", **options))

    async def write(self, path, text):
        await self.output("install", "-D", "-m", "644", "/dev/null", self.home / path)
        (self.home / path).write_text(text)

    async def systemctl(self, *words):
        return await self.output("systemctl", "--user", *words, env=self._session)

    async def show(self, name, unit="fleetd.service"):
        return await self.systemctl("show", "--value", "-p", name, unit)

    async def reaches(self, name, value, unit="fleetd.service"):
        async def there():
            return await self.show(name, unit) == value

        await eventually(there)

    async def override(self, settings, unit="fleetd.service"):
        await self.write(f".config/systemd/user/{unit}.d/override.conf", settings)
        await self.systemctl("daemon-reload")

    async def store_key(self):
        await self.output("fleetctl", "login", stdin=KEY)

    async def journal(self, text, *options, unit="fleetd.service"):
        """This login's log of the unit, once it holds `text`."""
        command = ["journalctl", "--no-pager", f"--after-cursor={self._cursor}", "--user-unit", unit, *options]

        async def there():
            log = (await self.run(*command))[1]
            return text in log and log

        return await eventually(there)

    async def boot(self):
        """As a login does, it makes a new runtime folder and starts what is enabled."""
        make_owned(RUNTIME)
        enter = f'echo $$ > {MANAGER_CGROUP}/cgroup.procs && exec "$@"'
        manager = [*AS_USER, "/lib/systemd/systemd", "--user", "--unit=empty.target", "--log-target=journal"]
        self.manager = await asyncio.create_subprocess_exec(
            "sh", "-c", enter, "sh", *manager, env=self._session | {"PATH": os.defpath}, cwd="/"
        )
        await eventually(lambda: (RUNTIME / "systemd/private").exists() or self.manager.returncode is not None)
        await self.systemctl("start", "dbus.socket", "default.target")

    async def power_off(self):
        (MANAGER_CGROUP / "cgroup.kill").write_text("1")
        await self.manager.wait()
        await eventually(lambda: "populated 0" in (MANAGER_CGROUP / "cgroup.events").read_text())
        for child in filter(Path.is_dir, MANAGER_CGROUP.iterdir()):
            remove_cgroup(child)
        shutil.rmtree(RUNTIME)

    def begin_log(self):
        subprocess.run(["systemd-cat", "echo", "a test begins"], check=True)
        while "cursor: " not in (last := subprocess.getoutput("journalctl --lines=1 --show-cursor")):
            pass
        self._cursor = last.rpartition("cursor: ")[2]


@asynccontextmanager
async def logged_in(home, model, *, manager=True):
    passwd = Path("/etc/passwd")
    others = passwd.read_text()
    passwd.write_text(f"{USER}:x:{UID}:{UID}::{home}:/bin/sh\n{others}")
    login = Login(home, model)
    make_owned(login.work)
    login.begin_log()
    try:
        if manager:
            await login.boot()
        yield login
    finally:
        if login.manager:
            print(subprocess.getoutput(f"journalctl --no-pager --after-cursor='{login._cursor}'"))
        await login.run("fleetctl", "stop")
        if login.manager:
            await login.power_off()
        shutil.rmtree(login.work)
        passwd.write_text(others)
