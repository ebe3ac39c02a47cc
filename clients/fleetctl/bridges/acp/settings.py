"""The mode, the model and the effort of a chat, as the selectors of an editor.

The mode is offered in two ways. Zed and the JetBrains IDEs use config options, and older clients only know modes.
"""

import asyncio
from typing import Any

from acp import schema

from fleetctl.bridges.acp.thread import Thread
from fleetctl.session.tree_flags import EFFORTS
from fleetctl.term import sanitise
from fleetctl.term.models import price
from fleetd.protocol.agents import Agent
from fleetd.protocol.errors import invalid
from fleetd.protocol.results import OfferedModel
from fleetd_client.async_client import AsyncClient

_MODES = {
    "write": ("Write", "Change files in the workspace, and run commands in the sandbox"),
    "read": ("Read-only", "Read and answer, and change nothing"),
    "plan": ("Plan", "Stay read-only until you approve a plan"),
}
_OWN_EFFORT = "default"
_EFFORT_NAMES = {"xhigh": "Extra high effort"}


class SessionSettings:
    def __init__(self, thread: Thread, fleet: AsyncClient, *, may_plan: bool) -> None:
        self._thread, self._fleet, self._may_plan = thread, fleet, may_plan
        self._shown: dict[str, Any] | None = None
        self._reading = asyncio.Lock()

    async def current(self, id: str) -> dict[str, Any]:
        """Return the `modes` and the `config_options` of a chat, and tell the editor if it has seen other ones.

        They are read from the daemon, because the stream can be behind a change that the editor has just made.
        """
        async with self._reading:
            chat, models = await self._fleet.get(id), (await self._fleet.models(id)).models
            modes = self._modes(chat)
            options = [_mode_option(modes), _model_option(chat, models), *_effort_option(chat, models)]
            before, self._shown = self._shown, {"modes": modes, "config_options": options}
            if before and before["modes"] != modes:
                await self._thread.send(schema.CurrentModeUpdate(current_mode_id=modes.current_mode_id))
            if before and before["config_options"] != options:
                await self._thread.send(schema.ConfigOptionUpdate(config_options=list(options)))
            return self._shown

    async def choose(self, id: str, option: str, value: str | bool) -> dict[str, Any]:
        """Any model is taken, as it is by `/model`, and not only those that are offered."""
        allowed = {"mode": list(_MODES), "model": None, "effort": EFFORTS}
        if option not in allowed:
            raise invalid(f"there is no option {option[:40]!r}. Choose from {', '.join(allowed)}")
        if not isinstance(value, str):
            raise invalid(f"{option} takes a name, and not true or false")
        if (values := allowed[option]) and value not in values:
            raise invalid(f"there is no {option} {value[:40]!r}. Choose from {', '.join(values)}")
        change = {option: value} if option != "mode" else {"plan": True} if value == "plan" else {"access": value}
        await self._fleet.call("configure", Agent, {"id": id, **change})
        return await self.current(id)

    def _modes(self, chat: Agent) -> schema.SessionModeState:
        offered = [
            schema.SessionMode(id=id, name=name, description=description)
            for id, (name, description) in _MODES.items()
            if id != "plan" or self._may_plan or chat.plan
        ]
        return schema.SessionModeState(current_mode_id="plan" if chat.plan else chat.access, available_modes=offered)


def _select(
    id: str, category: str, value: str, choices: list[tuple[str, str, str | None]]
) -> schema.SessionConfigOptionSelect:
    options = [schema.SessionConfigSelectOption(value=key, name=name, description=text) for key, name, text in choices]
    return schema.SessionConfigOptionSelect(
        type="select", id=id, name=id.capitalize(), category=category, current_value=value, options=options
    )


def _mode_option(modes: schema.SessionModeState) -> schema.SessionConfigOptionSelect:
    choices = [(mode.id, mode.name, mode.description) for mode in modes.available_modes]
    return _select("mode", "mode", modes.current_mode_id, choices)


def _model_option(chat: Agent, models: list[OfferedModel]) -> schema.SessionConfigOptionSelect:
    prices = {model.name: price(model) + ", for a million tokens" * (model.input is not None) for model in models}
    names = dict.fromkeys([*prices, chat.model])
    return _select("model", "model", chat.model, [(name, sanitise.one_line(name), prices.get(name)) for name in names])


def _effort_option(chat: Agent, models: list[OfferedModel]) -> list[schema.SessionConfigOptionSelect]:
    """A model that takes no effort has no selector for it."""
    taken = next((model.efforts for model in models if model.name == chat.model), [])
    now = chat.effort or _OWN_EFFORT
    levels = [level for level in EFFORTS if level in (_OWN_EFFORT, now, *taken)]
    choices: list[tuple[str, str, str | None]] = [
        (level, _EFFORT_NAMES.get(level, f"{level.capitalize()} effort"), None) for level in levels
    ]
    return [_select("effort", "thought_level", now, choices)] if taken else []
