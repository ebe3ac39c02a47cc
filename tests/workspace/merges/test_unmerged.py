import os
from itertools import count

from fleetd.runtime.worktree_versions import _restore
from fleetd.workspace.git.worktree_notes import aside_folder, layers_folder
from fleetd.workspace.merges import unmerged
from fleetd.workspace.merges.versions import Checkout
from tests.support.folders import commit, lay_out


class Crash(BaseException):
    pass


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in found}


def test_the_workers_files_come_back_after_a_crash_at_any_move(tmp_path, monkeypatch):
    top, rename = tmp_path / "worktrees/w", os.rename
    commit(top, {"src/a": "a", ".gitignore": "*.log\n"})
    rename(top / ".git", tmp_path / "git")
    layers = top.joinpath(layers_folder(str(top)))
    lay_out(top, {".git": f"gitdir: {tmp_path}/git", "src/.gitignore": ".gitignore\nz\n", "src/z": "z", "a.log": "1"})
    lay_out(layers, {"upper": "mine"})
    worktree = Checkout(str(tmp_path / "store"), str(top))
    version, before = worktree.record(), (files(top), files(layers))
    for point in count():
        moves = count()

        def crashing(*args, point=point, moves=moves, **kwargs):
            rename(*args, **kwargs)
            if next(moves) == point:
                raise Crash

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "rename", crashing)
                unmerged.move_aside(worktree, version, str(tmp_path))
                assert (sorted(files(top)), layers.exists()) == ([".git", ".gitignore", "src/a"], False)
                lay_out(top, {"a.log": "the check's", "b.log": "", "junk": ""})
                lay_out(layers, {"upper": "the check's"})
                _restore(worktree, version, version)
            break
        except Crash:
            _restore(worktree, version, version)
        finally:
            assert ((files(top), files(layers)), os.path.exists(aside_folder(str(top)))) == (before, False)
    assert point >= 10
