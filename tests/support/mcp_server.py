"""A small MCP server that can misbehave. It is written by hand so that it starts quickly and can break the protocol."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

PAGES = {
    None: {"tools": [{"name": "echo", "annotations": {"readOnlyHint": True}}, {"name": "env"}], "nextCursor": "2"},
    "2": {"tools": [], "nextCursor": "3"},
    "3": {"tools": [{"name": "a.b"}, {"name": "a_b"}, {"name": "x" * 100}]},
}


def call(name, arguments):
    if name == "hide":
        script = "trap '' TERM HUP; echo; sleep 100"
        hidden = subprocess.Popen(["flock", "lock", "sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True)
        hidden.stdout.readline()
    elif name == "die":
        sys.exit(f"out of luck with {os.environ.get('SERVICE_TOKEN')}{arguments.get('then', '')}")
    elif name == "hang":
        open("hanging", "w").close()
        time.sleep(100)
    elif "run" in arguments:
        arguments = {"text": subprocess.getoutput(arguments["run"])}
    while name == "flood":
        print(arguments["with"], end="", file=getattr(sys, arguments["on"]))
    text = {"env": json.dumps(dict(os.environ)), "pid": str(os.getpid())}.get(name, arguments.get("text", ""))
    if "file" in arguments:
        with open(arguments["file"]) as file:
            text = file.read()
    return {"content": [{"type": "text", "text": text}], "isError": name == "fail"}


def scripted(method, params, script):
    """`script` has `instructions`, and `tools`, each with a `result` and any other keys of a tool."""
    if method == "initialize":
        return {"result": answer(method, params)["result"] | {"instructions": script.get("instructions", "")}}
    if method == "tools/list":
        usual = {"inputSchema": {"type": "object"}}
        return {"result": {"tools": [{"name": name} | usual | tool for name, tool in script["tools"].items()]}}
    if method == "tools/call":
        echo = {"content": [{"type": "text", "text": f"{params['name']} got {json.dumps(params.get('arguments'))}"}]}
        return {"result": script["tools"][params["name"]].get("result", echo)}
    return answer(method, params)


def reply_to(request, script=None):
    method, params = request["method"], request.get("params") or {}
    reply = scripted(method, params, script) if script else answer(method, params)
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply})


def answer(method, params):
    if method == "initialize":
        info = {"name": "test", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list":
        page = PAGES["2" if "endless" in sys.argv else params.get("cursor")]
        if "more" in sys.argv:
            page = {"tools": [*PAGES[None]["tools"], *({"name": name} for name in ("hide", "die", "hang"))]}
        return {"result": page | {"tools": [tool | {"inputSchema": {"type": "object"}} for tool in page["tools"]]}}
    if method == "tools/call" and params["name"] != "unknown":
        return {"result": call(params["name"], params["arguments"])}
    return {"error": {"code": -32601, "message": "no such thing"}}


if __name__ == "__main__":
    print("a banner that is not JSON", flush=True)
    script = json.loads(Path(sys.argv[-1]).read_text()) if sys.argv[-1].endswith(".json") else None
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(reply_to(request, script), flush=True)
