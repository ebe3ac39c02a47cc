import base64
import io
import json
import os
import re
from pathlib import Path

import PIL.Image
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fleetd.workspace.encoding import spliced
from fleetd.workspace.files import documents, reading, sections
from fleetd.workspace.files.notebook_editing import CellAction, Target
from fleetd.workspace.files.notebook_json import Layout
from fleetd.workspace.files.writing import edit, write
from fleetd.workspace.secrets.masking import NO_SECRETS, Secrets
from fleetd.workspace.secrets.values import in_variables
from tests.support.documents import code, notebook, pdf, plot, printed, scanned
from tests.support.folders import lay_out, refused

NAME = "n.ipynb"
SECRET = 'QZQZ-made"up-9f3K-QZQZ'
SECRETS = Secrets(in_variables({"API_KEY": SECRET, "DB_PASSWORD": "QZ7"}))
PROSE = "\n".join(["Some words that fill a line of the page."] * 4)


def read(ws, path=NAME, offset=1, limit=None, pages=None, secrets=NO_SECRETS):
    return documents.read(reading.read(ws, path), offset, limit, pages, secrets)


def change(ws, old, new, cell=None, action=None, everywhere=False, secrets=NO_SECRETS):
    return edit(ws, NAME, old, new, everywhere, {}, secrets, Target(cell, action and CellAction(action)))


def test_a_notebook_is_shown_as_cells_and_outputs(ws):
    error = {"output_type": "error", "traceback": ["\x1b[0;31mKeyError\x1b[0m", "'x'"]}
    chart = {"output_type": "display_data", "data": {"application/vnd.plotly.v1+json": {}}}
    broken = {"output_type": "display_data", "data": {"image/png": "A"}}
    words = {"cell_type": "markdown", "source": f"![](data:image/png;base64,{'A' * 300})"}
    words["attachments"] = {"a.png": plot()["data"]}
    first = code('draw("é")\nx\n', printed("10%\r"), printed("100%\n"), plot()) | {"execution_count": 7}
    lay_out(ws.root, {NAME: notebook(first, words, code("y", error, chart, broken))})
    shown = read(ws)
    assert shown.text == (
        '[A notebook of 3 cells, in python.]\n\n[Cell 1: code, In [7]]\ndraw("é")\nx\n\n[Output]\n100%\n[Image 1]\n\n'
        "[Cell 2: markdown]\n![](data:image/png;base64,[300 characters, not shown])\n[Attachments]\n[Image 2]\n\n"
        "[Cell 3: code]\ny\n[Output]\nKeyError\n'x'\n[Not shown: application/vnd.plotly.v1+json]\n"
        "[An image that is damaged, or too large to show.]"
    )
    assert [kind for kind, _ in shown.images] == ["image/png"] * 2


def test_a_long_notebook_comes_in_parts_that_miss_no_cell_and_no_plot(ws, monkeypatch):
    cells = [code("a", plot(), plot(), plot())] * 5 + [code("b" * 9_000, printed("c" * 9_000))] * 6
    lay_out(ws.root, {NAME: notebook(*cells)})
    parts = [read(ws)]
    while more := re.search(r"with offset (\d+)", parts[-1].text):
        parts.append(read(ws, offset=int(more[1])))
    assert [int(number) for part in parts for number in re.findall(r"\[Cell (\d+)", part.text)] == [*range(1, 12)]
    assert [len(part.images) for part in parts] == [9, 6, 0]
    assert ("c" * 9_000 in parts[-1].text, "c" * 9_000 in read(ws, offset=11, limit=1).text) == (False, True)
    with refused("has 11 cells"):
        read(ws, offset=12)
    monkeypatch.setattr(sections, "MOST_IMAGE_CHARS", len(parts[0].images[0][1]))
    assert "no room for 2 more" in read(ws).text


@pytest.mark.parametrize("text", ["<<<<<<< ours\n{}", '{"worksheets": []}', '{"cells": [1]}', "[" * 9_999])
def test_a_file_that_is_no_valid_notebook_is_read_and_edited_as_text(ws, text):
    lay_out(ws.root, {NAME: text})
    assert re.match(r"(?s)1\t.*no valid notebook", read(ws).text)
    assert change(ws, text, "x").new_text == "x"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("style", [{}, {"indent": "\t", "ensure_ascii": True}])
def test_a_changed_notebook_is_byte_for_byte_what_its_own_writer_would_save(ws, encoding, end, style):
    def saved(*cells):
        return notebook(*cells, **style).replace("\n", end).encode(encoding)

    kept = code("é = 1", plot())
    lay_out(ws.root, {NAME: saved(code('a = "é"\nb = 2\nc'), kept)})
    for arguments, cells in (
        (('"é"\nb = 2', '"ü😀"\nnew\nb = 3'), [code('a = "ü😀"\nnew\nb = 3\nc'), kept]),
        (("", "", 3, "insert_code"), [code('a = "ü😀"\nnew\nb = 3\nc'), kept, code("")]),
        (("a = ", "", 1, "delete"), [kept, code("")]),
        (("", "x\ny", 2), [kept, code("x\ny")]),
        (("", "z\n", 1, "insert_code"), [code("z\n"), kept, code("x\ny")]),
        (("x\ny", ""), [code("z\n"), kept, code("")]),
    ):
        change(ws, *arguments)
        assert Path(ws.root, NAME).read_bytes() == saved(*cells)


TEXT = st.text('ab\n"\\é😀', max_size=8)


@given(
    TEXT, TEXT, TEXT, TEXT, st.sampled_from([(1, ",", ": "), (None, ",", ":"), (None, ",", ": "), (None, ", ", ": ")])
)
@example("", "", "", "\n\\", (None, ",", ": "))
@settings(max_examples=150)
def test_any_change_to_a_source_gives_the_json_of_the_new_source(before, old, after, new, style):
    def saved(source):
        return notebook(code(source), indent=style[0], separators=style[1:])

    text = saved(before + old + after)
    changed = Layout(text).changed(0, [(len(before), len(before + old), new)])
    assert spliced(text, [changed]) == saved(before + new + after)


def test_unusual_json_stays_as_it_is_spelled(ws):
    text = '{"x":1.0E3,"cells":[{"source":["a\\/","","\\u003cb"],"y":NaN} , {"source":"b\\nc"}]}'
    lay_out(ws.root, {NAME: text})
    with refused("2 times .* line 1 of cell 1"):
        change(ws, "b", "B")
    assert change(ws, "b", "B\n", 2).new_text == text.replace('"b', '"B\\n')
    assert change(ws, "/<b", "/<d").new_text == text.replace('"b', '"B\\n').replace("cb", "cd")


def test_no_change_makes_a_notebook_invalid_or_hits_another_cell(ws):
    lay_out(ws.root, {NAME: notebook(code("a"), code("b"), minor=5)})
    with refused("no longer be a notebook"):
        write(ws, NAME, "[Cell 1: code]\na", dict([read(ws).saw]))
    for arguments, saying in (
        (('"python3"', "python3"), "no longer be a notebook"),
        (("a", "", 2, "delete"), "another number"),
        (("", "", 2, "delete"), "another number"),
        (("a", "c", 2), "not in cell 2"),
        (("python", "c"), "not in n.ipynb"),
        (("a", "c", 3), "has 2 cells"),
        (("", "c", 1), "cell 1 is not"),
        (("", "c", None, "insert_code"), "needs cell"),
    ):
        with refused(saying):
            change(ws, *arguments)
    assert change(ws, '"python3"', '"other"').new_text == notebook(code("a"), code("b"), minor=5).replace(
        "python3", "other"
    )
    added = json.loads(change(ws, "", "# Title", 2, "insert_markdown").new_text)["cells"][1]
    assert (sorted(added), added["source"]) == (["cell_type", "id", "metadata", "source"], ["# Title"])


@pytest.mark.parametrize("line", [f"key = '{SECRET}'", 'DB_PASSWORD = "QZ7"'])
def test_a_notebooks_secrets_are_masked_and_survive_an_edit(ws, line):
    lay_out(ws.root, {NAME: notebook(code(f"{line}\nrun()", printed(f"{'x' * 1_990} {line} {'y' * 9_000}")))})
    shown = read(ws, secrets=SECRETS).text
    masked = shown.split("\n")[3]
    assert ("QZ" in shown, "[secret:" in masked) == (False, True)
    written = change(ws, f"{masked}\nrun()", f"go()\n{masked}", secrets=SECRETS)
    assert (Layout(written.new_text).sources, written.has_secrets) == ([f"go()\n{line}"], True)
    with refused("not in"):
        change(ws, "QZ", "x", secrets=SECRETS)


def test_a_pdf_is_read_by_pages_and_a_page_alone_is_drawn_too(ws):
    lay_out(ws.root, {"a": pdf(*(f"Title {number}\n{PROSE}" for number in range(1, 61)))})
    for pages, numbers in (("2-3", [2, 3]), ("59-", [59, 60]), ("60-99, 1", [1, 60]), (None, range(1, 51))):
        shown = read(ws, "a", pages=pages)
        assert re.findall(r"\[Page (\d+)\]\nTitle \1\n", shown.text) == list(map(str, numbers))
        assert not shown.images
    assert 'pages "51-60"' in shown.text
    assert len(read(ws, "a", pages="7").images) == len(read(ws, "a", 7, 1).images) == 1
    for pages, saying in (("61", "has 60 pages"), ("0", "count from 1"), ("3-2", "such as"), ("all", "such as")):
        with refused(saying):
            read(ws, "a", pages=pages)


def test_scanned_pages_come_as_images(ws):
    lay_out(ws.root, {"a.pdf": scanned("white", "black")})
    pictures = [PIL.Image.open(io.BytesIO(base64.b64decode(data))) for _, data in read(ws, "a.pdf").images]
    assert [(each.height, each.getpixel((500, 500))[0] > 128) for each in pictures] == [(1568, True), (1568, False)]


@pytest.mark.parametrize("spelled", [SECRET, f"{SECRET[:8]}\n{SECRET[8:]}", SECRET.replace("made", "\nmade")])
def test_a_page_with_a_secret_is_masked_and_never_drawn(ws, spelled):
    lay_out(ws.root, {"a.pdf": pdf(f"The key is {spelled}")})
    shown = read(ws, "a.pdf", secrets=SECRETS)
    assert ("QZ" in shown.text, "[secret:API_KEY" in shown.text, shown.images) == (False, True, ())


def test_an_encrypted_a_damaged_and_a_huge_pdf_are_refused_with_the_cause(ws):
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>/ID[<00><00>]"
    lay_out(ws.root, {"password": pdf("a", trailer=lock), "damaged": pdf("a")[:60], "larger": pdf("a")})
    os.truncate(Path(ws.root, "larger"), documents.PDF_BYTES + 1)
    for name, saying in (("password", "needs a password"), ("damaged", "is damaged"), ("larger", "than 512 MiB")):
        with refused(saying):
            read(ws, name)
