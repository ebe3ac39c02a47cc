"""The table of commands.

A command is a line here and a module of the same name in this folder, which is imported only when it is needed. The
module has `declare(parser)`, `run(args) -> Exit` and `EXAMPLES`, and its docstring is its description in `--help`.
"""

from importlib import import_module
from typing import Protocol, cast

from fleetctl.exits import Exit
from fleetctl.term.parsing import Args, Parser

GROUPS = {
    "Run agents": {
        "spawn": "Give a task to a new tree of agents",
        "chat": "Talk with an agent",
        "attach": "Return to any agent",
        "wait": "Wait for an agent, and print its result",
        "message": "Write to an agent, or revive one that has ended",
        "resume": "Top up a paused tree",
        "cancel": "Stop an agent and all below it",
        "interrupt": "Stop a chat's turn",
        "branch": "Fork a conversation into a new chat",
        "compact": "Replace a conversation by a summary of it",
    },
    "See what they do": {
        "agents": "List agents as a tree",
        "log": "Show an agent's conversation",
        "watch": "Print events as they happen",
        "limits": "Show the most that a run can use",
        "usage": "Show what was spent",
    },
    "Review their work": {
        "approvals": "List the commands that wait for you",
        "approve": "Allow or refuse one of them",
        "diff": "Show what a run changed",
        "undo": "Put back what a run changed",
    },
    "Connect programs": {
        "acp": "Serve an editor over the Agent Client Protocol",
        "mcp": "Let another agent delegate to fleetd over MCP",
        "guest": "Open a tree for a program to drive",
        "inbox": "Take a guest's mail",
        "discover": "List the methods of the socket",
    },
    "Set up and maintain": {
        "demo": "Show the seatbelts at work, with no key",
        "login": "Store your API key",
        "service": "Install fleetd as a systemd user service",
        "doctor": "Check the set-up, and say how to fix it",
        "status": "Show whether the daemon runs",
        "stop": "Stop the daemon",
        "restart": "Restart the daemon",
        "prune": "Forget old trees",
        "completions": "Print the completion script for a shell",
    },
}
COMMANDS = {name: summary for group in GROUPS.values() for name, summary in group.items()}

ALIASES = {"agent_cancel": "cancel", "rpc.discover": "discover", "shutdown": "stop", "ls": "agents", "logs": "log"}
# What other tools call the same thing. These are suggested, never run.
SYNONYMS = {"run": "spawn", "start": "spawn", "add": "spawn", "kill": "cancel", "list": "agents", "ps": "agents",
            "tree": "agents", "send": "message", "cost": "usage", "deny": "approve", "auth": "login"}  # fmt: skip


class CommandModule(Protocol):
    EXAMPLES: str

    def declare(self, parser: Parser) -> None: ...
    def run(self, args: Args) -> Exit: ...


def load(name: str, parser: Parser) -> CommandModule:
    """Import a command, and let it declare its arguments."""
    module = import_module(f"fleetctl.commands.{name}")
    command = cast(CommandModule, module)
    parser.description = module.__doc__
    parser.epilog = "examples:\n" + "\n".join(f"  {line}" for line in command.EXAMPLES.splitlines())
    command.declare(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return command
