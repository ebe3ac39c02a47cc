import subprocess
import sys

import pytest

from fleetd.workspace.ready.relocation import Relocation


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("/my shop/src:/my shop", "/my shop/state/w/src:/my shop/state/w"),
        ("/my shop-2/src /other/my shop /my shop/state/w/src", "/my shop-2/src /other/my shop /my shop/state/w/src"),
        ('"file:///my%20shop"', '"file:///my%20shop/state/w"'),
        ("\0/my shop", "\0/my shop"),
    ],
)
def test_only_the_checkouts_own_path_is_rewritten(old, new):
    assert Relocation(["/my shop"], "/my shop/state/w").content(old.encode()).decode() == new


def test_a_script_runs_from_a_path_that_no_first_line_can_name(tmp_path):
    (worktree := tmp_path / "my tree").mkdir()
    (worktree / "python").symlink_to(sys.executable)
    (script := tmp_path / "script").write_bytes(Relocation(["/a"], str(worktree)).content(b"#!/a/python -E\nprint(1)"))
    script.chmod(0o755)
    assert subprocess.check_output([script], text=True) == "1\n"
