"""Running a worker's check, which is the command that must pass before it is `done`."""

import re
from collections.abc import Callable
from weakref import WeakKeyDictionary

from fleetd.fleet import finishing
from fleetd.fleet.findings import clip
from fleetd.fleet.records import AgentRecord
from fleetd.fleet.tree import Tree
from fleetd.protocol.errors import invalid
from fleetd.protocol.events import SentBackEvent
from fleetd.protocol.results import CHECK_CANNOT_START
from fleetd.runtime.commands import Commands
from fleetd.runtime.committer import Committer
from fleetd.runtime.secrets import AgentSecrets
from fleetd.workspace.results import ToolResult
from fleetd.workspace.secrets.masking import Secrets

TRIAL_SECONDS = 1.0
# The shell's complaints about the command's own words, and those of make and npm about a name in it.
_CANNOT_START = re.compile(
    r"^(?:bash|/\.fleetd/[\w./-]+): (?:-c: |eval: )?line \d+: (?:(?P<word>\S+): (?:command not found|No such file or "
    r"directory|Permission denied|Is a directory)$|syntax error|unexpected EOF).*"
    r"|^make: \*\*\* No rule to make target [`'](?P<target>[^']+)'\.  Stop\.$"
    r'|^npm (?:error|ERR!) Missing script: "(?P<script>[^"]+)"',
    re.MULTILINE,
)
_LINE_CHARS = 200


class Checks:
    def __init__(
        self, committer: Committer, commands: Commands, secrets_of: Callable[[Tree, AgentRecord], AgentSecrets]
    ) -> None:
        self._committer, self._commands, self._secrets_of = committer, commands, secrets_of
        self._tried: WeakKeyDictionary[Tree, set[str]] = WeakKeyDictionary()

    async def try_to_start(self, tree: Tree, agent: AgentRecord) -> None:
        """Before anything is spent, run the check for a moment with no way to change anything. Raises for a typo."""
        if agent.check is None or agent.spent.tokens or agent.turns > 1:
            return
        command, tried = agent.check.command, self._tried.setdefault(tree, set())
        if command not in tried:
            result = await self._run(tree, agent, command, TRIAL_SECONDS, is_trial=True)
            for found in _CANNOT_START.finditer(result.text if result.is_error else ""):
                name = found["word"] or found["target"] or found["script"] or ""
                # A missing file that is not the program itself may be one that the agent is to make.
                if re.search(rf"(?:^|&&|;) *{re.escape(name)}" if "/" in name else re.escape(name), command):
                    said = re.sub(r"^\S+: .*?line \d+: ", "", found[0])
                    raise invalid(f"{CHECK_CANNOT_START} ({said}): correct `until`, and spawn again")
            tried.add(command)

    async def run(self, tree: Tree, agent: AgentRecord) -> ToolResult:
        assert agent.check is not None
        finishing.begin_check(tree, agent)
        self._committer.commit(tree)
        return await self._run(tree, agent, agent.check.command, agent.check.timeout, is_trial=False)

    async def _run(self, tree: Tree, agent: AgentRecord, text: str, timeout: float, *, is_trial: bool) -> ToolResult:
        secrets = self._secrets_of(tree, agent)

        async def to_mask(output: str) -> Secrets:
            return await secrets.refresh(scan=True)

        return await self._commands.run_apart(tree, agent, text, timeout, to_mask, is_trial=is_trial)

    def reject(
        self, tree: Tree, agent: AgentRecord, result: ToolResult, states: tuple[str, str], note: str = "", how: str = ""
    ) -> None:
        """Send the worker back with the output of a check that failed. The person sees `how` it failed too."""
        assert agent.check is not None
        *output, ending = [line.strip() for line in result.text.splitlines() if line.strip()]
        hint = ": ".join([ending.strip("[]"), *(clip(line, _LINE_CHARS) for line in output[-1:])])
        advice = f"{note}Mend the cause, and not the check. The output of `{agent.check.command}`:\n\n{result.text}"
        self.send_back(tree, agent, f"the check failed ({hint}){how}", advice, states)

    def send_back(self, tree: Tree, agent: AgentRecord, why: str, advice: str, states: tuple[str, str]) -> None:
        self._committer.events.emit(agent, SentBackEvent(agent=agent.id, tree=tree.id, reason=why))
        finishing.send_back(tree, agent, why, advice, states)
        self._committer.commit(tree)
