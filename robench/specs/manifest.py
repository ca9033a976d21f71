"""`run.json`: the protocol of a run, complete enough to replay it on other weights."""

from typing import Annotated, Literal

from pydantic import Field

from robench.specs.base import FORMAT_VERSION, Positive, Seed, Spec
from robench.specs.suite import Budget
from robench.specs.task import Scale, Task

MANIFEST = "run.json"
REPLAY = "replay"  # the folder of a run that holds its agents' weights and its prepared attacks
FileName = Annotated[str, Field(pattern=r"^[\w-][\w.-]*$")]


class Protocol(Spec):
    """What all agents of a run share. The episodes' seeds count up from `seed`."""

    suite: str
    norm: Literal["linf"]
    budget_name: str
    budget: Budget
    seed: Seed
    action_mode: Literal["deterministic", "stochastic"]
    bounds: tuple[str, ...]
    own_critics: bool = False

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.budget.episodes)


class Exposure(Spec):
    """The threat that one agent faces. `eps` leaves out 0, and attacks are prepared for all of `prepared_eps`."""

    scale: Scale
    scale_source: str
    limits: tuple[float, float] | None = None
    eps: tuple[Positive, ...]
    prepared_eps: tuple[Positive, ...]
    attacks: tuple[str, ...]


class Entry(Exposure):
    """One agent of a run. `stored` and the files of `prepared` lie in the run's replay folder."""

    agent: str
    method: str
    task: Task
    train_seed: int | None = None
    weights_sha256: str
    structure: str = ""  # of a user's own module
    task_sample: tuple[float, ...] = ()  # what a few seeded steps give, unless it is a stock task
    hides_gradients: bool = False
    stored: FileName
    prepared: dict[str, tuple[FileName, ...]] = {}
    not_applicable: dict[str, str] = {}
    notes: dict[str, str] = {}

    @property
    def key(self) -> tuple[str, str]:
        return self.task.env, self.agent

    @property
    def label(self) -> str:
        return "/".join(self.key)

    @property
    def played(self) -> list[str]:
        """The attacks that applied."""
        return [attack for attack in self.attacks if attack not in self.not_applicable]


class Manifest(Spec):
    format_version: int = FORMAT_VERSION
    protocol: Protocol
    agents: Annotated[tuple[Entry, ...], Field(min_length=1)]
    versions: dict[str, str]
