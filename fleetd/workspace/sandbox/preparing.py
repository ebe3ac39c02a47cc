"""Getting an agent's folders and policy ready for its next command. What has not changed is not worked out again."""

import os
import threading

from msgspec.structs import replace

from fleetd.protocol.toolchain import without_secrets
from fleetd.workspace.paths import lookups
from fleetd.workspace.paths.confine import check_in_place
from fleetd.workspace.sandbox import dependencies, hard_links
from fleetd.workspace.sandbox.command import Command
from fleetd.workspace.sandbox.live_mounts import Layout, layout_of
from fleetd.workspace.sandbox.mounts import Mounts
from fleetd.workspace.sandbox.policy import SHARED, Policy, build_policy, host_sockets, shown_among
from fleetd.workspace.sandbox.scratch import prepare_scratch
from fleetd.workspace.sandbox.tracked_hooks import runs_git

# Nobody is there to page, edit or type a password.
_UNATTENDED = {
    "TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "GIT_PAGER": "cat", "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0", "PYTHONUNBUFFERED": "1",
}  # fmt: skip


class Policies:
    """The policies of one agent's commands."""

    def __init__(self) -> None:
        self._last = lookups.Remembered[tuple[Policy, Layout]]()
        self._policy: Policy | None = None
        self._sockets: frozenset[bytes] = frozenset()

    def still_holds(self, policy: Policy | None) -> bool:
        return policy is self._policy and self._last.is_current()

    def without_links(self, command: Command, *, overlays: bool, alone: bool) -> tuple[Policy, Layout]:
        """The policy before hard links are dealt with, which changes none of the person's files. This blocks."""
        sockets = host_sockets()

        def build() -> tuple[Policy, Layout]:
            prepare_folders(command)
            policy = build_policy(command, environment(command, SHARED), sockets, overlays=overlays, alone=alone)
            return policy, layout_of(policy.mounts)

        if last := self._policy:
            needs_own_hooks = last.protection.hooks and (command.network or runs_git(command))
            if needs_own_hooks or shown_among(sockets - self._sockets, last.mounts):
                self._last = lookups.Remembered()
        self._sockets, key = sockets, (command.grants, dependencies.to_copy(command), overlays, alone)
        self._policy, layout = self._last.get(build, key)
        return self._policy, layout

    def of(self, command: Command, stop: threading.Event, *, overlays: bool, alone: bool) -> tuple[Policy, Layout]:
        """This blocks, and gives up early once `stop` is set."""
        policy, layout = self.without_links(command, overlays=overlays, alone=alone)
        notes = hard_links.separate(mounts := Mounts(like=policy.mounts), command, stop)
        if not notes and mounts.is_like(policy.mounts):
            return policy, layout
        return replace(policy, mounts=mounts, notes=policy.notes + notes), layout_of(mounts)


def prepare_folders(command: Command) -> None:
    check_in_place(command.workspace.root)
    prepare_scratch(command)
    dependencies.copy_where_needed(command)


def environment(command: Command, shared: str) -> dict[str, str]:
    """`shared` is where the command finds its scratch folder's shared part."""
    passed = {name: command.env[name] for name in command.passed}
    env = _UNATTENDED | without_secrets(command.env) | passed | {"FLEETD_AGENT": command.agent}
    return env | {"PATH": f"{shared}/bin:{command.env.get('PATH') or os.defpath}"}
