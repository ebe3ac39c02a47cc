"""Completion of a chat's commands, and of the agents and turns that they take."""

import re
from collections.abc import Callable, Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from fleetctl.chat.view import ChatView
from fleetctl.session.slash import COMMANDS
from fleetctl.term import sanitise, wording


class SlashCompleter(Completer):
    def __init__(self, view: Callable[[], ChatView | None]) -> None:
        self._view = view

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        if not document.text.startswith("/"):
            return
        before, _, word = document.text_before_cursor.rpartition(" ")
        for text, label, meaning in self._choices(before):
            if text.startswith(word) or label.startswith(word):
                yield Completion(text, -len(word), sanitise.one_line(label), sanitise.one_line(meaning))

    def _choices(self, before: str) -> list[tuple[str, str, str]]:
        """Each choice is the text to insert, its label in the menu, and the explanation beside that label."""
        if not before:
            return [(name, name, command.summary) for name, command in COMMANDS.items()]
        if (view := self._view()) is None:
            return []
        if before in ("/switch", "/cancel"):
            others = (agent for agent in view.state.agents.values() if agent.id != view.state.root_id)
            listed = sorted(others, key=lambda agent: (agent.ended_at is not None, agent.kind))
            return [(agent.id, agent.name, f"{agent.id} {wording.state(agent)[0]}") for agent in listed]
        if before == "/branch":
            return [("--turn", "--turn", "Keep the conversation up to the end of a turn")]
        if re.fullmatch("/branch +--turn", before):
            return [(str(turn), str(turn), text) for turn, text in sorted(view.openings.items(), reverse=True)]
        return []
