"""A whole step, with its tool, the sandbox, the journal and undo, beside Claude Code and the bare tools.

A runner's time for a step lasts from the last byte of the model's response to the last byte of its next request.
"""

import asyncio
import json
import os
import random
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from threading import Thread
from types import SimpleNamespace

import uvloop
from aiohttp import web

from fleetd_scripted import events
from fleetd_scripted.models import capabilities_of
from fleetd_scripted.script import BilledTokens, blocks_of, text_of
from tests.benchmarks.profile import reading
from tests.benchmarks.rig import REPO, bench, table

FILES, ROUNDS, LAUNCHES, FIRST_READS = 2_400, 3, 7, 4
MIX = {"bash": 33, "read": 27, "edit": 23, "grep": 14, "glob": 2}
"""The calls in one run, in the shares that they have in public Claude Code sessions."""
COMMANDS = ["echo {word}", "ls {folder} | head -5", "wc -l {file}", "head -3 {file} && echo {word}", "test -f {file}"]
PACKAGES = ["anthropic", "pydantic", "rich", "prompt_toolkit", "pygments", "aiohttp", "mcp", "hypothesis", "pip"]
CLAUDE_SETTINGS = {"sandbox": {"enabled": True, "autoAllowBashIfSandboxed": True, "failIfUnavailable": True}}


def make_repository(work):
    """Real source files, from the packages that are installed."""
    site = Path(sysconfig.get_path("purelib"))
    files = [path.relative_to(site) for name in PACKAGES for path in sorted((site / name).rglob("*.py"))]
    files = random.Random(0).sample(files, FILES)
    for file in files:
        (work / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(site / file, work / file)
    for command in ("init -q", "add -A", "-c user.name=Bench -c user.email=bench@example.com commit -qm Start"):
        subprocess.run(["git", *command.split()], cwd=work, check=True)
    return [work / file for file in files]


def calls_for(files, dice):
    """Each call is a tool, its input, and a text that its result must hold. A file is read before it is edited."""
    names = {file: found for file in files if len(found := _unique_names(file)) >= 6}
    unread, editable, calls = dice.sample(list(names), len(names)), [], []
    kinds = [kind for kind, count in MIX.items() for _ in range(count - FIRST_READS * (kind == "read"))]
    for kind in ["read"] * FIRST_READS + dice.sample(kinds, len(kinds)):
        file, word = editable.pop(dice.randrange(len(editable))) if kind == "edit" else (unread.pop(), None)
        word = word or dice.choice(names[file])
        if kind == "bash":
            command = dice.choice(COMMANDS).format(word=word, file=file, folder=file.parent) + "; echo ran-$((6*7))"
            calls.append((kind, {"command": command, "description": "Look at a file"}, "ran-42"))
        elif kind == "read":
            editable += ((file, name) for name in names[file])
            calls.append((kind, {"file_path": str(file)}, word))
        elif kind == "edit":
            calls.append((kind, {"file_path": str(file), "old_string": word, "new_string": f"{word}2"}, ""))
        elif kind == "grep":
            calls.append((kind, {"pattern": f"(def|class) {word}", "output_mode": "content", "-n": True}, word))
        else:
            calls.append((kind, {"pattern": f"**/{file.name}"}, file.name))
    return calls


def _unique_names(file):
    text = file.read_text()
    names = re.findall(r"(?:def|class) (\w{6,})", text) if len(text) < 30_000 else []
    return [name for name in names if text.count(name) == 1]


def bare(work, calls):
    """The same calls, with nothing around them."""
    times = []
    for kind, input, _ in calls:
        start = time.perf_counter()
        if kind in ("read", "edit"):
            text = Path(input["file_path"]).read_text()
            if kind == "edit":
                Path(input["file_path"]).write_text(text.replace(input["old_string"], input["new_string"]))
        else:
            search = ["rg", "-n", "-e"] if kind == "grep" else ["rg", "--files", "-g"]
            argv = ["bash", "-c", input["command"]] if kind == "bash" else [*search, input["pattern"], "."]
            subprocess.run(argv, cwd=work, capture_output=True, check=True)
        times.append(time.perf_counter() - start)
    return times


class TimedModel:
    """It answers at once with the next of `calls`, and notes when each request arrives and each response has gone."""

    def __init__(self):
        self.begin([])

    def begin(self, calls):
        self.calls, self.arrived, self.answered, self.last = calls, [], [], None

    def times(self):
        results = [block for message in self.last["messages"] for block in blocks_of(message)]
        results = [block for block in results if block["type"] == "tool_result"]
        assert len(results) == len(self.calls), f"only {len(results)} of {len(self.calls)} calls have a result"
        for result, (kind, input, expected) in zip(results, self.calls, strict=True):
            assert not result.get("is_error"), (kind, input, result)
            assert expected in text_of(result), (kind, input, result)
        return [later - earlier for earlier, later in zip(self.answered, self.arrived[1:], strict=False)]

    async def describe(self, http):
        name = http.match_info["name"]
        limits = {"max_input_tokens": 1_000_000, "max_tokens": 128_000, "capabilities": capabilities_of(name)}
        return web.json_response({"type": "model", "id": name, **limits})

    async def messages(self, http):
        data, now = await http.read(), time.perf_counter()
        body, step = json.loads(data), len(self.arrived)
        tools = {tool["name"].lower(): tool["name"] for tool in body.get("tools", [])}
        block = {"type": "text", "text": "Done."}
        if is_step := "bash" in tools:
            self.arrived.append(now)
            self.last = body
            if step < len(self.calls):
                kind, input, _ = self.calls[step]
                block = {"type": "tool_use", "id": f"toolu_{os.urandom(8).hex()}", "name": tools[kind], "input": input}
        bill, stop = BilledTokens(input=100, output=50), "end_turn" if block["type"] == "text" else "tool_use"
        frames = [events.opening(body["model"], bill), *events.content([block], 24), *events.closing(stop, bill)]
        response = web.Response(body=b"".join(frames), content_type="text/event-stream")
        await response.prepare(http)
        if is_step:
            self.answered.append(time.perf_counter())
        await response.write_eof()
        return response

    @contextmanager
    def serving(self):
        app, loop = web.Application(client_max_size=32 << 20), uvloop.new_event_loop()
        app.add_routes([web.post("/v1/messages", self.messages), web.get("/v1/models/{name}", self.describe)])
        runner = web.AppRunner(app, access_log=None)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
        Thread(target=loop.run_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{runner.addresses[0][1]}")
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()


def fleetd(rig):
    rig.fleetctl("spawn", "--max-steps", 1000, "--max-tokens", 10**8, "--max-usd", 10**4, "Do the job.")


def claude_code(rig):
    (program,) = (REPO / ".cache/bench/claude-code").glob("lib/*/site-packages/claude_agent_sdk/_bundled/claude")
    argv = [program, "--print", "Do the job.", "--permission-mode", "acceptEdits", "--model", "claude-sonnet-5-6"]
    argv += ["--tools", "Bash,Read,Edit,Write,Grep,Glob", "--settings", json.dumps(CLAUDE_SETTINGS)]
    env = rig.env | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    done = subprocess.run(
        argv, cwd=rig.work, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stdout + done.stderr


RUNNERS = {"Claude Code": claude_code, "fleetd": fleetd}


def steps(rig, model, runner, calls):
    model.begin(calls)
    runner(rig)
    return model.times()


def launch(rig, model, runner):
    """From starting the program until the result of its first command reaches the model."""
    start = time.perf_counter()
    steps(rig, model, runner, [("bash", {"command": "echo ran-$((6*7))"}, "ran-42")])
    return model.arrived[1] - start


def profile(rig, model, calls):
    """The milliseconds that each part adds to the mean step."""
    rig.kill()
    rig.start([sys.executable, "-m", "tests.benchmarks.stopwatches"], cwd=REPO, stdout=subprocess.PIPE)
    launch(rig, model, fleetd)
    before, total = reading(rig), sum(steps(rig, model, fleetd, calls))
    spent = {part: seconds - before[part] for part, seconds in reading(rig).items()}
    spent["The loop: HTTP, the stream, the wallet and the rest"] = total - sum(spent.values())
    return [[part, f"{1000 * seconds / len(calls):.1f}"] for part, seconds in spent.items()]


def run(_api):
    model, times, kinds = TimedModel(), {name: [] for name in ("The bare tools", *RUNNERS)}, []
    with model.serving() as api, bench(api) as rig:
        files = make_repository(rig.work)
        rounds = [[launch(rig, model, runner) for runner in RUNNERS.values()] for _ in range(LAUNCHES)]
        launches = dict(zip(RUNNERS, (1000 * median(each) for each in zip(*rounds, strict=True)), strict=True))
        for seed in range(ROUNDS):
            calls = calls_for(files, random.Random(seed))
            kinds += (kind for kind, _, _ in calls)
            for name, taken in times.items():
                taken += steps(rig, model, RUNNERS[name], calls) if name in RUNNERS else bare(rig.work, calls)
                subprocess.run(["git", "reset", "-q", "--hard"], cwd=rig.work, check=True)
        parts = profile(rig, model, calls)
    means = {name: 1000 * mean(taken) for name, taken in times.items()}
    rows = []
    for name, taken in times.items():
        by_kind = [1000 * mean(t for t, each in zip(taken, kinds, strict=True) if each == kind) for kind in MIX]
        started = f"{launches[name]:.0f}" if name in launches else ""
        rows.append([name, *(f"{figure:.1f}" for figure in (means[name], *by_kind)), started])
    table("A whole step, in ms", ["Runner", "Mean step", *MIX, "Launch to first command done"], rows)
    ratios = [
        ["Mean step, of Claude Code's", f"1/{means['Claude Code'] / means['fleetd']:.1f}", "1/5"],
        ["Mean step, of the bare tools'", f"{means['fleetd'] / means['The bare tools']:.1f}", "3"],
        ["Launch, of Claude Code's", f"1/{launches['Claude Code'] / launches['fleetd']:.1f}", "1/2"],
    ]
    table("A whole step, as ratios", ["Measure", "Ratio", "Target"], ratios)
    table("Where fleetd's mean step goes", ["Part", "ms"], parts)
