"""`fleetctl service`."""

from fleetctl.exits import Exit
from fleetctl.service import checks, daemon_control, setup, unit_files, user_manager
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetd.protocol import places
from fleetd_client import launch


class ServiceCommand(Subcommand):
    """Run fleetd as a systemd user service, so that it starts at login and comes
    back after a crash.

    install takes over from a running daemon, and is safe to repeat. It records this
    terminal's places, PATH, proxies and ANTHROPIC_BASE_URL, but never the key.
    status exits 3 unless the service is running. uninstall keeps the state.
    """

    examples = """
        fleetctl service install
        fleetctl service status
        fleetctl service uninstall
    """

    def declare(self, parser: Parser) -> None:
        parser.add_argument("action", nargs="?", choices=tuple(_ACTIONS), default="status", help="default: status")

    def run(self, args: Args) -> Exit:
        user_manager.require_manager()
        return _ACTIONS[args.action](args)


def _install(args: Args) -> Exit:
    changed = setup.install()
    status = daemon_control.probe().status
    if args.json:
        screen.out_json(_facts() | {"changed": changed})
    else:
        screen.out(f"{'installed' if changed else 'already installed'}; the daemon runs, and starts at each login")
        rows = [
            ("units", str(user_manager.unit_folder())),
            ("socket", places.socket_path()),
            ("state", status["state_dir"]),
            ("api", status["base_url"] or "the default"),
            ("recorded", ", ".join(unit_files.carried())),
            ("examples", str(unit_files.SHIPPED)),
            ("log", launch.JOURNAL),
        ]
        screen.out(layout.pairs(rows))
        _tip(user_manager.linger_advice())
    for warning in filter(None, (setup.key_advice(status), status["sandbox_problem"])):
        screen.complain(warning)
    return Exit.DONE


def _status(args: Args) -> Exit:
    facts = _facts()
    if args.json:
        screen.out_json(facts)
    elif not facts["installed"]:
        screen.out("not installed: run `fleetctl service install`")
    else:
        check = checks.service(daemon_control.running())
        rows = [
            ("service", f"{facts['service']}, pid {facts['pid']}" if facts["pid"] else str(facts["service"])),
            ("socket", f"{facts['socket']}, {facts['socket_path']}"),
            ("starts", ("at boot" if facts["linger"] else "at login") if facts["enabled"] else "only when needed"),
            ("log", launch.JOURNAL),
        ]
        screen.out(layout.pairs(rows))
        if check.verdict is not checks.Verdict.OK:
            screen.out(sanitise.prose(f"Note: {check.found}"))
        _tip(check.fix)
    return Exit.DONE if facts["service"] == "active" else Exit.NO_DAEMON


def _uninstall(args: Args) -> Exit:
    removed = setup.uninstall()
    text = "uninstalled; your trees, config and key are kept, and the next command starts the daemon itself"
    screen.out_result(args, _facts() | {"changed": removed}, text if removed else "it was not installed")
    return Exit.DONE


_ACTIONS = {"install": _install, "status": _status, "uninstall": _uninstall}


def _facts() -> dict[str, object]:
    socket, service = map(launch.show, launch.UNITS)
    return {
        "installed": service["LoadState"] == "loaded",
        "enabled": service.get("UnitFileState") == "enabled",
        "linger": user_manager.lingers(),
        "service": service["ActiveState"],
        "pid": int(service["MainPID"]) or None,
        "failure": launch.service_failure(),
        "socket": socket["ActiveState"],
        "socket_path": launch.unit_socket(),
    }


def _tip(advice: str | None) -> None:
    if advice:
        screen.out(sanitise.prose(f"Tip: {advice}"))
