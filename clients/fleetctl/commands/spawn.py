"""Commands that start a run, and wait for its result."""

import os
import signal
import threading
import time
from contextlib import suppress

from fleetctl.exits import Exit, UsageError, status_of_agent
from fleetctl.session import tree_flags
from fleetctl.term import attachments, inputs, report, screen, wording
from fleetctl.term.parsing import Args, Parser, Subcommand, count, duration
from fleetd.protocol.errors import FleetError
from fleetd_client.link import Link

_FINISHING = ("until", "check_timeout", "merge", "commit", "attempts", "escalate")


class SpawnCommand(Subcommand):
    """Give a task to a new tree of agents, and stay with it.

    Progress goes to stderr, and the result alone to stdout. Ctrl-C cancels the
    tree, and closing the terminal leaves it running. Piped input is added to the
    prompt, and @path in PROMPT attaches that file.
    """

    examples = """
        fleetctl spawn --until "make test" --protect tests "Make the failing tests pass"
        fleetctl spawn --until "make test" --attempts 3 --escalate "Fix the flaky upload"
        fleetctl spawn --each backlog.txt --until "make test" --commit -d "{}"
        fleetctl spawn --plan --until "make test" "Move the settings to TOML"
        git diff | fleetctl spawn --read-only "Review this change"
        fleetctl spawn --max-usd 2 --timeout 20m --file task.md
        fleetctl spawn --file mockup.png "Make @src/login.css match this"
        fleetctl spawn --schema bugs.json "List the bugs" | jq .
        fleetctl spawn --each files.txt "Review {}" > reviews.jsonl
        id=$(fleetctl spawn -d --worktree "Upgrade the dependencies")
    """

    def declare(self, parser: Parser) -> None:
        parser.usage = "%(prog)s [options] [PROMPT]"
        parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="the task, or - to read it from stdin")
        parser.add_files("add a text file to the task, or attach an image or a PDF")
        parser.add_switch("-n", "--no-stdin", help="leave stdin alone, as in a `while read` loop")
        parser.add_switch("-d", "--detach", help="print the id and return")
        parser.add_file("--schema", help="a JSON Schema for the result, in a file or in place")
        parser.add_argument(
            "--timeout", type=duration, metavar="TIME", help="cancel the tree after this long, and exit 124"
        )
        parser.add_file("--each", help="one worker for each line, which replaces {} in the prompt")
        parser.add_switch("--fresh", help="with --each: start over, and do not go on from a stop")
        parser.add_key()
        group = parser.add_argument_group("finishing")
        group.add_argument("--until", metavar="COMMAND", help="be done only when this command passes")
        group.add_argument("--check-timeout", type=duration, metavar="TIME", help="how long it may take (default: 30m)")
        group.add_argument("--merge", action="store_true", help="work in a worktree, and merge what passes")
        group.add_argument("--commit", action="store_true", help="--merge, with one commit for each merge")
        group.add_argument("--attempts", type=count(1), metavar="N", help="try N times, and merge the first to pass")
        group.add_argument("--escalate", action="store_true", help="make the attempts in turn, from low effort upward")
        tree_flags.add_tree_flags(parser)

    def run(self, args: Args) -> Exit:
        _check(args)
        schema = {} if args.schema is None else {"schema": inputs.schema(args.schema)}
        lines = None if args.each is None else inputs.lines(args.each)
        attached = [file for file in args.file if attachments.is_image_or_pdf(file)]
        texts = [file for file in args.file if file not in attached]
        prompt = inputs.prompt(args.prompt, texts, use_stdin=not args.no_stdin and "-" not in (args.each, args.schema))
        if lines is not None and "{}" not in prompt:
            raise UsageError('with --each, the prompt needs {} where each line goes, as in "Review {}"')
        link = Link()
        params = tree_flags.tree_params(args, link, will_follow=not args.detach) | schema
        params |= {key: value for key in _FINISHING if (value := getattr(args, key)) not in (None, False)}
        if not link.is_owner and args.attempts:
            raise UsageError("only the owner can set --attempts: spawn a worker for each way to try")
        if lines is not None:
            from fleetctl.batch.run import spawn_each

            return spawn_each(link, args, prompt, lines, params, attached)
        params |= {"prompt": prompt, "key": args.key}
        params |= attachments.given(link, attached, args.prompt or "", str(params.get("cwd", "")))
        if args.detach:
            agent = link.read("spawn", **params)
            report.opened(link, agent)
            screen.out_result(args, agent, agent.id)
            return Exit.DONE
        # The tree starts first, because the modules that show it take a while to load.
        began, signals = time.monotonic(), _hold_signals()
        spawned = link.call("spawn", **params)
        from fleetctl.progress.run import follow_spawned

        return follow_spawned(link, spawned, args, began, signals)


def _hold_signals() -> list[int]:
    """From now on, Ctrl-C and SIGTERM are only added to the list. A second Ctrl-C ends the program."""
    held: list[int] = []

    def hold(number: int, _frame: object) -> None:
        if held and number == signal.SIGINT:
            raise KeyboardInterrupt
        held.append(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, hold)
    return held


def _check(args: Args) -> None:
    if args.detach and args.timeout is not None:
        raise UsageError("--timeout needs an attached run: with -d, use --ceiling")
    if args.timeout == 0:
        raise UsageError("--timeout 0 would cancel the run as it starts: leave it out to have no timeout")
    if args.fresh and args.each is None:
        raise UsageError("--fresh goes with --each")
    if "{}" in (args.each or "") and not os.path.exists(args.each):
        raise UsageError('--each takes the list first, as in --each files.txt "Review {}"')
    if args.attempts and args.each is not None:
        raise UsageError("--attempts does not go with --each: run the batch again to try its failed lines once more")
    if args.plan and args.each is not None:
        raise UsageError("--plan does not go with --each: try one line with --plan, and put what you learn in the task")
    if args.key is not None and args.each is not None:
        raise UsageError("--each takes no --key: running a batch again already goes on where it stopped")
    if [args.prompt, *args.file, args.each, args.schema].count("-") > 1:
        raise UsageError("only one of the prompt, --each and --schema can come from stdin")


_LOOK_SECONDS = 1.0


class WaitCommand(Subcommand):
    """Wait until an agent ends, pauses or goes idle, and print its result.

    The exit status tells the outcome. Ctrl-C and --timeout leave the agent running.
    A card that needs your answer meanwhile is shown on stderr.
    """

    examples = """
        fleetctl wait k3x9
        fleetctl wait nightly --timeout 10m --json | jq .subtree_spent
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()
        parser.add_argument("--timeout", type=duration, metavar="TIME", help="give up after this long, and exit 124")

    def run(self, args: Args) -> Exit:
        over = threading.Event()
        watcher = threading.Thread(target=_show_cards, args=(args.id, over), daemon=True)
        watcher.start()
        try:
            agent = Link().read("wait", id=args.id, timeout=args.timeout)
        finally:
            over.set()
            watcher.join(_LOOK_SECONDS)
        status = status_of_agent(agent)
        if status is Exit.TIMED_OUT:
            screen.err(f"timed out: {wording.who(agent)} has not finished ({wording.state(agent)[0]})")
        if args.json or status is not Exit.TIMED_OUT:
            report.result(agent, as_json=args.json)
        report.cause(agent)
        if status is not Exit.TIMED_OUT:
            report.verdict(Link(), agent)
        return status


def _show_cards(id: str, over: threading.Event) -> None:
    """Print each new card, or the person and the agent would both wait without knowing. Only the owner sees cards."""
    link, seen = Link(start=False, patience=0), set[str]()
    with suppress(FleetError):
        while not over.wait(_LOOK_SECONDS):
            with suppress(OSError):  # The wait itself deals with a daemon that has gone away.
                if fresh := [card for card in link.read("approvals").approvals if card.id not in seen]:
                    from fleetctl.term import cards

                    below = {agent.id for agent in link.agents(id=id)}
                    for card in fresh:
                        seen.add(card.id)
                        if card.agent in below:
                            screen.err(cards.card_with_advice(card, screen.STDERR))
