"""The table of commands.

Each line has a command's name, the module in this folder that holds it, and its summary. The command `cancel` is the
class `CancelCommand` there. A module is imported only when one of its commands runs, so keep slow imports out of it.
"""

from importlib import import_module

from fleetctl.term.parsing import Parser, Subcommand

GROUPS = {
    "Run agents": {
        "spawn": ("spawn", "Give a task to a new tree of agents"),
        "chat": ("chat", "Talk with an agent"),
        "attach": ("chat", "Return to any agent"),
        "wait": ("spawn", "Wait for an agent, and print its result"),
        "message": ("control", "Write to an agent, or revive one that has ended"),
        "configure": ("configure", "Change an agent's access, model or effort"),
        "resume": ("control", "Top up a paused tree"),
        "cancel": ("control", "Stop an agent and all below it"),
        "interrupt": ("control", "Stop a chat's turn"),
        "branch": ("control", "Fork a conversation into a new chat"),
        "compact": ("control", "Replace a conversation by a summary of it"),
    },
    "See what they do": {
        "agents": ("agents", "List agents as a tree"),
        "runs": ("agents", "List past runs, by folder or by what was said"),
        "log": ("log", "Show an agent's conversation"),
        "watch": ("log", "Print events as they happen"),
        "limits": ("spending", "Show the most that a run can use"),
        "models": ("configure", "List the models to choose from"),
        "usage": ("spending", "Show what was spent"),
    },
    "Review their work": {
        "approvals": ("control", "List the commands, questions and plans that wait"),
        "approve": ("control", "Allow, answer or refuse one of them"),
        "summary": ("changes", "Show what passed, what was merged and what failed"),
        "diff": ("changes", "Show what a run changed"),
        "undo": ("changes", "Put back what a run changed"),
        "merge": ("changes", "Merge a worktree into its folder"),
        "discard": ("changes", "Remove a worktree"),
    },
    "Connect programs": {
        "acp": ("bridges", "Serve an editor over the Agent Client Protocol"),
        "mcp": ("bridges", "Let another agent delegate to fleetd over MCP"),
        "guest": ("guests", "Open a tree for a program to drive"),
        "inbox": ("guests", "Take a guest's mail"),
        "discover": ("guests", "List the methods of the socket"),
    },
    "Set up and maintain": {
        "demo": ("first_steps", "Show the seatbelts at work, with no key"),
        "login": ("login", "Store your API key"),
        "service": ("daemon", "Install fleetd as a systemd user service"),
        "doctor": ("daemon", "Check the set-up, and say how to fix it"),
        "status": ("daemon", "Show whether the daemon runs"),
        "stop": ("daemon", "Stop the daemon"),
        "restart": ("daemon", "Restart the daemon"),
        "prune": ("log", "Forget old trees"),
        "completions": ("completions", "Print the completion script for a shell"),
    },
}
COMMANDS = {name: line for group in GROUPS.values() for name, line in group.items()}

ALIASES = {"agent_cancel": "cancel", "rpc.discover": "discover", "shutdown": "stop", "ls": "agents", "logs": "log"}
# What other tools call the same thing. These are suggested, never run.
SYNONYMS = {"run": "spawn", "start": "spawn", "add": "spawn", "kill": "cancel", "list": "agents", "ps": "agents",
            "tree": "agents", "send": "message", "cost": "usage", "deny": "approve", "auth": "login",
            "answer": "approve", "history": "runs", "search": "runs", "sessions": "runs"}  # fmt: skip


def load(name: str, parser: Parser) -> Subcommand:
    """Import a command, and let it declare its arguments."""
    module = import_module(f"{__name__}.{COMMANDS[name][0]}")
    command: Subcommand = getattr(module, f"{name.capitalize()}Command")()
    parser.description = (command.__doc__ or "").replace("\n    ", "\n")
    parser.epilog = "\n  ".join(["examples:", *map(str.strip, command.examples.strip().splitlines())])
    command.declare(parser)
    parser.add_switch("--json", help="print the result as JSON")
    return command
