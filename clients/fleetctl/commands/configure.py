"""Commands for changing an agent in mid-run."""

from fleetctl.exits import UsageError
from fleetctl.session import tree_flags
from fleetctl.term import report, screen, wording
from fleetctl.term.models import model_rows
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetctl.term.screen import STDOUT
from fleetd_client.link import Link


class ConfigureCommand(Subcommand):
    """Change an agent's access, model or effort. It goes on with all that it knew.

    A change of access ends the agent's commands and jobs. With no option, this
    shows what the agent has now.
    """

    examples = """
        fleetctl configure k3x9 --access write && fleetctl message k3x9 "Go ahead"
        fleetctl configure k3x9 --model opus --effort high
        fleetctl configure k3x9 --read-only
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id()
        access = parser.add_mutually_exclusive_group()
        access.add_argument("--access", choices=("read", "write"), help="whether it may change files")
        access.add_argument("--read-only", dest="access", action="store_const", const="read", help="--access read")
        access.add_argument("--plan", action="store_const", const=True, help="be read-only until you approve a plan")
        parser.add_argument("--model", help="a model, or a family such as opus; see `fleetctl models`")
        parser.add_argument("--effort", choices=tree_flags.EFFORTS, help="how hard the model thinks")

    def run(self, args: Args) -> None:
        if args.model is not None and not args.model.strip():
            raise UsageError("--model is empty: `fleetctl models` lists the choices")
        changes = {"access": args.access, "plan": args.plan, "model": args.model, "effort": args.effort}
        link = Link()
        agent = link.read("configure", id=args.id, **changes) if any(changes.values()) else link.read("get", id=args.id)
        screen.out_result(args, agent, f"{wording.who(agent)}: {wording.configuration(agent)}")
        if agent.state == "paused":
            report.cause(agent)
        elif agent.state == "ended" and any(changes.values()):
            screen.err(f'It has ended. Continue with: fleetctl message {agent.id} "Go on"')


class ModelsCommand(Subcommand):
    """List the models in the config file, and Claude's newest, with their prices.

    A star marks the default, or the agent's own model.
    """

    examples = """
        fleetctl models
        fleetctl models k3x9
    """

    def declare(self, parser: Parser) -> None:
        parser.add_id("list those that this agent can change to", optional=True)

    def run(self, args: Args) -> None:
        link = Link()
        found = link.read("models", id=args.id)
        current = link.read("get", id=args.id).model if args.id else found.default
        screen.out_result(args, found, "\n".join(model_rows(found.models, current, STDOUT, STDOUT.width or 300)))
