"""Install fleetd in each way that people do, as an ordinary user, and try each copy. Arguments go to pytest."""

import os
import subprocess
import sys
from pathlib import Path

from fleetd.protocol.toolchain import toolchain_env
from tests.install.ways import WAYS, home_of
from tests.systemd import machine
from tests.systemd.login import make_owned

with machine.new_root_folder() as root:
    machine.make_venv(root / "tools", "pipx", "uv")
    subprocess.run(["git", "clone", "--quiet", "--bare", "--no-local", machine.CHECKOUT, root / "git"], check=True)
    subprocess.run(["chown", "-R", str(machine.UID), root / "git"], check=True)
    sources = {"wheel": machine.build_wheel(root), "git": f"git+file://{root}/git"}
    installers = {"pipx": ["pipx", "install", "--backend", "pip"], "uv": ["uv", "tool", "install"]}
    to_the_index = {name: value for name, value in toolchain_env(os.environ).items() if not name.startswith("XDG_")}
    for installer, source in WAYS:
        print(f"installing with {installer} from {source}", flush=True)
        make_owned(home := home_of(root, installer, source))
        command = [*installers[installer], "--quiet", "--python", machine.SYSTEM_PYTHON, sources[source]]
        env = to_the_index | {"HOME": str(home), "PATH": f"{home}/.local/bin:{root}/tools/bin:/usr/bin:/bin"}
        subprocess.run([*machine.AS_USER, *command], env=env, cwd=home, check=True)
    sys.exit(machine.run_tests(root, Path(__file__).with_name("installed.py"), *sys.argv[1:]))
