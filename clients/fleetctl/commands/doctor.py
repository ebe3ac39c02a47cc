"""Check the daemon, its socket, the config file, the key, the sandbox and the
service, and say how to fix each. It exits 1 if something needs fixing.
"""

from fleetctl.exits import Exit
from fleetctl.service.checks import Check, Verdict, examine
from fleetctl.term import layout, sanitise, screen
from fleetctl.term.parsing import Args, Parser
from fleetctl.term.screen import GREEN, RED, STDOUT, YELLOW

EXAMPLES = """\
fleetctl doctor
"""


_COLOURS = {Verdict.OK: GREEN, Verdict.NOTE: YELLOW, Verdict.FAIL: RED}
_INDENT = 15


def declare(parser: Parser) -> None:
    """It has no arguments of its own."""


def run(args: Args) -> Exit:
    checks = list(examine())
    if args.json:
        screen.out_json({"checks": [check._asdict() for check in checks]})
    else:
        screen.out("\n".join(map(_shown, checks)))
    return Exit.FAILED if any(check.verdict is Verdict.FAIL for check in checks) else Exit.DONE


def _shown(check: Check) -> str:
    """An indented line is a command to copy, so it is never broken."""
    room = max((STDOUT.width or 1000) - _INDENT, 20)
    advice = f"\n{'Fix' if check.verdict is Verdict.FAIL else 'Tip'}: {check.fix}" if check.fix else ""
    lines = sanitise.prose(check.found + advice).splitlines()
    rows = [row for line in lines for row in ([line] if line.startswith(" ") else layout.wrap(line, room))]
    head = f"{STDOUT.paint(_COLOURS[check.verdict], check.verdict.ljust(4))}  {STDOUT.bold(check.name.ljust(9))}"
    return head + f"\n{' ' * _INDENT}".join(rows)
