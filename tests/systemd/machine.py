"""A small machine of our own, on which a real systemd user manager runs without touching the host's.

It is a child cgroup, and new mount, cgroup, pid and network namespaces. Everything in it ends with its first process.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

UID = 4242
USER = "zoe"
CHECKOUT = Path(__file__).parents[2]
SYSTEM_PYTHON = os.environ.get("SYSTEM_PYTHON", "/usr/bin/python3")
AS_USER = ("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups")
# journald tells a user's units by this path.
MANAGER_CGROUP = Path(f"/sys/fs/cgroup/user.slice/user-{UID}.slice/user@{UID}.service")
RUNTIME = Path(f"/run/user/{UID}")
_ROOT_VARIABLE = "FLEETD_TEST_MACHINE"
_PROGRAMS = ("bwrap", "dbus-daemon", "git", "ip", "journalctl", "setpriv", "systemctl", "unshare", SYSTEM_PYTHON)
_MOUNTS = f"""
ip link set lo up
mount -t cgroup2 cgroup2 /sys/fs/cgroup
for folder in /run /var/log /var/lib/systemd /etc/systemd; do mount -t tmpfs -o mode=755 tmpfs $folder; done
mkdir -p /run/systemd/system /run/systemd/unit-root /run/systemd/journal /etc/systemd/user /var/log/journal
mkdir -p /run/user /var/lib/systemd/linger {MANAGER_CGROUP}
chown -R {UID}:{UID} {MANAGER_CGROUP}
cp /etc/passwd /run/passwd
mount --bind /run/passwd /etc/passwd
echo '[Unit]' > /etc/systemd/user/empty.target
printf '[Journal]\\nStorage=persistent\\nReadKMsg=no\\nAudit=\\nForwardToWall=no\\n' > /etc/systemd/journald.conf
touch /run/systemd/journal/flushed
"""


def root_folder():
    """For a test on the machine: the folder that was prepared for it."""
    return Path(os.environ[_ROOT_VARIABLE])


@contextmanager
def new_root_folder():
    if os.geteuid() != 0:
        sys.exit("this check makes namespaces and acts as another user, so run it as root")
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        sys.exit(f"this check needs {', '.join(missing)}")
    with tempfile.TemporaryDirectory(prefix="fleetd-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def build_wheel(root):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", root, CHECKOUT], check=True)
    return next(root.glob("fleetd-*.whl"))


def make_venv(folder, *requirements):
    """On the system's Python, because the one that runs this may lie where another user cannot read."""
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", *requirements], check=True)


def run_tests(root, *arguments):
    """pytest's exit status."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    cgroup = Path(next(mount[1] for mount in mounts if mount[2] == "cgroup2"), root.name)
    unshare = "unshare --mount --cgroup --pid --net --fork --kill-child --mount-proc"
    first = shlex.join([sys.executable, "-m", __name__, *map(str, arguments)])
    cgroup.mkdir()
    try:
        script = f"echo $$ > {cgroup}/cgroup.procs && exec {unshare} {first}"
        return subprocess.run(["sh", "-c", script], env=os.environ | {_ROOT_VARIABLE: str(root)}).returncode
    finally:
        while "populated 1" in (cgroup / "cgroup.events").read_text():
            time.sleep(0.05)
        remove_cgroup(cgroup)


def remove_cgroup(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(folder)


def _first_process(arguments):
    assert os.getpid() == 1, "these mounts must never be made on the host"
    subprocess.run(["sh", "-ec", _MOUNTS], check=True)
    if (journald := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.execv("/lib/systemd/systemd-journald", ["systemd-journald"])
    while not os.path.exists("/run/systemd/journal/stdout"):
        assert os.waitpid(journald, os.WNOHANG)[0] == 0, "journald could not start"
        time.sleep(0.01)
    pytest = os.posix_spawn(sys.executable, [sys.executable, "-m", "pytest", *arguments], os.environ)
    while (ended := os.wait())[0] != pytest:
        pass  # an orphan, such as a detached daemon
    sys.exit(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    _first_process(sys.argv[1:])
