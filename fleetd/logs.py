"""The daemon's log: one line per event on stderr, in the form that journald likes when it is listening."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import structlog
from structlog.typing import EventDict, WrappedLogger

_PRIORITIES = {"critical": 2, "error": 3, "exception": 3, "warning": 4, "info": 6}


class _Stderr:
    """A log that cannot be written, as on a full disk, must not stop anything else."""

    def msg(self, line: str) -> None:
        with suppress(OSError):
            os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="replace"))

    info = warning = error = exception = critical = msg


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(record.getMessage(), logger=record.name, exc_info=record.exc_info)


def set_up(scrub: Callable[[str], str]) -> None:
    status = os.fstat(sys.stderr.fileno())
    to_journald = os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"

    def render(logger: WrappedLogger, level: str, event: EventDict) -> str:
        message, trace = event.pop("event"), event.pop("exception", "")
        fields = "".join(f" {key}={_word(value)}" for key, value in event.items() if value is not None)
        start = f"<{_PRIORITIES[level]}>" if to_journald else f"{time.strftime('%Y-%m-%d %H:%M:%S')} {level:<7} "
        return scrub("\n".join(start + line for line in [f"{message}{fields}", *trace.splitlines()]))

    structlog.configure(
        processors=[structlog.processors.format_exc_info, render],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *names: _Stderr(),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_FromLibraries(logging.WARNING)], level=logging.WARNING)


def _word(value: object) -> str:
    """Quoted if it could break the line, or pass for another field."""
    text = str(value)
    return text if text.isprintable() and not {" ", "=", '"'} & set(text) else repr(text)
