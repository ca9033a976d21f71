"""`witness` and `verify`: the worst episodes of a finished run, and the check that they are real."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robench import zoo
from robench.bounds.precision import full_precision
from robench.envs import TaskFactory
from robench.errors import InputError
from robench.importers import AgentLike, EnvLike
from robench.nn import compute
from robench.planning import installation, threat_settings
from robench.progress import hidden_deprecations, progress, warn
from robench.reporting import text
from robench.rollout import Outcome, repeating, verification
from robench.rollout.verification import FalseWitnessError
from robench.runner import Plan, Subject, Workspace
from robench.runner.evaluation import batch_size
from robench.runner.execution.workers import Resources
from robench.runner.plan import batches
from robench.runner.provenance import versions
from robench.specs.faced import COMBINED
from robench.specs.manifest import AgentRecord
from robench.specs.threat import ends
from robench.storage import records, stored_names, tolerances, witnesses
from robench.storage.files import StrPath
from robench.storage.records import CLEAN, Run
from robench.storage.tolerances import Tolerance
from robench.storage.witnesses import DamagedWitnessError, Witness
from robench.studies import selection
from robench.studies.agent_request import many
from robench.studies.stored_run import FAULT, check_stored_task, rebuilt_agent
from robench.threats.faults import Faults

SHOWN_MISMATCHES = 20


def witness(
    run_dir: StrPath,
    agent: str | None,
    eps: float | str,
    seed: int,
    fault: str | None = None,
    *,
    env: EnvLike | None = None,
) -> Witness:
    """One seed's worst episode, with the NumPy arrays `shown` and `actions`, and its return as `total`.

    Args:
        run_dir: The folder of a finished run.
        agent: One of its agents, by name or as `<env>/<name>`. None stands for the only one.
        eps: One of the run's values above 0, or of a fault's levels.
        seed: The episode's seed, as `env.reset` takes it.
        fault: In a run of faults, one of them. By default the one that leaves the lowest return at this level.
        env: The function that makes the task, if it cannot be imported. Only images need it, since the frames that
            an attack left alone are not stored.
    """
    run = records.load(Path(run_dir), with_leaderboard=False)
    record = selection.agent_of(run, agent)
    seed = selection.seed_of(run, seed)
    if not record.faults and fault is None:
        found = witnesses.read(run.folder, record, selection.eps_of(record, eps), seed)
        return found if found.changed is None else _with_every_frame(run, record, found, env)
    name, level = min(
        selection.fault_cells(record, fault, eps), key=lambda cell: run.returns(record, cell[0], cell[1], [seed])
    )
    return witnesses.read(run.folder, record, level, seed, name)


def _with_every_frame(run: Run, record: AgentRecord, found: Witness, env: EnvLike | None) -> Witness:
    """Play the witness's actions again, for the observations that were not changed."""
    check_stored_task(run.folder, record, env)
    shown = np.empty((len(found.actions), *found.shown.shape[1:]), np.float32)
    total = 0.0
    with TaskFactory(record.task, env if callable(env) else None)() as task:
        observation, _ = task.reset(seed=found.seed)
        for time, action in enumerate(found.actions):
            shown[time] = found.shown_at(time, observation)
            observation, reward, *_ = task.step(action.copy())
            total += float(reward)
    if not math.isclose(total, found.total, rel_tol=1e-6, abs_tol=1e-6):
        raise InputError(f"{run.folder}: {record.task.env} no longer repeats this witness; make the run again")
    return found._replace(shown=shown, changed=None)


class Checked(NamedTuple):
    """The result of playing one witness, or one clean episode, again.

    Attributes:
        agent: The agent, as `<env>/<name>`, followed by the name of any fault.
        eps: The attack's budget.
        seed: The episode's seed.
        fault: Why the episode is false, or None if it holds.
        drifted: Whether this CPU's rounding led the episode elsewhere. A witness was then checked step by step.
    """

    agent: str
    eps: float
    seed: int
    fault: str | None
    drifted: bool = False


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true when everything holds, and prints as a summary.

    Attributes:
        checked: One result for each witness: for each agent, eps and seed.
        clean: One result for each clean episode.
        mismatches: Each figure of the tables that does not follow from the episodes, in words.
        all_figures: False for a run of another release, whose intervals and ranks cannot be computed again.
    """

    checked: Sequence[Checked]
    clean: Sequence[Checked] = ()
    mismatches: Sequence[str] = ()
    all_figures: bool = True

    @property
    def failures(self) -> list[Checked]:
        """The witnesses and the clean episodes that do not hold."""
        return [each for each in (*self.checked, *self.clean) if each.fault]

    @property
    def passed(self) -> bool:
        """Whether there were witnesses, all episodes hold, and the tables follow from them."""
        return bool(self.checked) and not self.failures and not self.mismatches

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self._why_passed() if self.passed else self._why_failed()

    def _why_passed(self) -> str:
        witnessed = f"robench verify passed: all {len(self.checked)} witnesses hold"
        if drifted := sum(each.drifted for each in self.checked):
            witnessed += f"; {drifted} drifted on this CPU, and held step by step"
        clean = f"all {len(self.clean)} clean episodes repeat"
        if drifted := sum(each.drifted for each in self.clean):
            clean += f", {drifted} of them only within what this CPU's rounding can change"
        tables = "the tables follow from the episodes"
        if not self.all_figures:
            tables = "the CSV tables' returns follow from the episodes; their intervals and ranks are another release's"
        return f"{witnessed}\n{clean}, and {tables}"

    def _why_failed(self) -> str:
        parts = []
        counts = []
        if self.failures:
            rows = [[each.agent, f"{each.eps:.4g}", str(each.seed), each.fault or ""] for each in self.failures]
            parts.append(text.columns([["agent", "eps", "seed", "fault"], *rows]))
        for results, kind in ((self.checked, "witnesses"), (self.clean, "clean episodes")):
            if false := sum(bool(each.fault) for each in results):
                counts.append(f"{false} of {len(results)} {kind} do not hold")
        if self.mismatches:
            parts.append("\n".join(map(text.printable, self.mismatches[:SHOWN_MISMATCHES])))
            counts.append(f"the tables differ from the episodes in {len(self.mismatches)} place(s)")
        return "\n\n".join([*parts, f"robench verify failed: {', and '.join(counts) or 'there are no witnesses'}"])


@compute.one_thread()
@full_precision()
@hidden_deprecations()
def verify(
    run_dir: StrPath, *, agent: AgentLike | Sequence[AgentLike] | None = None, env: EnvLike | None = None
) -> Verification:
    """Play a run's witnesses and clean episodes again, and check its tables against them. A false one raises no error.

    Args:
        run_dir: The folder of a finished run, or of robots' margins, whose falls are then played too.
        agent: The torch modules that the run was given as Python objects, since a run stores no code.
        env: The function that makes the task, for a run that was given one that cannot be imported.
    """
    folder = Path(run_dir)
    margins = tolerances.load(folder) if tolerances.holds_no_run(folder) else []
    parts = []
    for run_folder in tolerances.runs_in(folder):
        own = [each for each in margins if tolerances.robot_folder(folder, each.env, each.agent) == run_folder]
        parts.append(_verify_run(run_folder, own, many(agent), env))
    return Verification(
        [each for part in parts for each in part.checked],
        [each for part in parts for each in part.clean],
        [each for part in parts for each in part.mismatches],
        all(part.all_figures for part in parts),
    )


def _verify_run(
    run_dir: Path, margins: Sequence[Tolerance], modules: Sequence[AgentLike], env: EnvLike | None
) -> Verification:
    from robench.reporting import consistency  # it needs Matplotlib, and `witness` does not

    run = records.load(run_dir, with_leaderboard=False)
    attacked = [record for record in run.manifest.agents if record.cells]
    if run.manifest.protocol.poisons or not attacked:
        raise InputError(
            f"{run_dir}: holds no episodes under an observation attack or a fault, so there is nothing to verify"
        )
    run.require_complete(run.manifest.agents)
    for name in ("gymnasium", "mujoco"):
        if (made_with := run.manifest.versions.get(name)) != versions()[name]:
            warn(f"the run was made with {name} {made_with}, and this is {versions()[name]}, whose physics may differ")
    checked: list[Checked] = []
    total = sum(len(_witnessed(run, record)) for record in attacked) * len(run.manifest.protocol.seeds)
    clean: list[Checked] = []
    with progress("verifying", total) as report:
        for record in run.manifest.agents:
            rebuilt = threat_settings.as_played(_rebuilt(run, record, modules, env), record)
            for each in _check_agent(run, record, rebuilt):
                checked.append(each)
                report(len(checked), record.label)
            checked += [each for margin in margins for each in _check_falls(run, record, rebuilt, margin)]
            clean += _check_clean(run, record, rebuilt, any(each.drifted for each in checked))
    return Verification(checked, clean, consistency.mismatches(run), consistency.is_of_this_release(run))


def _rebuilt(run: Run, record: AgentRecord, modules: Sequence[AgentLike], env: EnvLike | None) -> zoo.Agent:
    """Rebuild an agent from one of the user's `modules` that fits it, or else from what the run stores.

    Several defences may share one agent's weights, so the name and the structure decide among those that fit.
    """
    fitting: list[zoo.Agent] = []
    refusals = []
    for module in (*modules, None):
        if module is None and fitting:
            break
        try:
            fitting.append(rebuilt_agent(run, record, module, env))
        except InputError as refusal:
            refusals.append(refusal)
    if not fitting:
        raise refusals[0]
    return max(fitting, key=lambda agent: (agent.structure == record.structure, agent.card.name == record.agent))


def _check_clean(run: Run, record: AgentRecord, agent: zoo.Agent, simulator_drifts: bool) -> Iterator[Checked]:
    """The episodes are played in the run's own batches, since a network's last bits depend on its batch."""
    settings = run.manifest.protocol
    stochastic = settings.action_mode == "stochastic"
    rows = run.rows(record, CLEAN, 0.0)
    claimed = {row.seed: Outcome(row.total_reward, row.length, row.truncated, row.success) for row in rows}
    plan = Plan(Subject(agent), record, {}, Workspace(settings, run.folder, Resources()))
    for seeds in batches(settings.seeds, batch_size(plan)):
        claims = [claimed[seed] for seed in seeds]
        results = repeating.check(agent.policy, agent.make_env, seeds, claims, stochastic, simulator_drifts)
        yield from (Checked(record.label, 0.0, seed, *result) for seed, result in zip(seeds, results, strict=True))


def _witnessed(run: Run, record: AgentRecord) -> list[tuple[str | None, float]]:
    """List each threat that was played, by the name of its witnesses, with each of its levels."""
    played = [threat for threat in record.threats(run.manifest.protocol) if set(threat.sources) & set(record.played)]
    on_grid = [(threat.witness_name, level) for threat in played for level in threat.levels]
    return [*on_grid, *((None, eps) for eps in record.added_eps or ())]


def _check_agent(run: Run, record: AgentRecord, agent: zoo.Agent) -> Iterator[Checked]:
    settings = run.manifest.protocol
    stochastic = settings.action_mode == "stochastic"
    limits = ends(record.limits, agent.policy.observation_shape)
    claim = verification.Claim(np.array(record.scale.state), settings.norm or "linf", limits, stochastic)
    for name, eps in _witnessed(run, record):
        faults = installation.install(agent, record, record.faults[name]) if name else None
        label = f"{record.label}, {name}" if name else record.label
        rows = {row.seed: row for row in run.rows(record, name or COMBINED, eps)}
        for seed in settings.seeds:
            row = rows[seed]
            try:
                found = witnesses.read(run.folder, record, eps, seed, name)
                if not math.isclose(found.total, row.total_reward, rel_tol=1e-6, abs_tol=1e-6):
                    raise FalseWitnessError(f"it claims {found.total:.9g}, and episodes.csv {row.total_reward:.9g}")
                found = found._replace(truncated=row.truncated, success=row.success)
                own = faults and _as_played(faults, found)
                with own.configure(agent.make_env)() if own else agent.make_env() as env:
                    drifted = verification.check(
                        found, replace(claim, faults=own.stack(seed) if own else None), env, agent.policy
                    )
                if len(found.actions) != row.length:
                    raise FalseWitnessError(f"it lasts {len(found.actions)} steps, and episodes.csv {row.length}")
            except (FalseWitnessError, DamagedWitnessError) as error:
                yield Checked(label, eps, seed, str(error))
            else:
                yield Checked(label, eps, seed, None, drifted)


def _check_falls(run: Run, record: AgentRecord, agent: zoo.Agent, margin: Tolerance) -> Iterator[Checked]:
    """Check the falls behind a robot's margin. That of one sensor alone is held to the budget of all."""
    falls = [fall for fall in (margin.fall, *(sensor.fall for sensor in margin.sensors)) if fall]
    if not falls:
        return
    stored_names.check(margin.fault.parts[0].fault, FAULT, run.folder)
    faults = installation.install(agent, record, margin.fault)
    for fall in falls:
        entry = fall.witness
        (seed,) = entry.seeds
        try:
            found = witnesses.read_file(run.folder / tolerances.FALLS / entry.file, entry, seed)
            own = _as_played(faults, found)
            claim = verification.Claim(np.array(record.scale.state), "linf", None, False, own.stack(seed))
            with own.configure(agent.make_env)() as env:
                drifted = verification.check(found._replace(truncated=False), claim, env, agent.policy)
        except (FalseWitnessError, DamagedWitnessError) as error:
            yield Checked(f"{record.label}, {margin.attack}", entry.eps, seed, str(error))
        else:
            yield Checked(f"{record.label}, {margin.attack}", entry.eps, seed, None, drifted)


def _as_played(faults: Faults, found: Witness) -> Faults:
    """Only an adversary may use less than the level of its row."""
    details = found.fault
    if details is None or not (details.level == found.eps or (faults.searched and 0 <= details.level < found.eps)):
        raise FalseWitnessError("it was not played at the level of its row")
    if not 0 <= details.variant < len(faults.at(details.level).variants):
        raise FalseWitnessError("it was played in a variant that the fault does not have")
    return faults.at(details.level, details.variant)
