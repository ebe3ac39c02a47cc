"""What a scan found. It is stored with the tree, so a restart or a later edit changes nothing that agents are told."""

from msgspec import Struct, field

from fleetd.protocol.agents import Effort
from fleetd.protocol.results import Unused


class Instruction(Struct, frozen=True, omit_defaults=True):
    """`label` is the file's path from the top of the project, or from `~`. With `paths`, it is a rule for those."""

    label: str
    text: str
    paths: tuple[str, ...] = ()  # globs from the top of the project


class Prompt(Struct, frozen=True, omit_defaults=True):
    """A skill, which has a `folder`, or a saved command."""

    name: str
    description: str
    body: str
    folder: str = ""
    arguments: str = ""  # a hint for the person
    for_model: bool = False
    for_person: bool = True


class Role(Struct, frozen=True, omit_defaults=True):
    """The tools are patterns of fleetd's own names. With no `tools`, it may use all that are not `denied`."""

    name: str
    label: str
    description: str
    prompt: str
    tools: tuple[str, ...] | None = None
    denied: tuple[str, ...] = ()
    model: str | None = None
    effort: Effort | None = None
    max_steps: int | None = None
    skills: tuple[str, ...] = ()
    worktree: bool = False
    read_only: bool = False


class Denied(Struct, omit_defaults=True):
    """What the deny rules come to. `hide` and `protect` are as in a tree's grants."""

    rules: int = 0
    hide: list[str] = []
    protect: list[str] = []
    tools: list[str] = []
    skipped_files: list[str] = []  # the labels of settings files that cannot be used, whose rules do not hold


class Setup(Struct, omit_defaults=True):
    folder: str = ""  # where the tree started. It is empty for a tree from before set-ups were stored
    instructions: list[Instruction] = []
    skills: dict[str, Prompt] = {}
    commands: dict[str, Prompt] = {}
    roles: dict[str, Role] = {}
    denied: Denied = field(default_factory=Denied)
    skill_dirs: list[str] = []  # the real folders that hold skills
    mcp_servers: list[str] = []  # the names of those in other agents' files
    unused: list[Unused] = []

    def typed(self) -> dict[str, Prompt]:
        """What `/NAME` can run. A skill wins over a command of the same name."""
        return {name: each for name, each in (self.commands | self.skills).items() if each.for_person}
