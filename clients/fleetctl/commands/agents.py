"""`fleetctl agents`, and `fleetctl runs`, which is short for `agents --all --trunks`."""

from __future__ import annotations

import os
import time
from itertools import islice
from typing import TYPE_CHECKING

from fleetctl.exits import Exit, UsageError
from fleetctl.term import layout, run_list, sanitise, screen, wording
from fleetctl.term.parsing import Args, Parser, Subcommand, count
from fleetctl.term.screen import DIM, STDERR, STDOUT
from fleetd.protocol.figures import dollars, format_duration
from fleetd_client.link import Link

if TYPE_CHECKING:
    from fleetd.protocol.agents import Agent
_HEADER = ("ID", "NAME", "STATE", "FUEL", "STEPS", "TOKENS", "COST", "AGE", "DOING")
_OF_RUNS = ("CHECK", "WHEN", "FOLDER", "TASK")
_FEWEST_RUNS = 5


class AgentsCommand(Subcommand):
    """List the live agents as a tree. Each row's spend includes the agents below it.

    With --all, it shows each one's date, folder, task and check.
    `fleetctl runs` is short for `fleetctl agents --all --trunks`.
    """

    examples = """
        fleetctl agents
        fleetctl agents --watch
        fleetctl agents --all --here
        fleetctl agents k3x9
        fleetctl agents --json | jq -r '.agents[].id'
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id("list this agent and all below it, ended or not", optional=True)
        parser.add_argument("-a", "--all", "--ended", dest="ended", action="store_true", help="include ended agents")
        parser.add_switch("--trunks", help="one row for each tree, newest first")
        form = parser.add_mutually_exclusive_group()
        form.add_argument("-q", "--quiet", action="store_true", help="print only the ids")
        form.add_argument(
            "-w", "--watch", action="store_true", help="show the live tree until Ctrl-C, and ask in place"
        )
        _add_filters(parser)

    def run(self, args: Args) -> Exit:
        ended = args.ended or args.id is not None or args.search is not None
        if not args.watch:
            return _list(args, args.id, ended=ended, trunks=args.trunks)
        if _is_filtered(args) or args.limit:
            raise UsageError("--watch takes no filter and no limit. Give it an ID to watch one tree.")
        import asyncio

        from fleetctl.progress.watch import AgentsWatch

        return asyncio.run(AgentsWatch(args.id, ended=ended, trunks=args.trunks, as_json=args.json).run())


class RunsCommand(Subcommand):
    """List runs and chats, newest first.

    Each has its time, folder, task, outcome, check and cost.
    A terminal shows as many as fit its window, and a pipe gets them all.
    """

    examples = """
        fleetctl runs
        fleetctl runs --here --limit 50
        fleetctl runs --search "connection pool"
        fleetctl runs --kind chat --json | jq -r '.agents[].task'
    """

    def declare(self, parser: Parser) -> None:
        _add_filters(parser)
        parser.add_switch("-q", "--quiet", help="print only the ids")

    def run(self, args: Args) -> Exit:
        return _list(args, None, ended=True, trunks=True)


def _add_filters(parser: Parser) -> None:
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--folder", metavar="DIR", help="only runs started in this folder or below it")
    place.add_argument("--here", dest="folder", action="store_const", const=".", help="the same as --folder .")
    parser.add_argument("-s", "--search", metavar="TEXT", help="only where a prompt, message or answer has this text")
    parser.add_argument("--kind", choices=("worker", "chat", "guest"), help="only agents of this kind")
    parser.add_argument("-n", "--limit", type=count(1), metavar="N", help="list at most this many")


def _is_filtered(args: Args) -> bool:
    return (args.folder, args.search, args.kind) != (None, None, None)


def _list(args: Args, id: str | None, *, ended: bool, trunks: bool) -> Exit:
    if args.search is not None and not args.search.strip():
        raise UsageError("--search needs some text to look for.")
    window = None if args.json or args.quiet else STDOUT.size
    limit = args.limit
    if limit is None and window and trunks and ended:
        each = run_list.rows_per_run(window.columns, with_matches=bool(args.search))
        limit = max((window.lines - 4) // each, _FEWEST_RUNS)
    folder = None if args.folder is None else os.path.join(os.getcwd(), os.path.expanduser(args.folder))
    filters = {"folder": folder, "search": args.search, "kind": args.kind, "page_size": limit and limit + 1}
    found = list(islice(Link().agents(id=id, ended=ended, trunks=trunks, **filters), limit and limit + 1))
    agents = found[:limit]
    if args.json:
        screen.out_json({"agents": agents, "cursor": None})
    elif args.quiet:
        STDOUT.write_rows([agent.id for agent in agents])
    elif not agents:
        screen.err(_why_empty(args, folder, ended=ended))
    else:
        by_id = {agent.id: agent for agent in agents}
        listed = [(by_id[id], branches) for id, branches in layout.as_tree({each.id: each.parent for each in agents})]
        as_runs = ended and (trunks or id is None or args.search is not None)
        if as_runs and window:
            STDOUT.write_rows(run_list.run_rows(listed, STDOUT, window.columns, time.time()))
        else:
            STDOUT.write_rows(_table(listed, as_runs=as_runs))
        if len(found) > len(agents) and window:
            screen.err(STDERR.dim(f"There are more: add --limit {10 * len(agents)}."))
    return Exit.DONE


def _why_empty(args: Args, folder: str | None, *, ended: bool) -> str:
    if folder and not os.path.isdir(folder):
        return f"Nothing matches, and there is no folder {sanitise.exact(args.folder)}."
    if not ended:
        return f"No live agents{' match' * _is_filtered(args)}. Add --all for those that have ended."
    return "Nothing matches." if _is_filtered(args) else "No agents yet."


def _table(listed: list[tuple[Agent, str]], *, as_runs: bool) -> list[str]:
    """A pipe has room for a run's columns beside an agent's."""
    header = (*_HEADER[:-1], *_OF_RUNS, _HEADER[-1]) if as_runs else _HEADER
    rows = [_row(agent, branches, as_run=as_runs) for agent, branches in listed]
    spare = ("AGE", "FUEL", "TOKENS", "STEPS", "DOING")
    first, *lines = layout.table(header, rows, right=_HEADER[3:8], spare=spare, flexible="NAME").split("\n")
    shown = [first]
    for line, (agent, _) in zip(lines, listed, strict=True):
        shown += [line, run_list.match_row(agent, agent.match, STDOUT, None)] if agent.match else [line]
    return shown


def _row(agent: Agent, branches: str, *, as_run: bool) -> list[layout.Cell]:
    spent = agent.subtree_spent
    doing = agent.error or agent.action or ""
    if agent.state == "paused":
        doing = wording.resume_command(agent.tree, agent.pause) if agent.parent is None else ""
    kind = "" if agent.kind == "worker" else f" ({agent.kind})"
    row: list[layout.Cell] = [
        agent.id,
        branches + sanitise.one_line(agent.name) + kind,
        wording.state(agent),
        str(agent.fuel),
        str(agent.steps),
        f"{spent.tokens:,}",
        dollars(spent.usd) if spent.usd else "-",
        format_duration(max(round(time.time() - agent.created), 0)),
    ]
    if as_run:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(agent.created))
        row += [run_list.check(agent), started, run_list.folder(agent), sanitise.one_line(agent.task or "")]
    return [*row, (sanitise.one_line(doing[:200]), DIM)]
