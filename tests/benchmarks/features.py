"""Each feature through each interface, small and large, while another client keeps asking for `agents`."""

import json
import random
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial

from PIL import Image

from fleetd_client.link import Link
from tests.benchmarks.rig import bench, table, timed
from tests.benchmarks.standin import job
from tests.support import documents, mcp_server
from tests.support.daemon import BIN

ROOMY_FLAGS = ("--max-steps", 5_000, "--max-tokens", 10**11, "--max-usd", 10**8)
INTERFACES = ["Socket", "Client", "CLI", "ACP"]


class Editor:
    """The least of an ACP client."""

    def __init__(self, rig, process):
        self.process, self.place = process, {"cwd": str(rig.work), "mcpServers": []}
        self.call("initialize", protocolVersion=1, clientCapabilities={})

    def call(self, method, **params):
        print(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
            file=self.process.stdin,
            flush=True,
        )
        while "method" in (answer := json.loads(self.process.stdout.readline())):
            pass
        return answer["result"]

    def prompt(self, text, session=None, files=()):
        session = session or self.call("session/new", **self.place)["sessionId"]
        links = [{"type": "resource_link", "name": "file", "uri": f"file://{file}"} for file in files]
        self.call("session/prompt", sessionId=session, prompt=[{"type": "text", "text": text}, *links])

    def load(self, session):
        self.call("session/load", sessionId=session, **self.place)


@contextmanager
def editor(rig):
    command = [BIN / "fleetctl", "acp", *map(str, ROOMY_FLAGS)]
    with subprocess.Popen(command, env=rig.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Editor(rig, process)


def measured(rig, title, *actions):
    """A row: each action's time, then the longest that a bystander waited. A missing interface is None."""
    waits, over, link = [], threading.Event(), Link(rig.socket, start=False)

    def bystander():
        while True:
            waits.append(timed(link.call, "agents", trunks=True, id=rig.bystander))
            if over.wait(0.02):
                return

    thread = threading.Thread(target=bystander)
    thread.start()
    try:
        times = [f"{timed(action) * 1000:,.0f}" if action else "" for action in actions]
    finally:
        over.set()
        thread.join()
    return [title, *times, *[""] * (len(INTERFACES) - len(times)), f"{max(waits) * 1000:,.0f}"]


def turns(rig, acp, title, prompt, *flags, **params):
    """A whole turn, from the spawn to the answer. `flags` say to fleetctl what `params` say on the socket."""

    ids = []

    def on_socket():
        limits = {"max_steps": 5_000, "max_tree_tokens": 10**11}
        ids.append(rig.link.call("spawn", prompt=prompt, cwd=str(rig.work), limits=limits, **params)["id"])
        assert rig.link.call("wait", id=ids[0])["outcome"] == "done"

    on_cli = partial(rig.fleetctl, "spawn", *ROOMY_FLAGS, *flags, prompt)
    files = [each["path"] for each in params.get("attachments", ())]
    in_editor = acp and partial(acp.prompt, prompt, files=files)
    row = measured(rig, title, on_socket, partial(rig.run, prompt, **params), on_cli, in_editor)
    assert not [line for line in rig.client.log(ids[0]).lines if line.is_error]
    return row


def method(rig, title, name, *words, in_editor=None, **params):
    """One call of a method, which fleetctl has as the command `words`."""
    direct = partial(rig.link.call, name, **params), partial(getattr(rig.client, name), **params)
    return measured(rig, title, *direct, partial(rig.fleetctl, *words), in_editor)


def tool(name, **input):
    return job(2, tool=(name, input))


def with_files(rig, acp):
    photo = Image.effect_noise((1_000, 750), 30).convert("RGB").resize((4_000, 3_000))
    photo.save(rig.work / "photo.jpg")
    (rig.work / "small.png").write_bytes(documents.png())
    (rig.work / "paper.pdf").write_text(documents.pdf(*(f"Page {number}" for number in range(10))))
    cells = (documents.code(f"print({number})", documents.printed(f"{number}\n")) for number in range(500))
    (rig.work / "book.ipynb").write_text(documents.notebook(*cells))
    kinds = {"small.png": "a small image", "photo.jpg": "a 12-megapixel photo", "paper.pdf": "a PDF of 10 pages"}
    rig.run(tool("read", file_path="paper.pdf"))  # A helper process loads the libraries once.
    for name, kind in kinds.items():
        attachments = [{"path": str(rig.work / name)}]
        yield turns(rig, acp, f"A prompt with {kind}", job(1), "--file", name, attachments=attachments)
    yield turns(rig, acp, "`read`, a notebook of 500 cells", tool("read", file_path="book.ipynb"))


def with_checks_and_jobs(rig, acp):
    yield turns(rig, None, "One step and `--until true`", job(1), "--until", "true", until="true")
    yield turns(rig, acp, "A background job", tool("bash", command="true", run_in_background=True))


def with_setup(rig, acp):
    for number in range(100):
        text = f"---\nname: name{number}\ndescription: What number {number} is for.\n---\n" + "Some advice.\n" * 200
        for path in (f"skills/name{number}/SKILL.md", f"commands/command{number}.md", f"agents/name{number}.md"):
            (file := rig.work / ".claude" / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    (rig.work / ".mcp.json").write_text(
        json.dumps({"mcpServers": {"own": {"command": sys.executable, "args": ["server.py"]}}})
    )
    shutil.copy(mcp_server.__file__, rig.work / "server.py")
    yield turns(rig, acp, "A project's MCP server and one call", tool("mcp__own__echo", text="hello"))
    (rig.work / ".mcp.json").unlink()
    yield turns(rig, acp, "One step, with 300 skills, commands and roles", job(1))
    shutil.rmtree(rig.work / ".claude")


def past_runs(rig, acp):
    listed = partial(acp.call, "session/list", cwd=str(rig.work))
    newest = {"ended": True, "trunks": True, "page_size": 20}
    yield method(rig, "`runs`", "agents", "runs", in_editor=listed, **newest)
    rig.link.call("agents", search="words", **newest)  # The first search builds the index.
    yield method(rig, "`runs --search`", "agents", "runs", "--search", "words", search="words", **newest)


def grow_workspace(rig, start, end):
    words = random.Random(end)
    for number in range(start, end):
        folder = rig.work / f"pkg{number // 2_000}" / f"mod{number // 40}"
        folder.mkdir(parents=True, exist_ok=True)
        lines = (f"value_{words.getrandbits(40):x} = compute({line})\n" for line in range(words.randint(5, 80)))
        (folder / f"file{number}.py").write_text("".join(lines))


def in_workspace(rig, acp, files):
    size, change = f"{files:,} files", tool("bash", command="date +%N >> 4k.txt")
    yield turns(rig, acp, f"`glob`, {size}", tool("glob", pattern="**/file*77.py"))
    yield turns(rig, acp, f"`grep`, {size}", tool("grep", pattern=r"value_dead\w+ = "))
    yield measured(rig, f"A command and the first snapshots, {size}", None, partial(rig.run, change))
    yield turns(rig, acp, f"A command and later snapshots, {size}", change)
    id = rig.run(change).id
    yield method(rig, f"`diff --all`, {size}", "diff", "diff", id, "--all", id=id, all=True)
    yield method(rig, f"`undo`, {size}", "undo", "undo", id, id=id)


def whole_log(fetch):
    cursor, more = None, True
    while more:
        cursor, more = fetch(cursor)


def long_chat(rig, acp, steps):
    (rig.work / "small.txt").write_text("a short file\n" * 10)
    id = rig.run(job(steps, tool=("read", {"file_path": "small.txt"})), kind="chat").id

    def on_socket(cursor):
        page = rig.link.call("log", id=id, cursor=cursor)
        return page["cursor"], page["more"]

    def on_client(cursor):
        page = rig.client.log(id, cursor=cursor)
        return page.cursor, page.more

    logs = partial(whole_log, on_socket), partial(whole_log, on_client), partial(rig.fleetctl, "log", id)
    yield measured(rig, f"`log`, {steps:,} steps", *logs, partial(acp.load, id))
    branches = (
        partial(rig.link.call, "branch", id=id),
        partial(rig.client.branch, id),
        partial(rig.fleetctl, "branch", id),
    )
    in_editor = partial(acp.prompt, "/effort low", id)
    flags = ("configure", id, "--effort", "high")
    yield method(rig, f"`configure`, {steps:,} steps", "configure", *flags, in_editor=in_editor, id=id, effort="medium")
    yield measured(rig, f"`branch`, {steps:,} steps", *branches, partial(acp.prompt, "/branch", id))


def batch(rig, lines):
    (rig.work / "lines.txt").write_text("".join(f"line {number}\n" for number in range(lines)))
    each = partial(
        rig.fleetctl, "spawn", "--each", "lines.txt", "--max-tokens", 10**11, "--max-usd", 10**8, f"{job(1)} {{}}"
    )
    return measured(rig, f"`--each`, {lines:,} lines", None, None, each)


def watched(rig, watchers):
    def drain(link):
        while link.recv(1 << 16):
            pass

    with ExitStack() as stack:
        for _ in range(watchers):
            link = stack.enter_context(socket.socket(socket.AF_UNIX))
            link.connect(rig.socket)
            link.sendall(b'{"jsonrpc": "2.0", "id": 1, "method": "watch"}\n')
            link.recv(1)
            (reader := threading.Thread(target=drain, args=[link])).start()
            stack.callback(reader.join)
            stack.callback(link.shutdown, socket.SHUT_RDWR)
        return measured(rig, f"100 steps, {watchers} watchers", None, partial(rig.run, job(100)))


def run(api):
    with bench(api) as rig, editor(rig) as acp:
        rig.bystander = rig.run(job(1)).id
        rows = [turns(rig, acp, "One step", job(1)), turns(rig, acp, "100 steps", job(100))]
        rig.run(job(2, tool=("bash", {"command": "true"})))
        rows += [
            turns(rig, acp, f"{n} sandboxed commands", job(n + 1, tool=("bash", {"command": "true"}))) for n in (2, 20)
        ]
        rows += [row for steps in (100, 1_000) for row in long_chat(rig, acp, steps)]
        rows += [batch(rig, 100), batch(rig, 1_000), watched(rig, 5), watched(rig, 50)]
        rows += [row for part in (with_files, with_checks_and_jobs, with_setup, past_runs) for row in part(rig, acp)]
        for start, files in ((0, 10_000), (10_000, 100_000)):
            grow_workspace(rig, start, files)
            rows += in_workspace(rig, acp, files)
    table("Features, in ms", ["Job", *INTERFACES, "Slowest `agents` meanwhile"], rows)
