import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetctl.chat.markdown import MarkdownBlocks, render
from fleetctl.term.layout import cells
from fleetctl.term.screen import Screen

PLAIN = Screen(-1)
PIECES = ["\n", "\n\n", "```", "~~~", "- ", "1. ", "> ", "  ", "word ", "**", "`", "|", "|-|", "[a](b)", "<b>", "日本",
          "\x1b[2J", "&#27;", "&#13;", "&#x202e;", "![a](b)", "#", "\t", "__"]  # fmt: skip
DOCUMENTS = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a List<T> of <b>x</b>", "a List<T> of <b>x</b>"),
        ("<script>\nrun()\n</script>", "run()"),
        ("see __init__.py", "see __init__.py"),
        ("[red]x[/red] :smile:", "[red]x[/red] :smile:"),
        ("[safe.example](http://other.example)", "safe.example (http://other.example)"),
        ("![chart](http://other.example/a.png)", "chart (http://other.example/a.png)"),
        ("[1]: http://other.example", "[1]: http://other.example"),
        ("&#x202e;", r"\u202e"),
        ("> " * 30 + "deep", "deep"),
    ],
)
def test_nothing_that_was_written_is_hidden(text, kept):
    assert kept in "\n".join(render(text, 80, PLAIN))


@settings(max_examples=200)
@given(DOCUMENTS)
def test_any_text_gives_printable_rows(text):
    assert all(row.isprintable() for row in render(text, 40, PLAIN))


def test_a_long_line_of_code_is_wrapped_and_not_cut():
    rows = render(f"```\n{'x' * 100}\n```", 40, PLAIN)
    assert "".join(rows).count("x") == 100
    assert max(map(cells, rows)) <= 40


@settings(max_examples=200)
@given(DOCUMENTS, st.integers(1, 9))
def test_however_it_streams_each_character_is_shown_once(text, piece):
    answer = MarkdownBlocks()
    blocks = [block for at in range(0, len(text), piece) for block in answer.add(text[at : at + piece])]
    assert "".join(blocks) + answer.unfinished == text


def test_a_blank_line_in_a_fence_ends_no_block():
    assert MarkdownBlocks().add("intro\n\n```py\na\n\nb\n```\n\nnext") == ["intro\n\n", "```py\na\n\nb\n```\n\n"]
