"""Running ripgrep, which only ever saves work. It rules files out, and it picks lines from text that it is handed.

It gets open descriptors and no paths, no environment and no configuration, and none of its output reaches the model.
When it fails, Python does the work instead.
"""

import os
import re
import select
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress

from fleetd.workspace.encoding import spellings
from fleetd.workspace.files.patterns import Literal, Pattern, one_of

_ALWAYS = ("--no-config", "--no-unicode", "--no-mmap", "--no-messages", "--no-ignore", "--hidden")
_NOT_ASCII = r"[\x80-\xff]"
# Where a file has one of these bytes, its text is not simply its bytes, so `Pattern.on_ascii` may not hold.
_UNCLEAR = r"[\r\x80-\xff]"
# Python matches a .env file with its secrets masked, so the file's own bytes must not rule it out.
_ENV_FILES = (b".[eE][nN][vV]*", b"*.[eE][nN][vV]")
_ODD_BYTE = re.compile(rb"[^\w./+=@,~-]")


class Run:
    """One ripgrep process. Its input and output are files in memory, so it never waits for this process."""

    def __init__(self, program: str, options: Iterable[str], expression: str, given: bytes, fds: Sequence[int] = ()):
        self._stack = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):
            self._output, stdin, file = map(self._in_memory, (b"", given, expression.encode()))
            self._process = subprocess.Popen(
                [program, *_ALWAYS, f"--file={file}", *options],
                stdin=stdin,
                stdout=self._output,
                stderr=subprocess.DEVNULL,
                cwd="/proc/self/fd",
                env={},
                pass_fds=(file, *fds),
            )

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._stack.close()

    def ends_within(self, seconds: float) -> bool:
        with suppress(OSError):
            if self._process:
                self._stack.callback(os.close, process := os.pidfd_open(self._process.pid))
                (poll := select.poll()).register(process)
                return bool(poll.poll(seconds * 1000))
        return True

    def finish(self) -> tuple[bytes, bool]:
        """The output, and whether ripgrep ended without any error."""
        if not self._process:
            return b"", False
        status = self._process.wait()
        return os.pread(self._output, os.fstat(self._output).st_size, 0), status in (0, 1)

    def numbers(self) -> list[int] | None:
        """The number that starts each line of the output, or None if ripgrep failed."""
        output, is_complete = self.finish()
        return [int(line.partition(b":")[0]) for line in output.split(b"\n")[:-1]] if is_complete else None

    def _in_memory(self, data: bytes) -> int:
        self._stack.callback(os.close, fd := os.memfd_create("grep"))
        if data and os.pwrite(fd, data, 0) != len(data):
            raise OSError
        return fd


class Ripgrep:
    def __init__(self, program: str, pattern: Pattern, multiline: bool) -> None:
        self._program, self._pattern, self._multiline = program, pattern, multiline
        self._engine = ["--pcre2"] * pattern.backtracks
        self.is_thorough = False
        """Whether to test what comes before each of several literals. That is slower, and rules out more files."""

    def start_ruling_out(self, folders: Sequence[int], left_out: Iterable[str], most_bytes: int | None) -> Run:
        """Start on the files directly in these open folders. `left_out` has names, and paths as `DESCRIPTOR/NAME`.

        The output is `DESCRIPTOR/NAME` and a NUL for each file that cannot match in any encoding. ripgrep leaves out
        a file that it cannot read, a large one, and one with a NUL, which may be UTF-16.
        """
        options = [
            "--files-without-match",
            "--null",
            "--max-depth=1",
            *[f"--max-filesize={most_bytes}"] * bool(most_bytes),
        ]
        options += ["--ignore-file=0", *self._engine, *["--multiline"] * self._multiline, "--", *map(str, folders)]
        ignored = b"\n".join((*_ENV_FILES, *map(_as_glob, left_out)))
        expression = _for_any_encoding(self._pattern, self._multiline, self.is_thorough)
        return Run(self._program, options, expression, ignored, folders)

    def start_numbering(self, text: str) -> Run:
        """Its `numbers` are, from 1, the lines that match and every line that is not ASCII."""
        return self._start_on(text, self._pattern.on_ascii + f"|{_NOT_ASCII}" * (not text.isascii()), "--line-number")

    def column(self, line: str) -> int | None:
        """From 1, where the first match in an ASCII line starts."""
        with closing(self._start_on(line, self._pattern.on_ascii, "--column", "--no-line-number")) as run:
            return next(iter(run.numbers() or ()), None)

    def _start_on(self, text: str, expression: str, *options: str) -> Run:
        options = (*options, "--text", "--encoding=none", "--max-columns=1", *self._engine, "-")
        return Run(self._program, options, f"(?:{expression})", text.encode(errors="surrogatepass"))


def _as_glob(name: str) -> bytes:
    """A line of an ignore file. It may match more than the name, which only leaves those files to Python."""
    return _ODD_BYTE.sub(b"?", os.fsencode(name))


def _for_any_encoding(pattern: Pattern, multiline: bool, is_thorough: bool) -> str:
    """An expression that matches a file's bytes if the pattern matches its text, and seldom otherwise.

    On each side of a literal, either the bytes are plain ASCII and the rest of the pattern must match them, or there is
    an unclear byte. The literal stays outside those alternatives, because ripgrep is fast by looking for it first.
    """
    # A last line without a line end is matched as if it had one.
    unclear, gap = (rf"(?:{_UNCLEAR}|[^\n]\z)", "(?s:.*)") if multiline else (_UNCLEAR, ".*")
    if not pattern.literals:
        return f"{pattern.on_ascii}|{unclear}"
    if pattern.backtracks:
        any_literal = "|".join(map(_spelled, pattern.literals))
        near = unclear if multiline else f"(?:{any_literal}).*{unclear}|{unclear}.*(?:{any_literal})"
        is_ascii = all("".join(literal.letters).isascii() for literal in pattern.literals)
        return f"{pattern.on_ascii}|{near if is_ascii else any_literal}"
    branches = []
    for literal in pattern.literals:
        branch = _spelled(literal)
        if "".join(literal.letters).isascii():
            if literal.before and (is_thorough or (len(pattern.literals) == 1 and not multiline)):
                branch = f"(?:{literal.before}|{unclear}{gap}){branch}"
            if literal.after:
                branch += f"(?:{literal.after}|{gap}{unclear}" + (r"|\z)" if multiline else ")")
        branches.append(branch)
    return "|".join(branches)


def _spelled(literal: Literal) -> str:
    def place(letters: str) -> str:
        if letters.isascii():
            return one_of(letters.encode())
        codes = sorted({code for letter in letters for code in spellings(letter)})
        return "(?:" + "|".join("".join(f"\\x{byte:02x}" for byte in code) for code in codes) + ")"

    return "".join(map(place, literal.letters))
