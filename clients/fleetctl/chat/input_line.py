"""The line that the person types on. It stays open while the agent works, and all output goes above it."""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from enum import Enum, auto
from pathlib import Path

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.application import in_terminal
from prompt_toolkit.completion import Completer
from prompt_toolkit.data_structures import Size
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output

from fleetctl.chat.path_completer import mention_at
from fleetctl.private_file import write_private
from fleetctl.term import mentions, screen
from fleetctl.term.region import Picture
from fleetctl.term.screen import GREEN, STDERR
from fleetd.protocol import places

MARK = "> "
_REDRAW_SECONDS = 0.03
_MENU_ROWS = 6
# Arrow keys and Alt begin with the same byte as Esc. It is Esc itself if nothing follows it for this long.
_ESCAPE_SECONDS = 0.1
# A question waits until the person has stopped typing for this long, so that the end of a word cannot answer it.
_QUIET_SECONDS = 1.5
_HISTORY_BYTES = 1_000_000
_MOST_ENTRY_CHARS = 20_000
_KEY_PREFIX = "sk-ant-"


class Keypress(Enum):
    INTERRUPT = auto()


def _window_size() -> Size:
    columns, lines = STDERR.size or (80, 24)
    return Size(lines, columns)


class InputLine:
    """`picture` returns the rows to draw above the line.

    Each line that the person enters is put in `typed`. So is Ctrl-C, unless all that it does is clear a draft, and
    so is Esc while there is something to interrupt. Either first calls `stop_at_once`, and goes no further if that
    has stopped something: a line in `typed` may be waiting for the very thing that is to be stopped.
    """

    def __init__(
        self, picture: Picture, completer: Completer, is_busy: Callable[[], bool], stop_at_once: Callable[[], bool]
    ) -> None:
        self.typed: asyncio.Queue[str | Keypress] = asyncio.Queue()
        self._picture, self._is_busy, self._stop_at_once = picture, is_busy, stop_at_once
        self._unprinted: list[str] = []
        self._above: ANSI | None = None
        self._size = STDERR.size
        self._last_edit = 0.0
        depth = ColorDepth.DEPTH_4_BIT if STDERR.has_colour else ColorDepth.DEPTH_1_BIT
        # The cursor's position is never requested, because the terminal's report would be read as a person's answer.
        output = Vt100_Output(
            sys.stderr, _window_size, os.environ.get("TERM"), depth, enable_bell=False, enable_cpr=False
        )
        self._session: PromptSession[str] = PromptSession(
            self._message,
            multiline=True,
            prompt_continuation=" " * len(MARK),
            history=_open_history(),
            completer=completer,
            complete_while_typing=Condition(lambda: self._buffer.text.startswith("/") or self._is_at_mention()),
            reserve_space_for_menu=_MENU_ROWS,
            key_bindings=self._bindings(),
            enable_suspend=True,
            erase_when_done=True,
            output=output,
        )
        self._app, self._buffer = self._session.app, self._session.default_buffer
        self._app.min_redraw_interval = _REDRAW_SECONDS
        self._app.ttimeoutlen = _ESCAPE_SECONDS
        self._app.terminal_size_polling_interval = None
        self._app.before_render += lambda _: self._print()
        self._buffer.on_text_changed += lambda _: self._edited()

    async def run(self, draft: str) -> None:
        """Read lines until the person presses Ctrl-D."""
        with suppress(EOFError):
            await self._session.prompt_async(default=draft, set_exception_handler=False)

    def note(self, text: str) -> None:
        self._unprinted.append(text)
        self.refresh()

    def refresh(self) -> None:
        self._above = None
        self._app.invalidate()

    def give_back(self, text: str) -> None:
        """Put a refused line back, unless the person is already typing another."""
        if not self._buffer.text:
            self._buffer.document = Document(text)

    def _is_at_mention(self) -> bool:
        return mention_at(self._buffer.document) is not None

    @asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        while self._buffer.text and (wait := self._last_edit + _QUIET_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        async with in_terminal():
            self.flush()
            yield

    def flush(self) -> None:
        """Print the notes that are waiting. Call this only while the line is off the screen."""
        if self._unprinted:
            screen.err("\n".join(self._unprinted))
            self._unprinted.clear()

    def _print(self) -> None:
        if self._unprinted:
            self._app.renderer.erase()  # pyproject.toml caps prompt-toolkit's version for the sake of this call
            self.flush()

    def _edited(self) -> None:
        self._last_edit = time.monotonic()

    def _message(self) -> ANSI:
        size = STDERR.size
        if self._above is None or size != self._size:
            rows = self._picture(size.columns - 1, max(size.lines - _MENU_ROWS - 2, 3)) if size else []
            self._above, self._size = ANSI("\n".join([*rows, STDERR.paint(GREEN, MARK)])), size
        return self._above

    def _bindings(self) -> KeyBindings:
        keys, editing = KeyBindings(), has_focus(DEFAULT_BUFFER)

        @keys.add("enter", filter=editing)
        def _send(event: KeyPressEvent) -> None:
            buffer = self._buffer
            if buffer.document.text_before_cursor.endswith("\\") and buffer.document.is_cursor_at_the_end:
                buffer.delete_before_cursor()
                buffer.newline(copy_margin=False)
                return
            if buffer.complete_state and buffer.complete_state.current_completion and self._is_at_mention():
                buffer.complete_state = None  # Enter takes the file that is chosen in the menu, and sends nothing yet.
                buffer.insert_text("" if buffer.document.text_before_cursor.endswith("/") else " ")
                return
            # Bytes that are not UTF-8 arrive as surrogates, which cannot be sent.
            self.typed.put_nowait(buffer.text.encode(errors="replace").decode())
            buffer.reset(append_to_history=bool(buffer.text.strip()))

        @keys.add("escape", "enter", filter=editing)
        def _new_line(event: KeyPressEvent) -> None:
            self._buffer.newline(copy_margin=False)

        # With nothing to close or to interrupt, Esc stays a prefix, for terminals in which it stands in for Alt.
        is_alone = Condition(lambda: not self._app.key_processor.input_queue)
        has_use = Condition(lambda: self._buffer.complete_state is not None or self._is_busy())

        @keys.add("escape", filter=editing & is_alone & has_use, eager=True)
        def _escape(event: KeyPressEvent) -> None:
            if self._buffer.complete_state is not None:
                self._buffer.cancel_completion()
            elif not self._stop_at_once():
                self.typed.put_nowait(Keypress.INTERRUPT)

        @keys.add(Keys.BracketedPaste, filter=editing)
        def _paste(event: KeyPressEvent) -> None:
            text, before = (
                event.data.replace("\r\n", "\n").replace("\r", "\n"),
                self._buffer.document.text_before_cursor,
            )
            if not before.startswith(("!", "/undo")) and (files := mentions.dropped(text)):
                text = files[1:] if before.endswith("@") else " " * bool(before[-1:].strip()) + files
            self._buffer.insert_text(text)

        @keys.add("c-c", filter=editing)
        @keys.add("<sigint>")
        def _interrupt(event: KeyPressEvent) -> None:
            if self._buffer.text and not self._is_busy():
                self._buffer.reset()
            elif not self._stop_at_once():
                self.typed.put_nowait(Keypress.INTERRUPT)

        return keys


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        # A full disk is no reason to lose the message itself.
        with suppress(OSError):
            if len(string) <= _MOST_ENTRY_CHARS and _KEY_PREFIX not in string:
                _prepare_history(Path(os.fsdecode(self.filename)))
                super().store_string(string)


def _open_history() -> History:
    """What was typed in earlier chats. It is kept in the state folder, which agents cannot read."""
    path = Path(places.state_dir(), "chat-history")
    try:
        _prepare_history(path)
    except OSError:
        return InMemoryHistory()
    return _PrivateHistory(path)


def _prepare_history(path: Path) -> None:
    """Create the file with mode 0600, or drop its older half if it is full."""
    if not path.exists():
        write_private(path, b"")
    elif path.stat().st_size > _HISTORY_BYTES:
        _, heading, newer = path.read_bytes()[-_HISTORY_BYTES // 2 :].partition(b"\n# ")
        write_private(path, heading + newer)
