"""What the commands that open a tree share: the flags for its limits and grants, and connecting as the owner.

This loads no large library, so a refusal is quick.
"""

import argparse
import os
import threading
from contextlib import suppress

from fleetctl.exits import CommandError, UsageError
from fleetctl.term import screen
from fleetctl.term.parsing import Args, Parser, count, duration, memory, usd
from fleetd.protocol.errors import FleetError
from fleetd_client.errors import restart_advice
from fleetd_client.link import Link, with_local_defaults
from fleetd_client.wire import Json

LIMIT_FLAGS = {
    "fuel": ("--fuel", count(0), "N", "how many levels of workers may lie below the trunk"),
    "max_steps": ("--max-steps", count(1), "N", "model requests of one agent in a turn"),
    "max_concurrent": ("--max-concurrent", count(1), "N", "agents working at once"),
    "max_spawns": ("--max-spawns", count(0), "N", "workers started in a turn"),
    "max_tree_tokens": ("--max-tokens", count(1), "N", "tokens for the whole tree, such as 600k"),
    "max_tree_usd": ("--max-usd", usd, "USD", "dollars for the whole tree"),
    "ceiling": ("--ceiling", duration, "TIME", "how long a worker may live, such as 90m"),
    "max_memory": ("--max-memory", memory, "SIZE", "memory of all commands together, such as 4G"),
    "max_processes": ("--max-processes", count(1), "N", "processes of all commands together"),
}
_LIST_FLAGS = {
    "add_dirs": ("--add-dir", "DIR", "another folder that agents may read"),
    "pass_env": ("--env", "NAME[=VALUE]", "pass a variable to commands"),
    "hide": ("--hide", "GLOB", "files that no tool or command may read"),
    "protect": ("--protect", "PATH", "a path in the workspace that no agent may change"),
    "allow_hosts": ("--allow-host", "HOST", "let agents reach a host, *.DOMAIN, localhost:PORT or `packages`"),
}
_FOR_ANYONE = ("cwd", "name", "model", "role", "access", "worktree")
_FOR_THE_OWNER = (
    "worker_model", "effort", "plan", "allow_network", "allow_schedule", "allow_questions", "approvals", *_LIST_FLAGS,
)  # fmt: skip
EFFORTS = ("default", "low", "medium", "high", "xhigh", "max")


def add_limit_flags(parser: Parser) -> None:
    group = parser.add_argument_group("limits (`fleetctl limits` shows the defaults)")
    for key, (flag, parse, metavar, help) in LIMIT_FLAGS.items():
        group.add_argument(flag, dest=key, type=parse, metavar=metavar, help=help)


def add_tree_flags(parser: Parser, *, has_model: bool = True) -> None:
    """The limits, the workspace, the grants and the model. `tree_params` reads them."""
    add_limit_flags(parser)
    group = parser.add_argument_group("workspace and grants")
    group.add_argument("--name", help="a name to use in place of the id")
    parser.completed.append(
        group.add_argument("-C", "--cwd", metavar="DIR", help="the workspace (default: this folder)")
    )
    access = group.add_mutually_exclusive_group()
    access.add_argument("--access", choices=("read", "write"), help="whether agents may change files (default: write)")
    access.add_argument("--read-only", dest="access", action="store_const", const="read", help="--access read")
    if has_model:
        access.add_argument("--plan", action="store_true", help="be read-only until you approve a plan")
    group.add_argument("--worktree", action="store_true", help="work in a git worktree and branch of its own")
    for key, (flag, metavar, help) in _LIST_FLAGS.items():
        action = group.add_argument(flag, dest=key, action="append", metavar=metavar, help=help)
        if metavar in ("DIR", "GLOB", "PATH"):
            parser.completed.append(action)
    group.add_argument("--allow-network", action="store_true", help="let commands use the network without asking")
    group.add_argument("--allow-schedule", action="store_true", help="let agents set wakeups")
    group.add_argument(
        "--allow-questions", action=argparse.BooleanOptionalAction, help="let agents ask you, and wait for the answer"
    )
    group.add_argument("--approvals", choices=("ask", "deny"), help="deny refuses whatever would need you")
    group = parser.add_argument_group("model")
    group.add_argument("--model", help="a model, or a family such as opus (default: the config file's)")
    parser.set_defaults(role=None, plan=False)
    if has_model:
        group.add_argument("--role", help="a role from .claude/agents or .codex/agents")
    group.add_argument("--worker-model", metavar="MODEL", help="the model of every worker below the trunk")
    group.add_argument("--effort", choices=EFFORTS, help="how hard the model thinks")


def chosen_limits(args: Args) -> Json:
    return {key: value for key in LIMIT_FLAGS if (value := getattr(args, key)) is not None}


def given_flags(args: Args) -> list[str]:
    chosen = [_flag(key) for key in _FOR_ANYONE + _FOR_THE_OWNER if getattr(args, key) not in (None, False)]
    chosen += ["--no-allow-questions"] * (args.allow_questions is False)
    return chosen + [LIMIT_FLAGS[key][0] for key in chosen_limits(args)]


def tree_params(args: Args, link: Link, *, will_follow: bool = True, is_attended: bool = False) -> Json:
    """Params for `spawn` or `guest`, with the folder and the toolchain filled in. This starts the daemon.

    An older daemon may lack the methods for following a tree, so a command that will follow one refuses to open it.
    In a run that `is_attended`, such as a chat, agents may ask questions unless a flag says otherwise.
    """
    given = {key: value for key in _FOR_ANYONE + _FOR_THE_OWNER if (value := getattr(args, key)) not in (None, False)}
    limits = chosen_limits(args)
    if link.is_owner and args.allow_questions is not True and (is_attended or args.allow_questions is False):
        given["allow_questions"] = args.allow_questions is None and args.approvals != "deny"
    if "cwd" in given:
        given["cwd"] = os.path.expanduser(given["cwd"])
    if "add_dirs" in given:
        given["add_dirs"] = [os.path.abspath(os.path.expanduser(path)) for path in given["add_dirs"]]
    if "pass_env" in given:
        given["pass_env"] = dict(map(_variable, given["pass_env"]))
    if advice := restart_advice(link.status["version"]):
        if will_follow:
            raise CommandError(advice)
        screen.complain(advice)
    if link.is_owner:
        return with_local_defaults(given | {"limits": limits}, link.status)
    flags = [LIMIT_FLAGS[key][0] for key in limits] + [_flag(key) for key in _FOR_THE_OWNER if key in given]
    if flags:
        raise UsageError(f"only the owner can set {', '.join(flags)}: a child has its tree's limits and grants")
    return with_local_defaults(given, link.status)


def _flag(key: str) -> str:
    return _LIST_FLAGS[key][0] if key in _LIST_FLAGS else f"--{key.replace('_', '-')}"


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise UsageError(f"--env {name}: this terminal has no such variable. Export it, or write --env {name}=VALUE")
    return name, value if equals else os.environ[name]


def owners_link(command: str, instead: str = "`fleetctl spawn`") -> Link:
    link = Link()
    if not link.is_owner:
        raise UsageError(f"only the owner can use `{command}`, and this is an agent's socket. Use {instead}")
    return link


def terminal_link(command: str, instead: str) -> Link:
    if not (os.isatty(0) and screen.STDERR.can_redraw):
        raise UsageError(f"`{command}` needs a terminal. In a script or a pipe, use {instead}")
    return owners_link(command, instead)


def start_daemon_meanwhile() -> None:
    """Call this before a slow import, so that the daemon starts during it."""

    def start() -> None:
        # The first call that needs the daemon meets the same error, and reports it.
        with suppress(OSError, FleetError):
            Link().call("status")

    threading.Thread(target=start, daemon=True).start()
