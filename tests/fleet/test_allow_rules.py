import shlex
import subprocess

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from fleetd.fleet.allow_rules import allows, parse_rule
from tests.support.programs import need

RULES = [parse_rule("npm install *"), parse_rule(" git fetch\r")]


@pytest.mark.parametrize(
    "command",
    ["npm install", "npm  install left-pad@^1.3 -D\n", "npm install 'a; b' \"c>=1\"", "git fetch", "git 'fetch'"],
)
def test_a_plain_command_matches_its_rule(command):
    assert allows(RULES, command)
    assert not allows([], command)


@pytest.mark.parametrize(
    "ending",
    [
        *("; x", " && x", " | x", " & x", "\nx", "\rx", " $(x)", " `x`", ' "$(x)"', " $X", " > x", " <(x)", " *", " ?"),
        *(" [a]", " {a,b}", " ~", " \\\nx", " 'a", " $'a'", " # a", " '\n'", "er", "\0", " \u202e", " a" * 10_000),
    ],
    ids=lambda ending: ascii(ending[:10]),
)
def test_nothing_that_bash_would_interpret_matches(ending):
    assert not allows(RULES, f"npm install{ending}")


@pytest.mark.parametrize("command", ["X=1 npm install", "./npm install", "git fetch origin", "git", "", "(git fetch)"])
def test_another_command_does_not_match(command):
    assert not allows(RULES, command)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("", "names no program"),
        ("*", "names no program"),
        ("npm * x", "not its last word"),
        ("npm install*", "not its last word"),
        ("make && make install", "not one plain command"),
        ("A=1 make *", "not one plain command"),
        ("eval *", "can run any command"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(rule, cause):
    with pytest.raises(ValueError, match=cause):
        parse_rule(rule)


def test_whatever_matches_runs_exactly_the_expected_arguments_in_bash(tmp_path):
    bash = need("bash", "bash")
    recorder = tmp_path / "record"
    recorder.write_text("#!/bin/sh\nprintf '%s\\0' CALLED \"$@\"\n")
    recorder.chmod(0o755)
    special = st.sampled_from([*" \t\n\r;&|<>()$`\\\"'*?[]{},~#!=%^:-é", "$(record)", "record", "$HOME", "a"])
    inner = st.lists(special, max_size=4).map("".join)
    plain = st.sampled_from([" ", " ", "a", "=", "-x", "%", "^", ",", "record"])
    piece = st.one_of(plain, inner.map("'{}'".format), inner.map('"{}"'.format), special)
    rules, matched = [parse_rule("record go *")], []

    @seed(3)
    @settings(max_examples=1000)
    @given(st.lists(piece, max_size=5).map("".join))
    def check(arguments):
        command = f"record go {arguments}"
        if allows(rules, command):
            matched.append(command)
            env = {"PATH": str(tmp_path), "HOME": "/expanded"}
            ran = subprocess.run([bash, "-c", command], cwd=tmp_path, env=env, capture_output=True)
            assert ran.stdout.decode().split("\0") == ["CALLED", *shlex.split(command)[1:], ""]
            assert (ran.returncode, ran.stderr, list(tmp_path.iterdir())) == (0, b"", [recorder])

    check()
    assert len(matched) > 100
