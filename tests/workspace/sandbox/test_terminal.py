import pytest

from fleetd.workspace.sandbox.terminal import Terminal

MANY = "".join(f"line {number}\n" for number in range(1000))


def shown(text, size):
    terminal, data = Terminal(), text.encode()
    return "".join(terminal.feed(data[at : at + size]) for at in range(0, len(data), size)) + terminal.rest()


@pytest.mark.parametrize("size", [1, 7, 5000, 1 << 20])
@pytest.mark.parametrize(
    ("printed", "seen"),
    [
        pytest.param("\x1b[1;31mé red\x1b(B\x1b[m\tplain\a\n", "é red\tplain\n", id="colours"),
        pytest.param("one\r\ntwo\r\r\n", "one\ntwo\n", id="CRLF"),
        pytest.param("\r 1%\r 50%\r100%\ndone", "100%\ndone", id="progress"),
        pytest.param("longer\rshort", "shortr", id="overwritten"),
        pytest.param("longer\r\x1b[Kshort\nold\x1b[2K\x1b[1Gnew", "short\nnew", id="erased"),
        pytest.param("wait |\b/\b-\bok", "wait ok", id="spinner"),
        pytest.param("top\na 1\nb 1\n\x1b[2Aa 2\nb 2\n\x1b[2F\x1b[Jall done\n", "top\nall done\n", id="rows"),
        pytest.param("\x1b]8;;http://a.test\x1b\\link\x1b]8;;\x1b\\ \x1b]0;title\a\x1b[?25l.", "link .", id="link"),
        pytest.param("a\x1b7 1\x1b8 2", "a 2", id="saved cursor"),
        pytest.param("kept\n\x1b[2J\x1b[Hnext", "kept\nnext", id="cleared"),
        pytest.param("\x1b]never ended\nnext", "never ended\nnext", id="broken sequence"),
        pytest.param(f"start {MANY}\x1b[A\x1b[2Klast", f"start {MANY[:-9]}last\n", id="many lines"),
        pytest.param("x" * 20_000 + "\ny", "x" * 20_000 + "\ny", id="long line"),
        pytest.param("a\x1b[99999999Cb", f"a{' ' * 249}b", id="far right"),
    ],
)
def test_output_is_what_a_terminal_would_have_shown_however_it_arrives(printed, seen, size):
    assert shown(printed, size) == seen


@pytest.mark.parametrize("piece", [b"x" * 65_536, b"\n" * 65_536, b"\r12%" * 10_000, b"\x1b]" + b"x" * 65_536], ids=len)
def test_little_is_held_back(piece):
    terminal = Terminal()
    for _ in range(10):
        terminal.feed(piece)
    assert len(terminal.rest()) < 10_000
