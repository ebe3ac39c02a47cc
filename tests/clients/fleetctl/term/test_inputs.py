import argparse
import codecs

import pytest

from fleetctl.exits import CommandError, Exit
from fleetctl.term import inputs
from fleetctl.term.parsing import count, usd

SAVED = {
    "clean": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "blank lines at the end": lambda text: f"{text}\n \n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture(params=SAVED)
def save(request, tmp_path):
    def write(text):
        (tmp_path / "file").write_bytes(SAVED[request.param](text))
        return str(tmp_path / "file")

    return write


def test_a_list_reads_the_same_however_it_was_saved(save):
    assert inputs.lines(save("café.py\n\n  b c.py \n")) == [(1, "café.py"), (3, "b c.py")]


def test_a_prompt_reads_the_same_however_it_was_saved(save):
    assert inputs.prompt("Do this:", [save("  Résumé\nall\n")], use_stdin=False) == "Do this:\n\n  Résumé\nall"


def test_a_schema_reads_the_same_however_it_was_saved(save):
    assert inputs.schema(save('{\n"title": "é"\n}\n')) == {"title": "é"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{}".encode("utf-16"), "UTF-8"),
        ("{}".encode("utf-16-le"), "UTF-8"),
        ('{"title": "é"}'.encode("latin-1"), "UTF-8"),
        (b'{\n"type": }', "line 2"),
        (b"[]", "an object"),
        (b"[" * 100_000, "nested"),
    ],
    ids=["utf-16", "utf-16 with no bom", "latin-1", "bad json", "a list", "deep"],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(CommandError, match=rf"bad\.json.*{cause}") as refusal:
        inputs.schema(str(tmp_path / "bad.json"))
    assert refusal.value.status is Exit.USAGE


def test_an_endless_file_is_refused():
    with pytest.raises(CommandError, match="/dev/zero"):
        inputs.read_text("/dev/zero")


@pytest.mark.parametrize(("text", "number"), [("7", 7), ("600,000", 600_000), ("600k", 600_000), ("1.1M", 1_100_000)])
def test_a_count_is_read_as_people_write_it(text, number):
    assert count(1)(text) == number


@pytest.mark.parametrize("text", ["1,50", "0,500", "1.000,50", "nan", "inf", "-1", "0", ""])
def test_an_amount_that_could_be_misread_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        usd(text)
