"""`run.json`: the protocol of a run, complete enough to replay it on other weights."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from robench.specs.base import Positive, Seed, Spec
from robench.specs.faced import COMBINED, FacedThreat, RowName
from robench.specs.facts import PolicyFacts, TaskFacts, declared
from robench.specs.faults import OWN_SCALE, TASK_SCALE, FaultRecord
from robench.specs.fragility import Fragility
from robench.specs.poison import PoisonBudget
from robench.specs.smoothing import MedianSmoothing
from robench.specs.suite import Budget, Norm, Published, RewardFloor, Span
from robench.specs.task import NamedParts, Scale, Task, documented_termination, family
from robench.specs.threat import Limits, ThreatIdentity
from robench.specs.trpo import Poison
from robench.storage.formats import Content

MANIFEST = "run.json"
REPLAY = "replay"  # the folder of a run that holds its agents' weights and its prepared attacks
FileName = Annotated[str, Field(pattern=r"^[\w-][\w.-]*$")]


class RunSettings(Spec):
    """What all agents of a run share. The episodes' seeds count up from `seed`."""

    suite: str
    norm: Norm | None = None  # a poison suite has none
    budget_name: str
    budget: Budget | PoisonBudget
    seed: Seed
    action_mode: Literal["deterministic", "stochastic"]
    bounds: tuple[str, ...] = ()
    own_critics: bool = False
    units: Literal["task", "agent"] = "task"  # whose scale eps multiplies
    faults: bool | None = None  # whether the suite is one of faults

    @property
    def poisons(self) -> bool:
        return isinstance(self.budget, PoisonBudget)

    @property
    def unit(self) -> str:
        """What eps multiplies, in words."""
        if self.poisons:
            return "share of rewards"
        return OWN_SCALE if self.units == "agent" else TASK_SCALE

    @property
    def attack_budget(self) -> Budget:
        assert isinstance(self.budget, Budget)
        return self.budget

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.budget.episodes)


class ThreatSettings(Spec):
    """The threat that one agent faces. `eps` leaves out 0, and attacks are prepared for all of `prepared_eps`.

    In a suite of faults `eps` is empty, since each of `faults` has levels of its own.
    """

    scale: Scale = Scale(state=())
    scale_source: str = ""
    limits: Limits | None = None
    floor: RewardFloor | None = None
    span: Span | None = None
    published: Published | None = None
    eps: tuple[Positive, ...]
    prepared_eps: tuple[Positive, ...] = ()
    task_eps: float | None = None  # what a suite's multiples multiply
    smoothing: MedianSmoothing | None = None  # what the agent is played behind, on this scale
    attacks: tuple[str, ...]
    faults: dict[str, FaultRecord] = {}
    sensors: NamedParts = {}  # those that the suite names
    motors: NamedParts = {}
    task_facts: TaskFacts = TaskFacts()  # at first what the suite declares and the scale; a finished run has them all

    def threats(self, settings: RunSettings) -> list[FacedThreat]:
        """List what the agent faced: each of its faults, or else the one threat that all its attacks play."""
        if self.faults:
            return [FacedThreat(name, fault) for name, fault in self.faults.items()]
        meaning = "the worst poison" if settings.poisons else "the worst observation attack"
        about = FaultRecord(parts=(), levels=self.eps, unit=settings.unit, meaning=meaning)
        adversaries = tuple(RowName.parse(row) for row in self.attacks)
        return [FacedThreat(COMBINED, about, combined=True, adversaries=adversaries)]

    def only(self, name: str, levels: Sequence[float]) -> Self:
        """Keep only the threat of this name, at other levels. Attacks stay prepared for the present eps."""
        changes = {
            "eps": tuple(levels) if name == COMBINED else (),
            "prepared_eps": self.prepared_eps or self.eps,
            "faults": {name: self.faults[name].at(tuple(levels))} if name in self.faults else {},
        }
        return self.model_copy(update=changes)


class HugeEps(Spec):
    """The mean return of the first episodes under the `action` attack at an eps that no agent should survive."""

    eps: float
    episodes: int
    mean: float


class Convergence(Spec):
    """How far the search's mean return fell, at one eps, during the second half of its steps."""

    eps: float
    late_gain: float
    settled: bool = False  # whether it stopped because nothing paid any more, and not for want of steps


class WitnessFile(Spec):
    """A file in the run's witnesses folder, with the worst episodes of these seeds."""

    eps: float
    seeds: tuple[int, ...]
    file: FileName
    sha256: str
    fault: str | None = None


class AgentRecord(ThreatSettings):
    """One agent of a run. `stored` and the files of `prepared` lie in the run's replay folder.

    In a poison suite the agent is a `recipe`, trained once for each of `train_seeds`. `costs` gives each attack's
    simulator steps by stage, and `failed` the cause for each attack, or other work, that did not finish.
    """

    agent: str
    method: str
    task: Task
    policy_facts: PolicyFacts = PolicyFacts()
    train_seed: int | None = None
    train_settings: str | None = None
    train_seeds: tuple[int, ...] = ()
    recipe: dict[str, Any] | None = None
    poisons: dict[str, Poison] = {}
    informed: bool = False
    weights_sha256: str = ""
    structure: str = ""  # of a user's own module
    task_sample: tuple[float, ...] = ()  # what a few seeded steps give, unless it is a stock task
    deterministic: bool | None = None  # whether an episode follows from its start and the perturbations alone
    recurrent: bool = False
    hides_gradients: bool = False
    constant: bool = False
    falsified: Literal["bounds", "return"] | None = None  # which kind of its certificates a search got past
    huge_eps: HugeEps | None = None
    stored: FileName | None = None
    prepared: dict[str, tuple[FileName, ...]] = {}
    not_applicable: dict[str, str] = {}
    notes: dict[str, str] = {}
    costs: dict[str, dict[str, int]] = {}
    failed: dict[str, str] = {}
    convergence: tuple[Convergence, ...] = ()
    added_eps: tuple[Positive, ...] | None = None  # those beside the grid that narrow down where the agent breaks
    witnesses: tuple[WitnessFile, ...] = ()
    fragility: tuple[Fragility, ...] | None = None  # of each fall of a robot that the search found
    random_return: float | None = None  # a random policy's mean, where `span` does not give it
    factory: str | None = None  # the package.module:name that made a user's own module
    # A key for each file that the user's task, attacks and faults use, by their names, and for the module's files.
    code: dict[str, dict[str, str]] | None = None
    policy_code: dict[str, str] | None = None
    release: str | None = None  # the robench that measured it, in a merged run whose agents differ in that

    @property
    def key(self) -> tuple[str, str]:
        return self.task.env, self.agent

    @property
    def label(self) -> str:
        return "/".join(self.key)

    @property
    def played(self) -> list[str]:
        """The attacks that applied, and finished."""
        return [attack for attack in self.attacks if attack not in self.not_applicable | self.failed]

    @property
    def cells(self) -> list[tuple[str, float]]:
        """Each attack or fault that was played, with each of its eps or levels."""
        if self.faults:
            return [(name, level) for name in self.played for level in self.faults[name].levels]
        return [(attack, eps) for eps in self.eps for attack in self.played]

    @property
    def curve_eps(self) -> list[float]:
        """Every eps that has a worst case, in rising order."""
        return sorted([*self.eps, *(self.added_eps or ())])

    @property
    def random_level(self) -> float | None:
        """A random policy's mean return, from which the share of the clean return that is kept is measured."""
        return self.span[0] if self.span else self.random_return

    def threat_identity(self, settings: RunSettings, unseen: Collection[int] = ()) -> ThreatIdentity:
        """What one unit of eps allows, with a scale of 0 for the `unseen` inputs."""
        weights = self.scale.state
        if len(weights) > 1:
            weights = tuple(0.0 if place in unseen else weight for place, weight in enumerate(weights))
        return ThreatIdentity.of(settings.norm, weights, self.limits, self.task.wrappers)

    def behaves_as(self, sample: Sequence[float]) -> bool:
        """Whether `sample` is of this agent's task. Other CPUs differ in the last digits only."""
        close = partial(math.isclose, rel_tol=1e-3, abs_tol=1e-4)
        return len(sample) == len(self.task_sample) and all(map(close, self.task_sample, sample))

    def code_change(self, code: Mapping[str, Mapping[str, str]]) -> str | None:
        """In words, how another run's `code` differs from this one's. None if it does not, or if that is unknown."""
        for name, ours in (self.code or {}).items():
            if changed := changed_files(ours, code.get(name, {})):
                effect = "give other observations or rewards" if name == self.task.env else "act in another way"
                return f"{name} may {effect} after a change to {' and to '.join(changed)}"
        return None


def changed_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Those of both sides whose keys differ. A file comes or goes only with a change to one that names it."""
    return [name for name in old if name in new and old[name] != new[name]]


# Tasks that draw nothing at random after their reset, when made without arguments.
_DETERMINISTIC_FAMILIES = (
    "Acrobot", "Ant", "CartPole", "HalfCheetah", "Hopper", "Humanoid", "InvertedDoublePendulum", "InvertedPendulum",
    "MountainCar", "MountainCarContinuous", "Pendulum", "Reacher", "Swimmer", "Walker2d",
)  # fmt: skip


def _to_version_2(content: Content) -> Content:
    """Version 1 did not note which tasks are deterministic. It stays unknown but for Gymnasium's own."""
    upgraded = copy.deepcopy(content)
    with suppress(AttributeError, KeyError, TypeError):  # validation names what is wrong with a damaged file
        for agent in upgraded["agents"]:
            env, builtin = agent["task"]["env"], not agent.get("task_sample")
            if upgraded["protocol"]["action_mode"] == "stochastic" or agent.get("train_seeds"):
                agent["deterministic"] = False
            elif builtin and (family(env) in _DETERMINISTIC_FAMILIES or env.endswith("NoFrameskip-v4")):
                agent["deterministic"] = True
    return upgraded


def _to_version_3(content: Content) -> Content:
    """Version 2 stored no facts. What an early end means follows from the id of one of Gymnasium's own tasks.

    It also said only in a note that a fault's search was still gaining.
    """
    upgraded = copy.deepcopy(content)
    with suppress(AttributeError, KeyError, TypeError):  # validation names what is wrong with a damaged file
        for agent in upgraded["agents"]:
            meaning = documented_termination(agent["task"]["env"])
            if meaning and not agent.get("task_sample"):
                agent["task_facts"] = {"termination": declared(meaning, "Gymnasium").plain()}
            for fault in agent.get("faults", {}).values():
                notes = zip(fault["levels"], fault.get("notes", ()), strict=False)
                if gaining := [level for level, note in notes if "the search was still gaining" in note]:
                    fault["unconverged"] = gaining
    return upgraded


def _to_version_4(content: Content) -> Content:
    """Version 3 added no eps to the grid."""
    return content


class Manifest(Spec):
    upgrades = (_to_version_2, _to_version_3, _to_version_4)

    format_version: int = 4
    protocol: RunSettings
    agents: Annotated[tuple[AgentRecord, ...], Field(min_length=1)]
    versions: dict[str, str]
