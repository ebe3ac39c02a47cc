"""Install the wheel where another user can run it, and test it under systemd. Arguments go to pytest."""

import sys
from pathlib import Path

from tests.systemd import machine

with machine.new_root_folder() as root:
    venv = root / "my vénv 100% $HOME"
    machine.make_venv(venv, "--constraint", machine.CHECKOUT / "requirements.lock", machine.build_wheel(root))
    (root / "venv").symlink_to(venv)
    sys.exit(machine.run_tests(root, Path(__file__).with_name("under_systemd.py"), *sys.argv[1:]))
