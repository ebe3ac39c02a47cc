"""`grep` gives the same answers with ripgrep and without it, and they are those of Python's `re`."""

import asyncio
import os
import random
import re
import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleetd.protocol import places
from fleetd.workspace import encoding
from fleetd.workspace.encoding import BOM, decode, spellings
from fleetd.workspace.files import candidates, line_matching, ripgrep
from fleetd.workspace.files import grep as grepping
from fleetd.workspace.files.grep import Query, grep
from fleetd.workspace.paths import walk
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.process.pool import Pool
from fleetd.workspace.secrets.masking import Secrets
from fleetd.workspace.secrets.values import Secret
from tests.support.folders import lay_out
from tests.support.programs import need

CODE = "int name;\n\tget_name(x) {\n\n  Name = names[0] + 12;\n}\nthe the end\n"
JAPANESE = "これは日本語のコメントです。name は表示されます。\nソースの名前を取得する関数_name(x)\n纊と髙橋さん\n"
FRENCH = "Le café était déjà fermé, à côté de l'hôtel.\néname et été_name(x) coûtent 5 €\n"
CORPUS = {
    "plain.c": CODE,
    "crlf.c": CODE.replace("\n", "\r\n"),
    "bom.c": BOM + CODE,
    "unended.c": "a\nint name",
    "lone-cr": "name\rend\r",
    "empty": "",
    "blank": "\n\n",
    "controls": "a\x1cb\x0cname\x0b\n{,2} a{ #x ] a-b a&&b\n",
    "late-nul": ("x" * 99 + "\n") * 81 + "\0 name\n",
    "long": "ab " * 400 + "get_name(1) " + "cd " * 400 + "\n",
    "binary": b"\0\0\0\1 name\n",
    "book.ipynb": '{"cells": [{"source": ["name = 1\\n"]}], "nbformat": 4}',
    "text/utf-8": JAPANESE + FRENCH + "ПРИВЕТ мир ٣ name\u00a0x\n",
    "text/sjis": JAPANESE.encode("cp932").replace("纊".encode("cp932"), b"\xfa\x5c"),
    "text/sjis-trail": "これは日本語の文章です。name\n".encode("cp932"),
    "text/euc": JAPANESE.encode("euc_jis_2004", "ignore"),
    "text/1252": FRENCH.encode("cp1252"),
    "text/stray": "déjà été ".encode() + b"\xff name\n",
    **{f"wide/{name}": (BOM + CODE + FRENCH).encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le")},
    "wide/no-bom": (CODE * 5).encode("utf-16-le"),
    **{f"odd/{name}": CODE for name in ("-e", "a\nb", "caf\udce9", "s p ", "[x]*", "!", "é")},
    "odd/none": "nothing here\n",
    ".gitignore": "*.log\n/text/plain.c\n",
    ".ignore": "*\n",
    "run.log": CODE,
    "text/plain.c": CODE,
}
PATTERNS = r"""
    name \bname\b \Bname \w+_name\( ^name name$ ^$ ^\s*$ . ^.{8}$ \Aint ;\Z name|end \b(name|end)\b ^(int|the)\s
    (?i)NAME (?i:N)ame (?i)привет (?i)CAFÉ café caf. caf\w\b \bété 日本語 名前|表示 纊 髙橋 。name [ぁ-ん]+ [^\x00-\x7f]
    \xe9 \u65e5 \N{SEMICOLON} \d \d{2} \s\S a\sb name\sx (?a)\bname \W\w{4}\W � \x00 \0 \156ame a{,2}b \{,2} a{ x{}
    [][] [^]] [\]] [a\-b] [[:alpha:]] a&&b \#x (?x)n\x20a|na#c (?#c)name (?P<x>the)\s(?P=x) (\w+)\s\1 (?i)(N)ame.*\1
    (?<=get_)name (?<!_)name(?!s) name(?=\() (?<=é)name (?<=。)name ^(?!.*name).+ (?=.*café).*hôtel (?>na|n)ame \w++;
    (n)?(?(1)ame|end) (|x)name (?:na)+me (?:name){0}end n*?ame \r name\r name\n \{\n\n name.*end [^;]*\} \B () (?-m:;$)
    e{1001} \b^ (?!\B) $^ (?:\b|^i)+nt (?s:.)name name\b.*€
"""
ATOMS = r"name _name n e the é 日本 。 ; \( \x20 \w \W \s \d . [a-m] [^a-m] \n"


@pytest.fixture
def eager(monkeypatch):
    """ripgrep is used for the smallest job, and folders that were just made count as settled."""
    need(places.ripgrep() or "/usr/bin/rg", "ripgrep")
    if other := os.environ.get("TEST_RIPGREP"):  # to try another version
        monkeypatch.setattr(places, "ripgrep", lambda: other)
    monkeypatch.setattr(candidates, "FEWEST_FILES", 0)
    monkeypatch.setattr(grepping, "PYTHON_SECONDS", 0)
    monkeypatch.setattr(walk, "time", SimpleNamespace(clock_gettime_ns=lambda _: 2**63))
    monkeypatch.setattr(walk, "_listings", {})


@pytest.fixture
def corpus(ws, eager, monkeypatch):
    lay_out(ws.root, CORPUS)
    os.mkfifo(f"{ws.root}/pipe")
    os.symlink("plain.c", f"{ws.root}/link")
    detected, detect = {}, encoding._detect
    monkeypatch.setattr(encoding, "_detect", lambda *it: detected.get(it) or detected.setdefault(it, detect(*it)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Python warns of `[[:alpha:]]`.
        yield ws


def both_ways(ws, query, *secrets):
    answer = grep(ws, query, *secrets)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(places, "ripgrep", lambda: None)
        assert answer == grep(ws, query, *secrets), query
    return answer


def check_counts(ws, pattern, multiline=False, ignore_case=False):
    """Compare both ways with the plainest possible use of `re`."""
    expression = re.compile(pattern, re.MULTILINE | re.DOTALL * multiline | re.IGNORECASE * ignore_case)
    expected = set()
    for name in CORPUS.keys() - {"run.log", "text/plain.c", "empty"}:
        if decoded := decode(Path(ws.root, name).read_bytes()):
            text = decoded.text.removeprefix(BOM).replace("\r\n", "\n").removesuffix("\n")
            if multiline:
                spans = [match.span() for match in expression.finditer(text + "\n") if match.start() <= len(text)]
                ends = [(text.count("\n", 0, start), text.count("\n", 0, max(end - 1, start))) for start, end in spans]
                count = len({line for first, last in ends for line in range(first, last + 1)})
            else:
                count = sum(bool(expression.search(line)) for line in text.split("\n"))
            expected |= {f"{name}:{count}".replace("\n", r"\n").replace("\udce9", r"\udce9")} if count else set()
    answer = both_ways(ws, Query(pattern, mode="count", multiline=multiline, ignore_case=ignore_case))
    assert (set() if answer.startswith("No line") else set(answer.split("\n"))) == expected, pattern


@pytest.mark.parametrize("multiline", [False, True])
def test_patterns_mean_what_they_mean_to_python(corpus, multiline):
    for pattern in PATTERNS.split():
        check_counts(corpus, pattern, multiline)


def test_random_patterns_mean_what_they_mean_to_python(corpus, monkeypatch):
    chance = random.Random(int(os.environ.get("TEST_SEED", 1)))
    atoms = ATOMS.split()

    def pattern(depth):
        parts = []
        for _ in range(chance.randint(1, 3)):
            kind = chance.random()
            if kind < 0.2:
                parts.append(chance.choice([r"\b", r"\B", "^", "$", r"\A", r"\Z", "(?<!e)", r"(?<=\w)"]))
            elif kind < 0.4 and depth:
                opening = chance.choice(["(", "(?:", "(?i:", "(?=", "(?!"])
                inside = "|".join(pattern(depth - 1) for _ in range(chance.randint(1, 2)))
                parts.append(f"{opening}{inside}){chance.choice(['', '', '?', '{1,2}'])}")
            else:
                parts.append(chance.choice(atoms) + chance.choice(["", "", "", "?", "{1,9}", "{2}"]))
        return "".join(parts)

    for _ in range(int(os.environ.get("TEST_PATTERNS", 120))):
        monkeypatch.setattr(candidates, "_BATCH_FOLDERS", chance.choice([1, 400, 400]))
        check_counts(corpus, pattern(2), chance.random() < 0.3, chance.random() < 0.2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "files_with_matches"},
        {"before": 2, "after": 1, "numbers": False},
        {"after": 3, "multiline": True},
        {"offset": 7, "limit": 5},
        {"glob": "*.c"},
        {"glob": "!odd/*", "file_type": "c"},
        {"path": "text"},
        {"path": "long"},
    ],
)
def test_every_kind_of_answer_is_the_same(corpus, monkeypatch, options):
    monkeypatch.setattr(candidates, "_BATCH_FOLDERS", 2)
    monkeypatch.setattr(line_matching, "_FIRST_GROUP_CHARS", 50)
    assert not both_ways(corpus, Query(r"\w+_name\(|\bname\b", **options)).startswith("No line")
    still_open = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert not [path for path in still_open if path.startswith(corpus.root) or "memfd:grep" in path]


def test_context_crosses_the_parts_of_a_large_file(ws, eager, monkeypatch):
    lay_out(ws.root, {"f": "".join(f"{n} {'hit' * (n % 7 == 0 or n % 11 == 0)}\r\n" for n in range(100))})
    queries = [Query("hit", before=before, after=after) for before, after in ((0, 0), (1, 0), (0, 2), (4, 3))]
    whole = [both_ways(ws, query) for query in queries]
    monkeypatch.setattr(candidates, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(encoding, "_BLOCK_BYTES", 9)
    assert [both_ways(ws, query) for query in queries] == whole


@pytest.mark.parametrize("pattern", [r"\bname\b", r"\w+_name\(", "(?i)café", r"[A-Z]{3}.", r"(?<!_)name"])
def test_python_reads_only_what_ripgrep_could_not_rule_out(ws, eager, monkeypatch, pattern):
    lay_out(ws.root, {"a": "the_names\n", "d/b": "name a_name( Café ABC1\n", "d/c\n": "other\n"})
    read, contents = [], candidates.contents
    monkeypatch.setattr(candidates, "contents", lambda fd, size: read.append(size) or contents(fd, size))
    assert grep(ws, Query(pattern, mode="files_with_matches")) == "d/b"
    assert len(read) == 1


def test_ripgrep_opens_no_file_that_is_hidden_ignored_or_not_asked_for(ws, eager, monkeypatch):
    hidden = ("key.pem", "a b .pem", "[x]*{.pem", "é\n.pem", "\udce9.pem", "!.pem", "#.pem", "a\\.pem", "d/same.c")
    lay_out(ws.root, dict.fromkeys((*hidden, "same.c", "d/b.c", "x.log", "y.h", ".env"), "text"))
    lay_out(ws.root, {".gitignore": "*.log"})
    outputs, finish = [], ripgrep.Run.finish
    monkeypatch.setattr(ripgrep.Run, "finish", lambda run: outputs.append(finish(run)) or outputs[-1])
    grep(Workspace(ws.root, hide=("**/*.pem", f"{ws.root}/d/same.c")), Query("absent", glob="!*.h"))
    judged = sorted(path.partition(b"/")[2] for path in outputs[0][0].split(b"\0")[:-1])
    assert judged == [b".gitignore", b"b.c", b"same.c"]


def test_a_verdict_on_a_folder_that_changed_meanwhile_is_not_used(ws, eager, monkeypatch):
    lay_out(ws.root, {"f": "other"})
    finish = ripgrep.Run.finish

    def finish_and_replace(run):
        output = finish(run)
        Path(ws.root, "f").write_text("needle")
        os.utime(ws.root, (1, 1))
        return output

    monkeypatch.setattr(ripgrep.Run, "finish", finish_and_replace)
    assert grep(ws, Query("needle")) == "f:1:needle"


@pytest.mark.parametrize("program", ["/bin/false-and-missing", "/bin/ls"])
def test_a_ripgrep_that_fails_changes_no_answer(corpus, monkeypatch, program):
    expected = grep(corpus, Query("name"))
    monkeypatch.setattr(places, "ripgrep", lambda: program)
    assert grep(corpus, Query("name")) == expected


def test_no_ripgrep_or_configuration_from_the_workspace_is_used(ws, eager, monkeypatch):
    lay_out(ws.root, {"rg": f"#!/bin/sh\ntouch {ws.root}/ran\n", "config": "--invert-match\n", "f": "needle\nhay"})
    os.chmod(f"{ws.root}/rg", 0o755)
    monkeypatch.setenv("PATH", f"{ws.root}:{os.environ['PATH']}")
    monkeypatch.setenv("RIPGREP_CONFIG_PATH", f"{ws.root}/config")
    assert grep(ws, Query("needle")) == "f:1:needle"
    monkeypatch.setattr(places, "ripgrep", lambda: f"{ws.root}/rg")
    assert grep(ws, Query("needle")) == "f:1:needle"
    assert not os.path.exists(f"{ws.root}/ran")


@pytest.mark.parametrize("options", [{}, {"mode": "count"}, {"mode": "files_with_matches"}, {"multiline": True}])
def test_a_right_guess_at_a_secret_finds_no_more_than_a_wrong_one(ws, eager, options):
    value = "sk_live_0123456789"
    lay_out(ws.root, {".env": f"A_KEY={value}\n", "log": f"sent {value}\n", "url": "db://me:hunter22@host\n"})
    known = Secrets([Secret("A_KEY", value)])
    for guess in ("sk_live_0", "sent s", "=s", ":hun", r"\d{10}$"):
        assert both_ways(ws, Query(guess, **options), known).startswith("No line"), guess
    assert both_ways(ws, Query(r"KEY=(\[|x)", **options), known).startswith(".env")
    assert both_ways(ws, Query("sent", **options), known).startswith("log")


async def test_a_pattern_that_python_would_never_finish_is_answered(ws):
    need(places.ripgrep() or "/usr/bin/rg", "ripgrep")
    lay_out(ws.root, {"f": f"{'a' * 100}!\n{'a' * 500}! aa\n"})
    pool = Pool()
    try:
        assert await pool.call(grep, ws, Query("(a+)+$"), timeout=60) == f"f:2:[cut] {'a' * 98}! aa"
    finally:
        await pool.close()


def test_a_huge_file_is_left_out_once_ripgrep_is_slow(ws, eager, monkeypatch):
    lay_out(ws.root, {"huge": "hay\n" * 100, "small": "needle"})
    monkeypatch.setattr(candidates, "FILE_BYTES", 100)
    monkeypatch.setattr(ripgrep.Run, "ends_within", lambda *_: False)
    assert both_ways(ws, Query("needle")) == "small:1:needle\n[1 path too large or not readable: huge.]"


async def test_a_cancelled_call_ends_the_program_that_its_helper_started(tmp_path):
    os.mkfifo(tmp_path / "alive")
    pool = Pool()
    call = asyncio.create_task(
        pool.call(subprocess.call, ["/bin/sh", "-c", f"exec sleep 600 >{tmp_path}/alive"], timeout=None)
    )
    with await asyncio.to_thread(open, tmp_path / "alive", "rb") as alive:
        call.cancel()
        assert await asyncio.to_thread(alive.read) == b""
    await asyncio.wait([call])
    await pool.close()


def test_without_ripgrep_only_lines_with_the_needed_text_are_tried(ws, monkeypatch):
    monkeypatch.setattr(places, "ripgrep", lambda: None)
    lay_out(ws.root, {"f": f"{'a' * 100}\na_name(\n"})
    assert grep(ws, Query(r"(\w+)+_name\(")) == "f:2:a_name("


@pytest.mark.parametrize("name", [*encoding._MULTI_BYTE, *encoding._SINGLE_BYTE])
def test_spellings_has_each_code_that_encoding_does_not_give_back(name):
    firsts = [bytes([first]) for first in range(0x80, 0x100)]
    leads = [lead for lead in (*firsts, *(b"\x8f" + each for each in firsts)) if not lead.decode(name, "ignore")]
    for code in (*firsts, *(lead + bytes([last]) for lead in leads for last in range(0x40, 0x100))):
        text = code.decode(name, "replace")
        if "\ufffd" not in text and not text.isascii() and (len(text) > 1 or text.encode(name, "ignore") != code):
            assert re.fullmatch(b"".join(b"(?:%b)" % b"|".join(map(re.escape, spellings(c))) for c in text), code)
