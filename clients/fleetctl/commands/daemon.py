"""Commands about the daemon itself."""

from fleetctl.exits import CommandError, Exit
from fleetctl.service import checks, daemon_control, setup, unit_files, user_manager
from fleetctl.service.checks import Check, Verdict, examine
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.parsing import Args, Parser, Subcommand
from fleetctl.term.screen import GREEN, RED, STDOUT, YELLOW
from fleetd.protocol import places
from fleetd.protocol.errors import FleetError
from fleetd.protocol.figures import format_bytes, plural
from fleetd_client import launch
from fleetd_client.errors import restart_advice
from fleetd_client.link import Link
from fleetd_client.wire import Json

_COLOURS = {Verdict.OK: GREEN, Verdict.NOTE: YELLOW, Verdict.FAIL: RED}
_INDENT = 15


class StatusCommand(Subcommand):
    """Show whether the daemon runs, without starting it. It exits 3 if not."""

    examples = """
        fleetctl status
        fleetctl status --json | jq .pid
    """

    def run(self, args: Args) -> None:
        if (status := daemon_control.running()) is None:
            failure = launch.service_failure() if launch.uses_systemd() else None
            raise CommandError(
                f"no daemon runs on {places.socket_path()}. The next command that needs one starts it"
                + (f"\nThe service last failed with: {failure}" if failure else ""),
                Exit.NO_DAEMON,
            )
        storage = _storage() if status.get("caller") is None else None
        if args.json:
            screen.out_json({**status, "storage": storage})
            return
        rows = [("daemon", f"running, version {status['version']}"), ("socket", places.socket_path())]
        if status.get("caller") is not None:
            rows.append(("caller", f"agent {status['caller']}"))
        else:
            rows += [
                ("pid", f"{status['pid']}{', run by systemd' if daemon_control.is_the_service(status) else ''}"),
                ("agents", f"{status['live_agents']:,} live"),
                ("key", status["key_source"] or status.get("key_note") or "none: run `fleetctl login`"),
                ("api", status["base_url"] or "the default"),
                *(("provider", _provider(provider)) for provider in status.get("providers") or ()),
                ("sandbox", "not working: see `fleetctl doctor`" if status["sandbox_problem"] else "working"),
                ("config", status["config_problem"] or status["config_file"]),
                ("state", status["state_dir"]),
                *(_storage_rows(storage) if storage else ()),
            ]
        screen.out(layout.pairs(rows))
        if advice := restart_advice(status["version"]):
            screen.complain(advice)


def _storage() -> Json | None:
    """None from a daemon that is too old to know the method."""
    try:
        return daemon_control.probe().call("storage")
    except FleetError:
        return None


def _storage_rows(storage: Json) -> list[tuple[str, str]]:
    def size(count: int, is_unfinished: object) -> str:
        return ("over " if is_unfinished else "") + format_bytes(count)

    parts = [f"{name} {size(count, name in storage['unfinished'])}" for name, count in storage["parts"].items()]
    parts = [part.replace(" ", "_") for part in parts]  # A row must not end within a part.
    shrink = "`fleetctl prune --older-than 7d` forgets the runs that ended before that."
    if idle := storage["idle_chats"]:
        shrink += f" Add --idle for old chats too ({idle:,} open)."
    if "worktrees" in list(storage["parts"])[:1]:
        shrink += " A worktree that holds work stays until you `merge` or `discard` it."
    texts = {"size": f"{size(storage['bytes'], storage['unfinished'])}: {', '.join(parts)}", "shrink": shrink}
    width = max((screen.STDOUT.width or 1_000) - len("provider  "), 20)
    return [
        ("" if index else label, row.replace("_", " "))
        for label, text in texts.items()
        for index, row in enumerate(layout.wrap(text, width))
    ]


def _provider(provider: Json) -> str:
    key = provider["key_source"] or provider["key_note"] or f"none: run `fleetctl login --provider {provider['name']}`"
    return (
        f"{provider['name']} at {provider['base_url']}, for {', '.join(provider['models']) or 'no model'}; key: {key}"
    )


class StopCommand(Subcommand):
    """Stop the daemon. Live trees stand still, and go on when it next starts.

    Under systemd it closes the socket too, until the next command or login.
    """

    examples = "fleetctl stop"

    def run(self, args: Args) -> None:
        status = daemon_control.stop()
        live = status and status.get("live_agents")
        waiting = f"; {plural(live, 'live agent')} will go on when it next starts" if live else ""
        screen.out_result(args, {}, "no daemon was running" if status is None else f"stopped{waiting}")


class RestartCommand(Subcommand):
    """Restart the daemon, as after an upgrade. Live trees carry on.

    Outside systemd, the new daemon takes ANTHROPIC_API_KEY from this terminal.
    While the config file has a mistake, the old daemon is left running.
    """

    examples = "fleetctl restart"

    def run(self, args: Args) -> None:
        before = daemon_control.restart()
        status = Link().status
        screen.out_result(
            args, status, f"{'restarted' if before else 'started'}: version {status['version']}, pid {status['pid']}"
        )
        if status["key_source"] is None and not status.get("key_note"):
            screen.complain("the daemon has no API key: run `fleetctl login`")


class DoctorCommand(Subcommand):
    """Check the daemon, its socket, the config file, the keys, the sandbox and the
    service, and say how to fix each. It tries each provider's key with a free call,
    and exits 1 if something needs fixing. It also lists what it cannot use of the
    instructions, skills, commands and roles that it finds from this folder.
    """

    examples = "fleetctl doctor"

    def run(self, args: Args) -> Exit:
        checks = list(examine())
        screen.out_result(args, {"checks": [check._asdict() for check in checks]}, "\n".join(map(_shown, checks)))
        return Exit.FAILED if any(check.verdict is Verdict.FAIL for check in checks) else Exit.DONE


def _shown(check: Check) -> str:
    """An indented line is a command to copy, so it is never broken."""
    room = max((STDOUT.width or 1000) - _INDENT, 20)
    advice = f"\n{'Fix' if check.verdict is Verdict.FAIL else 'Tip'}: {check.fix}" if check.fix else ""
    lines = sanitise.prose(check.found + advice).splitlines()
    rows = [row for line in lines for row in ([line] if line.startswith(" ") else layout.wrap(line, room))]
    head = f"{STDOUT.paint(_COLOURS[check.verdict], check.verdict.ljust(4))}  {STDOUT.bold(check.name.ljust(9))}"
    return head + f"\n{' ' * _INDENT}".join(rows)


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
