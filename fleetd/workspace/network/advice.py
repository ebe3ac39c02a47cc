"""Telling an agent which of a command's connections failed, and what to ask for."""

import json
import re
from collections.abc import Collection

from fleetd.workspace.network.routes import Refused, Unreachable
from fleetd.workspace.results import ToolResult

# The proxy never hears of these failures, so they are recognised by what programs print.
_REFUSAL = re.compile(r"(?i)refused|(?:failed to|could ?n[o']t|can't) connect")
_LOCAL_PORT = re.compile(r"""(?:localhost|127\.0\.0\.1|::1)['"\])]*(?::|,? port[ =]|, )([0-9]{2,5})\b""")
_OFFLINE_MODE = re.compile(r"ENOTCACHED|ERR_PNPM_NO_OFFLINE|[Nn]etwork (?:was|connectivity is) disabled|--offline\b")
_NO_PROXY = re.compile(
    r"(?i)could not (?:resolve|translate) host|failure in name resolution|network is unreachable|EAI_AGAIN|ENETUNREACH"
    r"|UnknownHostException"
)
_TAIL_CHARS = 8_000


def about(result: ToolResult, problems: Collection[Refused | Unreachable], forwarded: Collection[int]) -> list[str]:
    """The notes for a command's result. `forwarded` are the owner's ports that its sandbox has."""
    return _about_problems(problems) or (_about_output(result.text, forwarded) if result.is_error else [])


def _about_problems(failed: Collection[Refused | Unreachable]) -> list[str]:
    notes = [str(problem) for problem in failed if isinstance(problem, Unreachable)]
    if refused := [problem for problem in failed if isinstance(problem, Refused)]:
        entries = list(dict.fromkeys(problem.entry for problem in refused))
        notes.append(f"refused: {'; '.join(map(str, refused))}. If the task needs that, {_ask(entries)}")
    return notes


def _about_output(output: str, forwarded: Collection[int]) -> list[str]:
    """For a command that failed, though the proxy refused nothing."""
    tail = output[-_TAIL_CHARS:]
    ports = {int(port) for port in _LOCAL_PORT.findall(tail)}.difference(forwarded) if _REFUSAL.search(tail) else ()
    if hosts := [f"localhost:{port}" for port in sorted(ports)[:5] if 0 < port < 65536]:
        return [f"localhost here is your own, and not the owner's. If you need the owner's server, {_ask(hosts)}"]
    if _OFFLINE_MODE.search(tail):
        return [f"package tools are offline until their registries are allowed. To download, {_ask(['packages'])}"]
    if _NO_PROXY.search(tail):
        return [
            "only allowed `hosts` can be reached, and only through $https_proxy. "
            "A program that cannot use a proxy needs `network`"
        ]
    return []


def _ask(entries: list[str]) -> str:
    return f"call bash with hosts: {json.dumps(entries)} and a reason"
