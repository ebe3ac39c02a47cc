"""`fleetctl agents`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from fleetctl.exits import Exit
from fleetctl.term import layout, sanitise, screen, wording
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetctl.term.screen import DIM
from fleetd.protocol.figures import dollars, format_duration
from fleetd_client.link import Link

if TYPE_CHECKING:
    from fleetd.protocol.agents import Agent
_HEADER = ("ID", "NAME", "STATE", "FUEL", "STEPS", "TOKENS", "COST", "AGE", "DOING")


class AgentsCommand(Subcommand):
    """List the live agents as a tree. Each row's spend includes the agents below it."""

    examples = """
        fleetctl agents
        fleetctl agents --watch
        fleetctl agents --all --trunks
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

    def run(self, args: Args) -> Exit:
        ended = args.ended or args.id is not None
        if args.watch:
            import asyncio

            from fleetctl.progress.watch import AgentsWatch

            return asyncio.run(AgentsWatch(args.id, ended=ended, trunks=args.trunks, as_json=args.json).run())
        agents = list(Link().agents(id=args.id, ended=ended, trunks=args.trunks))
        if args.json:
            screen.out_json({"agents": agents, "cursor": None})
        elif not agents:
            if not args.quiet:
                screen.err("No agents yet." if args.ended else "No live agents. Add --all for those that have ended.")
        elif args.quiet:
            screen.out("\n".join(agent.id for agent in agents))
        else:
            by_id = {agent.id: agent for agent in agents}
            order = layout.as_tree({agent.id: agent.parent for agent in agents})
            rows = [_row(by_id[id], branches) for id, branches in order]
            spare = ("AGE", "FUEL", "TOKENS", "STEPS", "DOING")
            screen.out(layout.table(_HEADER, rows, right=_HEADER[3:8], spare=spare, flexible="NAME"))
        return Exit.DONE


def _row(agent: Agent, branches: str) -> list[layout.Cell]:
    spent = agent.subtree_spent
    doing = agent.error or agent.action or ""
    if agent.state == "paused":
        doing = wording.resume_command(agent.tree, agent.pause) if agent.parent is None else ""
    kind = "" if agent.kind == "worker" else f" ({agent.kind})"
    return [
        agent.id,
        branches + sanitise.one_line(agent.name) + kind,
        wording.state(agent),
        str(agent.fuel),
        str(agent.steps),
        f"{spent.tokens:,}",
        dollars(spent.usd) if spent.usd else "-",
        format_duration(max(round(time.time() - agent.created), 0)),
        (sanitise.one_line(doing[:200]), DIM),
    ]
