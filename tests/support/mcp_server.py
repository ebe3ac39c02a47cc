"""A small MCP server that can misbehave. It is written by hand so that it starts quickly and can break the protocol."""

import json
import os
import subprocess
import sys
import time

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
    while name == "flood":
        print(arguments["with"], end="", file=getattr(sys, arguments["on"]))
    text = {"env": json.dumps(dict(os.environ)), "pid": str(os.getpid())}.get(name, arguments.get("text", ""))
    if "file" in arguments:
        with open(arguments["file"]) as file:
            text = file.read()
    return {"content": [{"type": "text", "text": text}], "isError": name == "fail"}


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
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params") or {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
