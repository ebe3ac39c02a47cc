"""`fleetctl spawn`."""

import os

from fleetctl.exits import Exit, UsageError
from fleetctl.session import tree_flags
from fleetctl.term import inputs, report, screen
from fleetctl.term.parsing import Args, Parser, Subcommand, duration
from fleetd_client.link import Link


class SpawnCommand(Subcommand):
    """Give a task to a new tree of agents, and stay with it.

    Progress goes to stderr, and the result alone to stdout. Ctrl-C cancels the
    tree, and closing the terminal leaves it running. Piped input is added to the
    prompt.
    """

    examples = """
        fleetctl spawn "Make the failing tests pass"
        git diff | fleetctl spawn --read-only "Review this change"
        fleetctl spawn --max-usd 2 --timeout 20m --file task.md
        fleetctl spawn --schema bugs.json "List the bugs" | jq .
        fleetctl spawn --each files.txt "Review {}" > reviews.jsonl
        id=$(fleetctl spawn -d --worktree "Upgrade the dependencies")
    """

    def declare(self, parser: Parser) -> None:
        parser.usage = "%(prog)s [options] [PROMPT]"
        parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="the task, or - to read it from stdin")
        parser.add_file("-f", "--file", help="read the task from a file, or add the file to PROMPT")
        parser.add_switch("-n", "--no-stdin", help="leave stdin alone, as in a `while read` loop")
        parser.add_switch("-d", "--detach", help="print the id and return")
        parser.add_file("--schema", help="a JSON Schema for the result, in a file or in place")
        parser.add_argument(
            "--timeout", type=duration, metavar="TIME", help="cancel the tree after this long, and exit 124"
        )
        parser.add_file("--each", help="one worker for each line, which replaces {} in the prompt")
        parser.add_switch("--fresh", help="with --each: start over, and do not go on from a stop")
        parser.add_key()
        tree_flags.add_tree_flags(parser)

    def run(self, args: Args) -> Exit:
        _check(args)
        schema = {} if args.schema is None else {"schema": inputs.schema(args.schema)}
        lines = None if args.each is None else inputs.lines(args.each)
        prompt = inputs.prompt(
            args.prompt, args.file, use_stdin=not args.no_stdin and "-" not in (args.each, args.schema)
        )
        if lines is not None and "{}" not in prompt:
            raise UsageError('with --each, the prompt needs {} where each line goes, as in "Review {}"')
        link = Link()
        params = tree_flags.tree_params(args, link, will_follow=not args.detach) | schema
        if lines is not None:
            from fleetctl.batch.run import spawn_each

            return spawn_each(link, args, prompt, lines, params)
        params |= {"prompt": prompt, "key": args.key}
        if args.detach:
            agent = link.read("spawn", **params)
            report.opened(link, agent)
            screen.out_result(args, agent, agent.id)
            return Exit.DONE
        from fleetctl.progress.run import spawn_attached

        return spawn_attached(link, params, timeout=args.timeout, as_json=args.json)


def _check(args: Args) -> None:
    if args.detach and args.timeout is not None:
        raise UsageError("--timeout needs an attached run: with -d, use --ceiling")
    if args.timeout == 0:
        raise UsageError("--timeout 0 would cancel the run as it starts: leave it out to have no timeout")
    if args.fresh and args.each is None:
        raise UsageError("--fresh goes with --each")
    if "{}" in (args.each or "") and not os.path.exists(args.each):
        raise UsageError('--each takes the list first, as in --each files.txt "Review {}"')
    if args.key is not None and args.each is not None:
        raise UsageError("--each takes no --key: running a batch again already goes on where it stopped")
    if [args.prompt, args.file, args.each, args.schema].count("-") > 1:
        raise UsageError("only one of the prompt, --each and --schema can come from stdin")
