import os
import subprocess
import sys
from pathlib import Path

from tests.support.programs import need
from tests.support.waiting import SECONDS

MAKEFILE = Path(__file__).parents[2] / "Makefile"


def test_a_python_without_venv_is_told_which_package_to_install(tmp_path):
    for name in ("pyproject.toml", "requirements.lock"):
        (tmp_path / name).touch()
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ensurepip'] = None\n")
    command = [need("make", "the make package"), "-f", MAKEFILE, f"PYTHON='{sys.executable}'", "demo"]
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)}
    made = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=SECONDS)
    assert made.returncode
    assert f"apt install python3.{sys.version_info.minor}-venv" in made.stderr
    assert not (tmp_path / ".venv").exists()
