import json
import os

import pytest

from fleetd.protocol.errors import FleetError
from fleetd.protocol.params import McpServer
from fleetd.workspace.mcp.finding import find_servers, read_again
from fleetd.workspace.paths.confine import Workspace
from tests.support.folders import lay_out

CODEX = """
[mcp_servers.docs]
url = "https://docs.example/${KEPT}"
bearer_token_env_var = "DOCS_TOKEN"
tool_timeout_sec = 5
enabled_tools = ["look"]
disabled_tools = ["drop"]

[mcp_servers.off]
command = "x"
enabled = false
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home/work").mkdir(parents=True)
    return tmp_path / "home"


def find(home, owner_env=(), hide=(), **more):
    work = str(home / "work")
    return find_servers(Workspace(work, hide=hide, project=work), {}, dict(owner_env), **more)


def servers(**entries):
    return json.dumps({"mcpServers": entries}, indent=1)


@pytest.mark.parametrize(
    "save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")], ids=["clean", "windows"]
)
def test_each_file_is_read_and_the_persons_own_server_wins(home, save):
    local = {"mcpServers": {"local": {"command": "l"}}, "disabledMcpjsonServers": ["declined"]}
    claude = {"mcpServers": {"both": {"command": "mine"}}, "projects": {str(home / "work"): local}}
    project = servers(both={"command": "a"}, db={"command": "db", "timeout": 9000}, declined={"command": "a"})
    files = {".claude.json": json.dumps(claude, indent=1), ".codex/config.toml": CODEX, "work/.mcp.json": project}
    lay_out(home, {name: save(text) for name, text in files.items()})
    found = find(home, env := {"DOCS_TOKEN": "t"})
    kept = {name: each.server for name, each in found.servers.items()}
    assert kept == {"local": None, "both": None, "docs": None, "db": McpServer(command="db", timeout=9)}
    assert [(each.name, "is used instead" in each.cause) for each in found.skipped] == [("both", True)]
    assert (found.servers["docs"].only, found.denied) == (["look"], ["mcp__docs__drop"])
    docs = McpServer(url="https://docs.example/${KEPT}", headers={"Authorization": "Bearer t"}, timeout=5)
    assert read_again("docs", found.servers["docs"], "", {}, env) == docs
    assert list(find(home, env, ignored=["d*"], taken=["local"]).servers) == ["both"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({}, "either a `command` or a `url`"),
        ({"command": "a", "args": "b"}, "args"),
        ({"command": "a", "args": ["\ud83c"]}, "not valid Unicode"),
        ({"type": "ws", "url": "wss://a.example"}, "stdio, http and sse"),
        ({"command": "a", "env": {"A": "${OWNERS}"}}, "--env OWNERS"),
        ({"url": "https://a.example/mcp"}, "--allow-host a.example"),
        ({"url": "https://ok.example", "headers": {"A": "b\r\nC: d"}}, "one line"),
        ({"url": "https://ok.example", "headersHelper": "x"}, "headersHelper"),
        ({"command": "sh", "args": ["-c", "/bin/fleetctl mcp --max-usd 5"]}, "fleetd itself"),
    ],
)
def test_a_bad_server_is_skipped_with_its_cause(home, entry, cause):
    lay_out(home, {"work/.mcp.json": servers(bad=entry, good={"url": "https://ok.example"})})
    found = find(home, {"OWNERS": "secret"}, allow_hosts=["ok.example"])
    [skipped] = found.skipped
    assert (list(found.servers), skipped.name, cause in skipped.cause) == (["good"], "bad", True), skipped


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda file: file.write_text('{"mcpServers": {,}}'), "line 1 column 17"),
        (lambda file: file.write_text("[" * 100_000), "nested too deeply"),
        (lambda file: file.write_text(" " * 300_000), "larger than"),
        (lambda file: file.write_text('{"servers": {}}'), "no `mcpServers`"),
        (lambda file: file.write_text('{"mcpServers": [1]}'), "not a table"),
        (lambda file: file.symlink_to("../.claude.json"), "outside the workspace"),
        (lambda file: file.mkdir(), "not a regular file"),
        (os.mkfifo, "pipe"),
    ],
)
def test_a_bad_file_is_skipped_with_its_cause(home, make, cause):
    lay_out(home, {".claude.json": servers(mine={"command": "a"})})
    make(home / "work/.mcp.json")
    found = find(home)
    [skipped] = found.skipped
    assert (list(found.servers), skipped.name, cause in skipped.cause) == (["mine"], None, True), skipped


def test_a_personal_file_that_agents_can_edit_counts_as_the_projects(home):
    lay_out(home, {".claude.json": servers(s={"command": "a"}), "work/claude.json": servers(s={"command": "b"})})
    before = find(home).servers["s"]
    (home / ".claude.json").unlink()
    (home / ".claude.json").symlink_to("work/claude.json")
    assert find(home).servers["s"].server == McpServer(command="b")
    with pytest.raises(FleetError, match="replaced by a link"):
        read_again("s", before, "", {}, {})
