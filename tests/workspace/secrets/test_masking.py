import errno
import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetd.workspace.encoding import decode
from fleetd.workspace.files.grep import Query, grep
from fleetd.workspace.files.reading import read
from fleetd.workspace.files.writing import edit, write
from fleetd.workspace.paths import atomic
from fleetd.workspace.paths.confine import Workspace
from fleetd.workspace.secrets import env_files
from fleetd.workspace.secrets.env_files import SecretFiles
from fleetd.workspace.secrets.masking import Secrets
from fleetd.workspace.secrets.values import in_env_file, in_variables
from fleetd.workspace.setup.scan import scan
from tests.support.folders import lay_out, refused

SECRET = "QZ-made-up-QZ9f3Kq7QZ"
KNOWN = Secrets(in_variables({"API_KEY": SECRET}), b"salt")
PLACEHOLDER = KNOWN.mask(SECRET)
PEM = f"-----BEGIN KEY-----\n{'QZab' * 16}\n{'QZcd' * 16}\nQZe=\n-----END KEY-----"


def of(env):
    return Secrets(in_env_file(decode(env.encode())))


def untagged(text):
    return re.sub(r"\[secret:([\w.-]+):\w+\]", r"<\1>", text)


def shown(ws, path):
    """The file as a model copies it out of `read`, and what the agent has then seen."""
    reading = read(ws, path, secrets=KNOWN)
    return "".join(f"{line}\n" for line in re.findall(r"(?m)^\d+\t(.*)", reading.text)), dict([reading.saw])


@pytest.mark.parametrize("saved", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(
    "lines",
    [
        f"A_KEY={SECRET}",
        f"export A_TOKEN='{SECRET}' # live",
        f'a_secret = "{SECRET}"',
        f"# OLD_KEY={SECRET}",
        f"A_KEY={SECRET}\nA_KEY=QZother",
        f"use flake\nexport A=1 A_KEY={SECRET} B_KEY=QZb; echo",
        f'A_KEY="{SECRET}\nB_KEY="QZb"',
        "PASSWORD=QZ correct horse QZ",
        "DB_PASS=QZ#1",
        r'PASSWORD="QZ\"quoted\\QZ"',
        "PASSWORD=$2b$10$QZQZQZQZ",
        f'PRIVATE_KEY="{PEM}"',
        f'PRIVATE_KEY="{PEM}"'.replace("\n", "\\n"),
        "DATABASE_URL=postgres://app:QZ@QZ@db/app",
        "DATABASE_URL=postgres://app:{QZ}@db/app",
        "DATABASE_URL=jdbc:mysql://db/app?user=app&password=QZpw",
    ],
)
def test_an_env_file_shows_no_secret_and_is_written_back_whole(ws, lines, saved):
    def stored(debug):
        return f"{lines}\nDEBUG={debug}\n".replace("\n", saved[1]).encode(saved[0])

    lay_out(ws.root, {".env.local": stored(0)})
    text, seen = shown(ws, ".env.local")
    assert "QZ" not in text + grep(ws, Query("."))
    assert write(ws, ".env.local", text.replace("DEBUG=0", "DEBUG=1"), seen, KNOWN).has_secrets
    assert Path(ws.root, ".env.local").read_bytes() == stored(1)


@pytest.mark.parametrize(
    ("url", "masked"),
    [
        ("https://me:hunter2@host/a@b", "https://me:<password>@host/a@b"),
        ("redis://:p@ss@host:6379", "redis://:<password>@host:6379"),
        ("amqp://me:ab/cd+e@host", "amqp://me:<password>@host"),
        ("smtp://me@example.com:1234@host", "smtp://me@example.com:<password>@host"),
        ("https://ghp_madeUp123456@host/r.git", "https://<token>@host/r.git"),
        (f"https://{'a1' * 20}:x-oauth-basic@host", "https://<token>:x-oauth-basic@host"),
    ],
)
def test_a_urls_password_is_masked_in_any_text(url, masked):
    assert untagged(KNOWN.mask(f"origin {url} (fetch)")) == f"origin {masked} (fetch)"
    assert KNOWN.mask(KNOWN.mask(url)) == KNOWN.mask(url)


@pytest.mark.parametrize(
    "code",
    [
        'API_KEY = os.environ["API_KEY"]; OTHER_KEY = "not-in-any-env-file-1"',
        "https://user:${PASS}@host https://u:$PASS@h f'x://{user}:{pw}@h' x://%s:%s@h x://u:<password>@h",
        "postgres://user:password@localhost postgres://postgres:postgres@db",
        "http://localhost:3000/@vite/client http://h:80?to=a@b.c ssh://git@host:22/r http://[::1]:80/a@b",
        "git+ssh://git@host:org/repo.git@v1 docker://node:18@sha256:ab ://([^:]+):([^@]+)@",
        "MAX_TOKENS=4096 HOST=a-long-host.example.com B_KEY=${API_KEY} C_KEY=your-api-key-here",
        "an os, cost, API_KEY=osprey",
    ],
)
def test_ordinary_text_is_left_alone(code):
    env = "API_KEY=os\nMAX_TOKENS=4096\nHOST=a-long-host.example.com\nB_KEY=${API_KEY}\nC_KEY=your-api-key-here\n"
    assert of(env).mask(code) == code


def test_a_short_value_is_masked_in_its_own_assignment_and_a_long_one_anywhere():
    secrets = of(f"PASSWORD=admin\nA_KEY={SECRET}\nB_KEY={SECRET}\nURL=db://u:long%2Fpassword1@h\n")
    text = f'admin PASSWORD=admin "PASSWORD": "admin" x{SECRET}x B_KEY={SECRET} long/password1'
    assert untagged(secrets.mask(text)) == (
        'admin PASSWORD=<PASSWORD> "PASSWORD": "<PASSWORD>" x<A_KEY>x B_KEY=<B_KEY> <URL>'
    )


@given(st.integers(0, 70), st.integers(0, 70))
def test_no_cut_leaves_part_of_a_secret(start, length):
    masked = KNOWN.mask(f"one {SECRET}{SECRET} x://u:QZQZ@h", start, start + length)
    assert not {"Q", "Z"} & set(masked)


def test_read_grep_and_instructions_mask_before_they_cut(ws):
    wide = SECRET * 20_000
    lay_out(ws.root, {"AGENTS.md": wide, "hit": f"{SECRET * 30} pin {SECRET * 30}"})
    texts = [
        read(ws, "AGENTS.md", secrets=KNOWN).text,
        grep(ws, Query("pin"), KNOWN),
        scan(ws, lambda: KNOWN).instructions[0].text,
    ]
    assert [("Q" in text, PLACEHOLDER in text) for text in texts] == [(False, True)] * 3


def test_a_file_that_shrinks_when_it_is_masked_still_gives_whole_lines(ws):
    long = "Q" * 7000
    lay_out(ws.root, {"f": f"{long} end\n" * 30})
    *lines, more = read(ws, "f", secrets=Secrets(in_variables({"KEY": long}))).text.split("\n")
    assert all(line.endswith("] end") for line in lines)
    assert f"offset {len(lines) + 1}" in more


def test_two_secrets_with_one_name_stay_apart(ws):
    lay_out(ws.root, {".env": "KEY=first\nKEY=second\n", "b/.env": "KEY=third\n"})
    text, seen = shown(ws, ".env")
    first, second = text.splitlines()
    with refused("does not hold"):
        edit(ws, "b/.env", "KEY=", f"{first}\nOTHER_KEY=", False, {}, KNOWN)
    write(ws, ".env", f"{second}\n{first}\n", seen, KNOWN)
    assert Path(ws.root, ".env").read_text() == "KEY=second\nKEY=first\n"


def test_an_edit_takes_a_placeholder_and_never_reaches_into_a_secret(ws):
    lay_out(ws.root, {".env": f"API_KEY={SECRET}\nUSER=made\nPASSWORD=made\n"})
    edit(ws, ".env", "made", "me", True, {}, KNOWN)
    edit(ws, ".env", f"API_KEY={PLACEHOLDER}", f'NEW_KEY="{PLACEHOLDER}"', False, {}, KNOWN)
    with refused("not in"):
        edit(ws, ".env", "9f3K", "x", False, {}, KNOWN)
    with refused("part of a placeholder"):
        edit(ws, ".env", '"[secret:', "x", False, {}, KNOWN)
    assert Path(ws.root, ".env").read_text() == f'NEW_KEY="{SECRET}"\nUSER=me\nPASSWORD=made\n'
    edit(ws, ".env", PLACEHOLDER, "rotated", False, {}, KNOWN)
    assert Path(ws.root, ".env").read_text().startswith('NEW_KEY="rotated"\n')


@pytest.mark.parametrize("mark", ["[API key]", "[secret:API_KEY]", "[secret:API_KEY:000000000000]", PLACEHOLDER[:-1]])
def test_a_miscopied_or_older_placeholder_is_not_stored_over_a_secret(ws, mark):
    lay_out(ws.root, {"f": f"key {SECRET}\n"})
    with refused("in the place of a secret"):
        write(ws, "f", f"key {mark}\n", shown(ws, "f")[1], KNOWN)
    assert Path(ws.root, "f").read_text() == f"key {SECRET}\n"


@pytest.mark.parametrize("mark", [PLACEHOLDER, "[API key]"])
def test_a_placeholder_goes_into_no_other_file_and_no_command(ws, mark):
    with refused("Let a command read"):
        write(ws, "new/f", f"KEY={mark}\n", {}, KNOWN)
    with refused("Let a command read"):
        KNOWN.refuse_placeholders(f"curl -H 'key: {mark}'")
    assert not Path(ws.root, "new/f").exists()


def test_text_that_only_looks_like_a_placeholder_can_be_written_and_edited(ws):
    prose = "Get an [API key](url). It is shown as [secret:KEY:0123456789ab].\n"
    KNOWN.refuse_placeholders(prose)
    write(ws, "doc", prose, {}, KNOWN)
    lay_out(ws.root, {"log": f"KEY=[API key] {PLACEHOLDER}\n"})
    edit(ws, "log", f"[API key] {PLACEHOLDER}", f"[API key] {PLACEHOLDER} [API key]", False, {}, KNOWN)
    assert shown(ws, "doc")[0] + shown(ws, "log")[0] == f"{prose}KEY=[API key] {PLACEHOLDER} [API key]\n"


def test_the_scan_finds_every_kind_of_env_file_up_to_its_limit_and_remembers_old_values(ws, monkeypatch):
    monkeypatch.setattr(env_files, "MOST_FOLDERS", 3)
    found = [".env", ".env.production", "a/.envrc", "a/b/prod.env"]
    others = [".env.example", "env.py", "node_modules/.env", "a/b/c/.env"]
    lay_out(ws.root, {name: f"KEY={name}" for name in (*found, *others)})
    files = SecretFiles(ws)
    files.refresh(float("inf"))
    lay_out(ws.root, {".env": "KEY=next"})
    files.refresh(float("-inf"))
    assert {secret.value for secret in files.known} == {*found, "next"}


@pytest.mark.parametrize("call", ["open", "scandir"])
def test_a_file_that_could_not_be_read_for_a_moment_is_read_again(tmp_path, monkeypatch, call):
    def no_descriptor(*_args, **_options):
        raise OSError(errno.EMFILE, "too many open files")

    (tmp_path / ".env.local").write_text("TOKEN=made-up-value-123456\n")
    files = SecretFiles(Workspace(str(tmp_path)))
    SecretFiles(Workspace(str(tmp_path))).refresh(0)  # This opens the kernel's queue.
    monkeypatch.setattr(atomic, "_CLOCK_TICK_NS", 0)
    with monkeypatch.context() as failing:
        failing.setattr(os, call, no_descriptor)
        files.refresh(0)
    assert (files.known, files.is_current()) == ((), False)
    files.refresh(float("inf"))
    assert [secret.value for secret in files.known] == ["made-up-value-123456"]
