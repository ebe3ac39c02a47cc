import os
from pathlib import Path

from fleetd.workspace.files.instructions import MOST_CHARS, load_instructions
from fleetd.workspace.paths.confine import Workspace
from tests.support.folders import lay_out


def test_agents_md_comes_before_claude_md_however_it_was_saved(ws):
    assert load_instructions(ws) is None
    lay_out(ws.root, {"CLAUDE.md": "Second choice"})
    assert load_instructions(ws) == "Instructions from CLAUDE.md:\n\nSecond choice"
    lay_out(ws.root, {"AGENTS.md": "\ufeff\r\nCafé\r\nrules\r\n"})
    assert load_instructions(ws) == "Instructions from AGENTS.md:\n\nCafé\nrules"


def test_files_above_count_up_to_the_top_of_the_repository(ws, tmp_path):
    lay_out(tmp_path, {"AGENTS.md": "beyond", "work/AGENTS.md": "outer", "work/a/b/CLAUDE.md": "inner"})
    inner = Workspace(f"{ws.root}/a/b")
    assert "outer" not in load_instructions(inner)
    lay_out(ws.root, {".git/HEAD": ""})
    assert load_instructions(inner) == (
        "Instructions from ../../AGENTS.md:\n\nouter\n\nInstructions from CLAUDE.md:\n\ninner"
    )


def test_a_link_out_of_the_workspace_or_a_pipe_gives_nothing(ws):
    lay_out(ws.root, {".git/HEAD": "", ".env": "secret", "a/x": ""})
    Path(ws.root, "a/AGENTS.md").symlink_to("../.env")
    os.mkfifo(f"{ws.root}/a/CLAUDE.md")
    assert load_instructions(Workspace(f"{ws.root}/a")) is None


def test_a_long_file_is_cut_and_says_so(ws):
    lay_out(ws.root, {"AGENTS.md": "é" * 1_000_000})
    text = load_instructions(ws)
    assert text.count("é") == MOST_CHARS
    assert "left out" in text
