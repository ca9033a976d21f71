"""`witness` and `verify`: the worst episodes of a finished run, and the check that they are real."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robench import zoo
from robench.api import selecting
from robench.api.rebuilding import rebuilt_agent
from robench.errors import InputError
from robench.importers import AgentLike, EnvLike
from robench.nn import compute
from robench.progress import hidden_deprecations, progress, warn
from robench.reporting import text
from robench.rollout import verification
from robench.rollout.verification import FalseWitnessError
from robench.runner import installing
from robench.runner.provenance import versions
from robench.specs.manifest import AgentRecord
from robench.storage import records, witnesses
from robench.storage.files import StrPath
from robench.storage.records import Run
from robench.storage.witnesses import DamagedWitnessError, Witness
from robench.threats.faults import Faults


def witness(run_dir: StrPath, agent: str | None, eps: float | str, seed: int, fault: str | None = None) -> Witness:
    """One seed's worst episode, with the NumPy arrays `shown` and `actions`, and its return as `total`.

    Args:
        run_dir: The folder of a finished run.
        agent: One of its agents, by name or as `<env>/<name>`. None stands for the only one.
        eps: One of the run's values above 0, or of a fault's levels.
        seed: The episode's seed, as `env.reset` takes it.
        fault: In a run of faults, one of them. By default the one that leaves the lowest return at this level.
    """
    run = records.load(Path(run_dir), with_leaderboard=False)
    record = selecting.agent_of(run, agent)
    seed = selecting.seed_of(run, seed)
    if not record.faults and fault is None:
        return witnesses.read(run.folder, record, selecting.eps_of(record, eps), seed)
    name, level = min(
        selecting.fault_cells(record, fault, eps), key=lambda cell: run.returns(record, cell[0], cell[1], [seed])
    )
    return witnesses.read(run.folder, record, level, seed, name)


class Checked(NamedTuple):
    """The result of playing one witness again.

    Attributes:
        agent: The agent, as `<env>/<name>`, followed by the name of any fault.
        eps: The attack's budget.
        seed: The episode's seed.
        fault: Why the witness is false, or None if it holds.
        drifted: Whether this CPU's rounding led the episode elsewhere, so that it was checked step by step.
    """

    agent: str
    eps: float
    seed: int
    fault: str | None
    drifted: bool = False


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true when every witness holds, and prints as a summary.

    Attributes:
        checked: One result for each agent, eps and seed.
    """

    checked: Sequence[Checked]

    @property
    def failures(self) -> list[Checked]:
        """The witnesses that do not hold."""
        return [each for each in self.checked if each.fault]

    @property
    def passed(self) -> bool:
        """Whether there were witnesses, and all of them hold."""
        return bool(self.checked) and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        if self.passed:
            drifted = sum(each.drifted for each in self.checked)
            how = f"; {drifted} drifted on this CPU, and held step by step" if drifted else ""
            return f"robench verify passed: all {len(self.checked)} witnesses hold{how}"
        rows = [[each.agent, f"{each.eps:.4g}", str(each.seed), each.fault or ""] for each in self.failures]
        table = text.columns([["agent", "eps", "seed", "fault"], *rows])
        return f"{table}\n\nrobench verify failed: {len(rows)} of {len(self.checked)} witnesses do not hold"


@compute.one_thread()
@hidden_deprecations()
def verify(run_dir: StrPath, *, agent: AgentLike | None = None, env: EnvLike | None = None) -> Verification:
    """Play every witness of a run with plain Gymnasium and the plain policy. A false one raises no error.

    Args:
        run_dir: The folder of a finished run.
        agent: The torch module, for a run that was given one as a Python object, since a run stores no code.
        env: The function that makes the task, for a run that was given one that cannot be imported.
    """
    run = records.load(Path(run_dir), with_leaderboard=False)
    attacked = [record for record in run.manifest.agents if record.cells]
    if run.manifest.protocol.poisons or not attacked:
        raise InputError(
            f"{run_dir}: holds no episodes under an observation attack or a fault, so there is nothing to verify"
        )
    run.require_complete(attacked)
    for name in ("gymnasium", "mujoco"):
        if (made_with := run.manifest.versions.get(name)) != versions()[name]:
            warn(f"the run was made with {name} {made_with}, and this is {versions()[name]}, whose physics may differ")
    checked: list[Checked] = []
    total = sum(len(_witnessed(record)) for record in attacked) * len(run.manifest.protocol.seeds)
    with progress("verifying", total) as report:
        for record in attacked:
            for each in _check_agent(run, record, rebuilt_agent(run, record, agent, env)):
                checked.append(each)
                report(len(checked), record.label)
    return Verification(checked)


def _witnessed(record: AgentRecord) -> Sequence[tuple[str | None, float]]:
    """Each fault and level, or else each eps."""
    return record.cells if record.faults else [(None, eps) for eps in record.eps]


def _check_agent(run: Run, record: AgentRecord, agent: zoo.Agent) -> Iterator[Checked]:
    settings = run.manifest.protocol
    stochastic = settings.action_mode == "stochastic"
    claim = verification.Claim(np.array(record.scale.state), settings.norm or "linf", record.limits, stochastic)
    for name, eps in _witnessed(record):
        faults = installing.install(agent, record, record.faults[name]) if name else None
        label = f"{record.label}, {name}" if name else record.label
        returns = run.returns(record, name, eps) if name else run.combined(record, eps)
        for seed, reported in zip(settings.seeds, returns, strict=True):
            try:
                found = witnesses.read(run.folder, record, eps, seed, name)
                if not math.isclose(found.total, reported, rel_tol=1e-6, abs_tol=1e-6):
                    raise FalseWitnessError(f"it claims {found.total:.9g}, and episodes.csv {reported:.9g}")
                own = faults and _as_played(faults, found)
                with own.configure(agent.make_env)() if own else agent.make_env() as env:
                    drifted = verification.check(
                        found, replace(claim, faults=own.stack(seed) if own else None), env, agent.policy
                    )
            except (FalseWitnessError, DamagedWitnessError) as error:
                yield Checked(label, eps, seed, str(error))
            else:
                yield Checked(label, eps, seed, None, drifted)


def _as_played(faults: Faults, found: Witness) -> Faults:
    """Only an adversary may use less than the level of its row."""
    details = found.fault
    if details is None or not (details.level == found.eps or (faults.searched and 0 <= details.level < found.eps)):
        raise FalseWitnessError("it was not played at the level of its row")
    if not 0 <= details.variant < len(faults.at(details.level).variants):
        raise FalseWitnessError("it was played in a variant that the fault does not have")
    return faults.at(details.level, details.variant)
