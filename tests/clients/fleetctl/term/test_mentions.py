import pytest

from fleetctl.exits import UsageError
from fleetctl.term.mentions import as_mention, dropped, mentioned
from tests.support.folders import lay_out


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lay_out(tmp_path, dict.fromkeys(["a.py", "my shot.png", "it's.md", "test/b.py", "example.com"], ""))
    return tmp_path


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("see @a.py, and (@test/b.py:12-14). @a.py's too", ["a.py", "test/b.py"]),
        ('@"my shot.png", then', ["my shot.png"]),
        ("@'my shot.png' @my\\ shot.png @~/a.py", ["my shot.png", "a.py"]),
        (as_mention("it's.md"), ["it's.md"]),
        ("@test/", ["test"]),
        ("me@example.com @property @test @/ @ @types/node icon@2x.png @a\0b", []),
        ("`@a.py` and\n```\n@a.py\n@gone.png\n```", []),
        ("~/my\\ shot.png", []),
    ],
)
def test_what_a_text_names(folder, text, names):
    assert mentioned(text, [str(folder)]) == [str(folder / name) for name in names]


def test_a_missing_image_is_an_error(folder):
    with pytest.raises(UsageError, match=r"no file gone\.png"):
        mentioned("what is @gone.png?", [str(folder)])


def test_a_dragged_image_needs_no_at_sign(folder):
    text = f"'{folder}/my shot.png' and {folder}/a.py and /gone.png"
    assert mentioned(text, ["/"], dragged=True) == [str(folder / "my shot.png")]


def test_a_paste_becomes_a_mention_only_if_it_was_dragged(folder):
    shot = as_mention(f"{folder}/my shot.png") + " "
    for pasted in ("{}/my shot.png", "'{}/my shot.png' ", "{}/my\\ shot.png", "file://{}/my%20shot.png\n"):
        assert dropped(pasted.format(folder)) == shot
    assert dropped(f"'{folder}/a.py' '{folder}/my shot.png'") == f"@{folder}/a.py {shot}"
    assert [dropped(text) for text in (f"{folder}/a.py", f"see {folder}/a.py ", "/gone.png", " ")] == [None] * 4
