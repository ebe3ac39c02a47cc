import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetctl.term import sanitise
from fleetctl.term.cards import card
from fleetctl.term.layout import cells, rows_of
from fleetctl.term.screen import Screen
from fleetd_client.link import Record

BIDI = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
TEXT = st.text(st.characters() | st.sampled_from("\x1b\x07\x08\r\n\t\x7f\x85\x9b\u2028" + BIDI))


@given(TEXT)
@pytest.mark.parametrize("clean", [sanitise.prose, sanitise.one_line, sanitise.exact, sanitise.as_json])
def test_nothing_that_steers_a_terminal_gets_through(clean, text):
    allowed = "\n\t" if clean is sanitise.prose else ""
    for char in clean(text):
        assert char in allowed or (unicodedata.category(char) not in ("Cc", "Cs", "Zl", "Zp") and char not in BIDI)


@given(TEXT)
def test_json_parses_back_to_the_same_text(text):
    assert json.loads(sanitise.as_json({"text": text}, indent=2)) == {"text": text}


def test_an_escape_sequence_is_shown_not_dropped():
    assert sanitise.prose("a\x1b[2Jb\rc\u202ed") == r"a\x1b[2Jb\rc\u202ed"


def test_ordinary_writing_is_left_alone():
    text = "Ça va\u00a0? 日本語\n\tمی\u200cگی 👩\u200d💻 ❤\ufe0f"
    assert sanitise.prose(text) == text


def test_a_command_shows_even_the_characters_that_draw_nothing():
    assert sanitise.exact("rm\u00a0a\u2800b\u200dc\u3164") == r"rm\xa0a\u2800b\u200dc\u3164"


class Narrow(Screen):
    width = 40
    has_colour = False


def rows(**fields):
    approval = {"id": "c1", "path": ["top", "low"], "cwd": "/w", "need": "unsandboxed", "command": "true"}
    return card(Record(approval | {"reason": "because", "warning": "It has all your power"} | fields), Narrow(2))


@given(TEXT, TEXT, TEXT)
def test_no_text_breaks_out_of_a_card_or_forges_one_of_its_labels(command, reason, name):
    forged = "\nWarning   none\n"
    shown = rows(command=command + forged, reason=reason + forged, path=[name + forged])
    assert all(row.startswith("┃ ") and cells(row) < 40 and "\n" not in row for row in shown)
    assert [row for row in shown if row.startswith("┃ Warning")] == ["┃ Warning   It has all your power"]


def test_padding_cannot_push_part_of_a_command_out_of_sight():
    shown = rows(command="rm -rf x" + "\n" * 500 + "ls" + " " * 5000 + "; id")
    assert shown[-4:-1] == [
        "┃       1 │ rm -rf x",
        "┃     501 │ ls [5,000 spaces] ; id",
        "┃ Length    501 lines, 5,514 characters",
    ]


def test_a_long_command_is_shown_whole():
    command = "".join(f"{number}," for number in range(2000))
    assert "".join(row[12:] for row in rows(command=command) if row[10] in "$┆") == command


def test_a_joined_emoji_takes_two_columns_and_is_never_split():
    family = "👨\u200d👩\u200d👧\u200d👦"
    assert cells(family) == 2
    assert list(rows_of(f"a{family}日b", 3)) == [f"a{family}", "日b"]
