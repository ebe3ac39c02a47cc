import json
import random

from hypothesis import given
from hypothesis import strategies as st

from fleetd.protocol.errors import Code
from fleetd.rpc.framing import LineSplitter
from tests.support.scripts import by_name, held
from tests.support.waiting import deadline
from tests.support.wire import connect

ODD = [None, True, 0, -1, 1, 1.5, 1e308, 10**30, "", " ", "\0", "a\nb", "\ud800", "é" * 300, "/", "%", "'", "9" * 30]
ODD += [
    [],
    {},
    [[]],
    {"": None},
    {"$ref": "#"},
    {"fuel": 10**30},
    {"x": {"command": ""}},
    " - at `$.x[",
    "/" + "x" * 999,
]


@given(st.lists(st.sampled_from([b"\n", b"\r\n", b" ", b"a", b"\xc3", b"b\nc", b""])))
def test_lines_do_not_depend_on_how_the_stream_is_cut(chunks):
    lines = LineSplitter()
    found = [line for chunk in [*chunks, b"\n"] for line in lines.feed(chunk)]
    assert found == [line for line in b"".join(chunks).split(b"\n") if line.strip()]


def mangled(chance, line):
    at = chance.randrange(len(line))
    return line[:at] + chance.randbytes(chance.randrange(3)) + line[at + chance.randrange(4) :]


async def test_no_input_is_an_internal_error_or_disturbs_another_tree(fleet, model):
    chance = random.Random(2)
    model.script = by_name(bystander=[reply := held()])
    bystander = await fleet.spawn(name="bystander")
    guest = await fleet.call("guest", cwd=str(fleet.work), name="guest")
    await fleet.run(kind="chat", name="target")
    # The folder is filled in last, because the length of its path would change every later random choice.
    usual = {"id": "target", "prompt": "go", "text": "hi", "cwd": "<folder>", "allow": True}
    for socket, target in ((guest["socket"], "guest"), (fleet.socket, "target")):
        lines = []
        for method in (await fleet.call("rpc.discover", socket=socket))["methods"]:
            names = [param["name"] for param in method["params"]]
            valid = {name: value for name, value in (usual | {"id": target}).items() if name in names}
            for name in [*names, " - at `$.["] if method["name"] != "shutdown" else ():
                for odd in chance.sample(ODD, 12):
                    params = valid | ({"timeout": 0} if "timeout" in names else {}) | {name: odd}
                    if method["name"] != "wait" or params["timeout"] in (0, -1) or name != "timeout":
                        call = {"jsonrpc": "2.0", "id": 1, "method": method["name"], "params": params}
                        lines.append(json.dumps(call).encode())
        lines += [
            mangled(chance, line)
            for line in chance.sample(lines, 300)
            if b'"wait"' not in line and b'"lease"' not in line
        ]
        lines = [line.replace(b'"<folder>"', json.dumps(str(fleet.work)).encode()) for line in lines]
        answers = []
        async with connect(socket) as wire:
            watches = [line for line in lines if b'"watch"' in line or b'"stream"' in line]
            others = [line for line in lines if line not in watches]
            wire.writer.write(b"\n".join(others))
            wire.writer.write_eof()
            async with deadline("the daemon to answer every line and hang up"):
                answers += map(json.loads, (await wire.reader.read()).splitlines())
        for line in chance.sample([line for line in watches if b'"id": 1,' in line], 80):  # a notice gets no answer
            async with connect(socket) as wire:
                wire.writer.write(line + b"\n")
                answers.append(await wire.receive())
        assert len(answers) > len(lines) / 2
        assert [answer for answer in answers if answer.get("error", {}).get("code") == Code.INTERNAL] == []
    reply.until.set()
    assert (await fleet.wait(bystander))["result"] == "released"
