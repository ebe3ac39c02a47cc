import pytest

from fleetd.workspace.files.short_diff import MOST_LINES, short_diff

LONG = "".join(f"line {number}\n" for number in range(1, 5001))


@pytest.mark.parametrize(
    ("old", "new", "diff"),
    [
        ("", "a\n", "@@ -0,0 +1,1 @@\n+a"),
        ("a\n", "a\n", ""),
        ("a\na\n", "a\na\na\n", "@@ -2,1 +2,2 @@\n a\n+a"),
        ("\ufeffa\r\nb\r\nc\r\n", "\ufeffa\r\nB\r\nc\r\n", "@@ -1,3 +1,3 @@\n a\n-b\n+B\n c"),
        (LONG, LONG.replace("line 4000\n", ""), "@@ -3999,3 +3999,2 @@\n line 3999\n-line 4000\n line 4001"),
        (LONG, f"top\n{LONG}end\n", "@@ -1,1 +1,2 @@\n+top\n line 1\n\\ more changes"),
    ],
    ids=["new", "same", "repeated", "crlf", "deep", "far apart"],
)
def test_a_diff_has_the_change_and_one_line_around_it(old, new, diff):
    assert short_diff(old, new) == diff


def test_a_long_diff_and_a_long_line_are_cut():
    lines = short_diff("", "x\n" * 100).split("\n")
    assert (len(lines), lines[-1]) == (MOST_LINES + 1, "\\ 87 more changed lines")
    diff = short_diff("a" * 9000 + "old" + "b" * 9000, "a" * 9000 + "new" + "b" * 9000)
    assert ("old" in diff, "new" in diff, len(diff) < 600) == (True, True, True)
