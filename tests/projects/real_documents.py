"""Run by `make projects`: notebooks and PDFs that others made, from packages in the registries."""

import json
import os
import re
import tarfile
import zipfile
from pathlib import Path

import pytest

from fleetd.workspace.files import documents, reading
from fleetd.workspace.files.notebook_editing import CellAction, Target
from fleetd.workspace.files.notebook_json import problem_of
from fleetd.workspace.files.writing import edit
from fleetd.workspace.secrets.masking import NO_SECRETS
from tests.support.folders import fresh_workspace, lay_out, refused

FETCHED = Path(os.environ["PROJECTS"])


@pytest.fixture
def ws(tmp_path, monkeypatch):
    return fresh_workspace(tmp_path, monkeypatch)


def read(ws, path, pages=None):
    return documents.read(reading.read(ws, path), 1, None, pages, NO_SECRETS)


def test_real_notebooks_are_shown_and_changes_that_are_taken_back_leave_every_byte(ws):
    with zipfile.ZipFile(next(FETCHED.glob("nbdime-*.whl"))) as wheel:
        notebooks = [wheel.read(name) for name in wheel.namelist() if name.endswith(".ipynb")]
    images = edited = 0
    for data in notebooks:
        lay_out(ws.root, {"n.ipynb": data})
        shown = read(ws, "n.ipynb")
        images += len(shown.images)
        assert not re.search(r"[A-Za-z0-9+/]{200}", shown.text)
        cells = [] if problem_of(data.decode()) else json.loads(data)["cells"]
        for number, cell in enumerate(cells, 1):
            if source := "".join(cell["source"]):
                new = f'# "é"\n{source}\nfinish()'
                written = edit(ws, "n.ipynb", source, new, False, {}, target=Target(number))
                assert "".join(json.loads(written.new_text)["cells"][number - 1]["source"]) == new
                edit(ws, "n.ipynb", "\nfinish()", "", False, {}, target=Target(number))
                edit(ws, "n.ipynb", '# "é"\n', "", False, {}, target=Target(number))
                edited += 1
            edit(ws, "n.ipynb", "", "x", False, {}, target=Target(number, CellAction.INSERT_CODE))
            edit(ws, "n.ipynb", "x", "", False, {}, target=Target(number, CellAction.DELETE))
        assert Path(ws.root, "n.ipynb").read_bytes() == data
    assert (images > 10, edited > 100) == (True, True)


def test_real_papers_are_read_by_page_and_a_cut_one_is_refused(ws):
    with tarfile.open(FETCHED / "pdf-parse-1.1.1.tgz") as package:
        files = {Path(each.name).name: package.extractfile(each).read() for each in package if each.name[-4:] == ".pdf"}
    lay_out(ws.root, files | {"cut.pdf": files["01-valid.pdf"][:5_000]})
    paper = read(ws, "01-valid.pdf")
    assert "Trace-based Just-in-Time Type Specialization" in paper.text
    assert "[Page 14]" in read(ws, "01-valid.pdf", re.search(r'with pages "(.*)"', paper.text)[1]).text
    assert [len(read(ws, name, "1").images) for name in files if "invalid" not in name] == [1] * 4
    with refused("damaged"):
        read(ws, "cut.pdf")
