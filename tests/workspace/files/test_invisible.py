import unicodedata

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fleetd.workspace.files.invisible import folded, look_alikes, respelled
from fleetd.workspace.files.near_names import as_on_disk
from fleetd.workspace.files.search import glob
from fleetd.workspace.files.writing import edit
from fleetd.workspace.secrets.masking import Secrets
from fleetd.workspace.secrets.values import Secret
from tests.support.folders import lay_out, refused

KOREAN = unicodedata.normalize("NFD", "한글")


@pytest.mark.parametrize(
    ("text", "old", "new", "result", "named"),
    [
        ("It takes 3\xa0days.", "takes 3 days", "takes a week", "It takes a week.", "U+00A0 no-break space"),
        ("It takes 3\xa0days.", "takes 3 days", "took 4 days", "It took 4\xa0days.", "U+00A0"),
        ("\xa0cafe\u0301 = 1\r\nb\r\n", "café = 1\nb", "café = 2\nb", "\xa0cafe\u0301 = 2\r\nb\r\n", "U+0301"),
        ("café = 1", "cafe\u0301 = 1", "cafe\u0301 = 2", "café = 2", "U+00E9"),
        ("\u200bto\u200bken = 1\u200b", "token = 1", "token = 2", "\u200bto\u200bken = 2\u200b", "U+200B"),
        ("Say \u201chi\u201d now", 'Say "hi"', 'Say "bye"', "Say \u201cbye\u201d now", "U+201C"),
        (f"{KOREAN} 1", "한글 1", "한글 2", f"{KOREAN} 2", "U+1112"),
    ],
)
def test_an_edit_finds_a_look_alike_says_so_and_keeps_what_it_does_not_change(ws, text, old, new, result, named):
    lay_out(ws.root, {"f": text})
    written = edit(ws, "f", old, new, False, {})
    assert (written.new_text, named in written.summary) == (result, True)


def test_an_unclear_look_alike_is_only_shown_and_an_exact_match_wins(ws):
    lay_out(ws.root, {"f": f"x\na\xa0b a\u202fb c\xa0d c d e\xa0f cafe\u0301\xa0x {KOREAN}"})
    for old, new, everywhere, saying in (
        ("a b", "z", False, "line 2 .*U.00A0.*Another place"),
        ("e f", "z", True, "U.00A0"),
        ("e\u202ff", "e f", False, "U.00A0"),
        ("e f cafe", "z", False, "other whitespace"),
        ("x 하", "z", False, "not in f. Read"),
    ):
        with refused(saying):
            edit(ws, "f", old, new, everywhere, {})
    assert "c\xa0d z e" in edit(ws, "f", "c d", "z", False, {}).new_text


def test_a_look_alike_tells_nothing_about_a_secret(ws):
    secrets = Secrets([Secret("KEY", "long\xa0pass phrase")])
    lay_out(ws.root, {"f": "a\xa0= long\xa0pass phrase"})
    with refused("not in f. Read"):
        edit(ws, "f", "long pass", "z", False, {}, secrets)
    mark = secrets.mask("long\xa0pass phrase")
    assert edit(ws, "f", f"a = {mark}", f"b = {mark}", False, {}, secrets).new_text == "b\xa0= long\xa0pass phrase"


TEXT = st.text("ae \n\xa0\u200b\u0301\u0323éệ한\u1112\u1161'\u2019\u09cb", max_size=12)


@given(TEXT, TEXT.filter(folded), TEXT)
@example("", "\u0301", "\u0323")
@settings(max_examples=300)
def test_whatever_is_found_looks_the_same_and_an_unchanged_text_keeps_its_spelling(before, text, after):
    whole, wanted = before + text + after, folded(text)
    for start, actual in look_alikes(whole, wanted):
        assert (whole.startswith(actual, start), folded(actual)) == (True, wanted)
        assert respelled(wanted, actual, wanted) == actual
        assert folded(respelled(wanted, actual, after)) == folded(after)


def test_a_name_is_found_by_its_look_alike_unless_that_is_hidden_or_one_of_several(ws):
    shot = "cafe\u0301/Shot 1.02\u202fPM.png"
    lay_out(ws.root, dict.fromkeys([shot, "a\xa0b", "a\u202fb", "c\xa0d", "c d", "my\xa0key.pem"], ""))
    assert as_on_disk(ws, "café/Shot 1.02 PM.png") == glob(ws, "**/Shot * PM.png", None) == shot
    assert as_on_disk(ws, f"{ws.root}/café/new/file") == f"{ws.root}/cafe\u0301/new/file"
    assert as_on_disk(ws, "c d") == "c d"
    assert as_on_disk(replace(ws, hide=("**/my\xa0key.pem",)), "my key.pem") == "my key.pem"
    lay_out(ws.root, {"../home/x\xa0y": ""})
    assert as_on_disk(ws, "../home/x y") == "../home/x y"
    with refused(r"several names .*a\\xa0b"):
        as_on_disk(ws, "a b")
