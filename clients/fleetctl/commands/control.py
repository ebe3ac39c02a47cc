"""Commands that act on one agent or one card, and return at once."""

from contextlib import suppress
from typing import TYPE_CHECKING

from fleetctl.exits import Exit, UsageError
from fleetctl.term import attachments, cards, changes, inputs, report, sanitise, screen
from fleetctl.term.parsing import AgentSubcommand, Args, Parser, Subcommand, count, usd
from fleetctl.term.screen import STDOUT
from fleetd.protocol.errors import FleetError
from fleetd.protocol.figures import plural
from fleetd_client.link import Link

if TYPE_CHECKING:
    from fleetd.protocol.agents import Approval


class MessageCommand(Subcommand):
    """Write to an agent. It reads the message before its next step.

    A message to an idle chat starts a turn, and one to an ended agent revives it.
    @path in TEXT attaches that file.
    """

    examples = """
        fleetctl message k3x9 "Leave the docs alone"
        fleetctl message k3x9 --file shot.png "The button is still cut off"
        pytest 2>&1 | fleetctl message k3x9 - && fleetctl wait k3x9
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()
        parser.add_argument("text", metavar="TEXT", help="the message, or - to read it from stdin")
        parser.add_files("attach an image, a PDF or a text file")
        parser.add_key()

    def run(self, args: Args) -> Exit:
        if [args.text, *args.file].count(inputs.STDIN) > 1:
            raise UsageError("only one of the message and --file can come from stdin")
        text = inputs.read_text(inputs.STDIN, errors="replace") if args.text == inputs.STDIN else args.text
        if not text.strip():
            raise UsageError("the message is empty")
        link = Link()
        attached = attachments.given(link, args.file, args.text)
        return report.state_line(
            link.read("message", id=args.id, text=text, key=args.key, **attached), as_json=args.json
        )


class ResumeCommand(Subcommand):
    """Top up a tree. A paused one goes on from the step where it stopped."""

    examples = """
        fleetctl resume k3x9 --add-tokens 300k && fleetctl wait k3x9
        fleetctl resume k3x9 --add-usd 5
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id("any agent of the tree")
        parser.add_argument("--add-tokens", type=count(0), metavar="N", help="raise the token limit by this much")
        parser.add_argument("--add-usd", type=usd, metavar="USD", help="raise the dollar limit by this much")
        parser.add_argument("--add-spawns", type=count(0), metavar="N", help="allow this many more workers")
        parser.add_key()

    def run(self, args: Args) -> Exit:
        top_up = {"add_tokens": args.add_tokens, "add_usd": args.add_usd, "add_spawns": args.add_spawns}
        agent = Link().read("resume", id=args.id, key=args.key, **top_up)
        report.state_line(agent, as_json=args.json)
        return Exit.LIMIT if agent.state == "paused" else Exit.DONE


class CancelCommand(AgentSubcommand):
    """Stop an agent and all below it. This returns once their processes are gone."""

    examples = "fleetctl cancel k3x9"

    def run(self, args: Args) -> None:
        result = Link().call("agent_cancel", id=args.id)
        ended = len(result["cancelled"])
        screen.out_result(args, result, f"cancelled {plural(ended, 'agent')}" if ended else "it had already ended")


class InterruptCommand(AgentSubcommand):
    """Stop a chat's turn and its workers, and leave the chat idle."""

    examples = "fleetctl interrupt k3x9"

    def run(self, args: Args) -> Exit:
        return report.state_line(Link().read("interrupt", id=args.id), as_json=args.json)


class BranchCommand(Subcommand):
    """Fork a conversation into a new chat on the same wallet, and print its id."""

    examples = """
        fleetctl wait $(fleetctl branch k3x9 "Why did you drop the index?")
        fleetctl branch k3x9 --turn 2 --name second-try
        fleetctl branch k3x9 --turn 2 --files
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()
        parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="its first message; without one it starts idle")
        parser.add_files("attach an image, a PDF or a text file to PROMPT; so does @path")
        parser.add_argument(
            "--turn", type=count(1), metavar="N", help="keep the conversation up to the end of this turn"
        )
        parser.add_switch("--files", help="put the files back as they were then too; `undo` reverses that")
        parser.add_switch("--keep-later", help="with --files, keep what you changed since, and put back the rest")
        parser.add_argument("--name", help="a name to use in place of the id")

    def run(self, args: Args) -> None:
        files = {"files": args.files or None, "keep_later": args.keep_later or None}
        if args.file and not args.prompt:
            raise UsageError("--file attaches to PROMPT, so give one. To put the files back, use --files")
        link = Link()
        attached = attachments.given(link, args.file, args.prompt or "")
        agent = link.read("branch", id=args.id, prompt=args.prompt, name=args.name, turn=args.turn, **files, **attached)
        if agent.undo and not args.json:
            screen.STDERR.write_rows(changes.rewind_rows(agent.undo, screen.STDERR, f"fleetctl undo {agent.id}"))
        screen.out_result(args, agent, agent.id)


class CompactCommand(AgentSubcommand):
    """Replace an agent's conversation by a summary of it, paid from its wallet."""

    examples = "fleetctl compact k3x9"

    def run(self, args: Args) -> Exit:
        return report.state_line(Link().read("compact", id=args.id), as_json=args.json)


class ApprovalsCommand(Subcommand):
    """List the commands, questions and plans that wait for you, from every tree."""

    examples = """
        fleetctl approvals
        fleetctl approvals --json | jq -r '.approvals[].command'
    """

    def run(self, args: Args) -> None:
        result = Link().read("approvals")
        if args.json:
            screen.out_json(result)
        elif approvals := result.approvals:
            screen.out("\n\n".join(cards.card_with_advice(each, STDOUT) for each in approvals))
        else:
            screen.err("Nothing waits for you.")


class ApproveCommand(Subcommand):
    """Answer a card: a command, a question or a plan. `fleetctl approvals` shows them.

    Answer a question with --text, which may be the number of an option. With
    --deny and --text, a plan goes back to be revised.
    """

    examples = """
        fleetctl approve b7huyv-8
        fleetctl approve b7huyv-8 --always
        fleetctl approve b7huyv-8 --deny --text "Use the vendored copy"
        fleetctl approve b7huyv-9 --text 2
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id("the card's id, or its agent's id or name")
        answer = parser.add_mutually_exclusive_group()
        answer.add_argument("--deny", action="store_true", help="refuse the command or the plan, or give no answer")
        answer.add_argument("--always", action="store_true", help="allow this exact command in this tree from now on")
        parser.add_argument("-m", "--text", "--reason", help="the answer, or a note for the agent")

    def run(self, args: Args) -> None:
        link, text, outcome = Link(), args.text, "refused" if args.deny else "allowed"
        card = _card_of(link, args.id)
        if card is not None and card.need == "question":
            if not (args.deny or (text or "").strip()):
                raise UsageError(f"{card.id} is a question, so it needs an answer.\n{cards.how_to_answer(card)}")
            text = text if args.deny else cards.chosen_answer(card, text)
            outcome = "declined" if args.deny else f"answered: {sanitise.one_line(text)}"
        elif card is not None and card.need == "plan":
            outcome = ("sent back to be revised" if text else "declined") if args.deny else "approved"
        result = link.call("approve", id=args.id, allow=not args.deny, text=text, always=args.always)
        screen.out_result(args, result, outcome)


def _card_of(link: Link, wanted: str) -> "Approval | None":
    """If there is none, the daemon's refusal of the answer says why."""
    pending, ids = link.read("approvals").approvals, {wanted}
    if not any(card.id == wanted for card in pending):
        with suppress(FleetError):
            ids.add(link.read("get", id=wanted).id)
    return next((card for card in pending if ids & {card.id, card.agent}), None)
