"""Show whether the daemon runs, without starting it. It exits 3 if not."""

from fleetctl.exits import CommandError, Exit
from fleetctl.service import daemon_control
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.parsing import Args, Parser
from fleetd.protocol import places
from fleetd_client import launch
from fleetd_client.versions import restart_advice

EXAMPLES = """\
fleetctl status
fleetctl status --json | jq .pid
"""


def declare(parser: Parser) -> None:
    """It has no arguments of its own."""


def run(args: Args) -> Exit:
    if (status := daemon_control.running()) is None:
        failure = launch.service_failure() if launch.uses_systemd() else None
        raise CommandError(
            f"no daemon runs on {places.socket_path()}. The next command that needs one starts it"
            + (f"\nThe service last failed with: {failure}" if failure else ""),
            Exit.NO_DAEMON,
        )
    if args.json:
        screen.out_json(status)
        return Exit.DONE
    rows = [("daemon", f"running, version {status['version']}"), ("socket", places.socket_path())]
    if status.get("caller") is not None:
        rows.append(("caller", f"agent {status['caller']}"))
    else:
        rows += [
            ("pid", f"{status['pid']}{', run by systemd' if daemon_control.is_the_service(status) else ''}"),
            ("agents", f"{status['live_agents']:,} live"),
            ("key", status["key_source"] or status.get("key_note") or "none: run `fleetctl login`"),
            ("api", status["base_url"] or "the default"),
            ("sandbox", "not working: see `fleetctl doctor`" if status["sandbox_problem"] else "working"),
            ("config", status["config_problem"] or status["config_file"]),
            ("state", status["state_dir"]),
        ]
    screen.out(layout.pairs([(label, sanitise.one_line(value)) for label, value in rows]))
    if advice := restart_advice(status["version"]):
        screen.complain(advice)
    return Exit.DONE
