"""A robot's margin under a fault that the search steers, with the fall that ends it, and each sensor's own margin."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robench.attacks import Target
from robench.attacks.search.descent import Tried, descend
from robench.attacks.search.problem import Problem
from robench.envs.anatomy import Part
from robench.runner import devices, fragility
from robench.runner.episodes import StoredEpisode
from robench.runner.evaluation import play_clean
from robench.runner.execution.jobs import Attached, Chain, together
from robench.specs.faults import FaultSetting
from robench.specs.manifest import WitnessFile
from robench.specs.units import rounded
from robench.storage import files, tolerances, tracks, witnesses
from robench.storage.tolerances import Fall, SensorMargin, Tolerance, Trial, bracket
from robench.storage.tracks import Outcome
from robench.studies import explanation, margins
from robench.studies.probe import Probe
from robench.threats.faults import Faults
from robench.threats.faults.chosen import Error

SENSOR_ERROR = "error"
OFFSETS = "bias"
RUNGS = 20  # levels for each factor of 10, so about 12% apart
EFFORT = 12  # the steps at each level, in multiples of the budget's for one episode
SENSOR_EFFORT = 4  # the same for one kind of sensor alone
REPLAYS = 20  # of each kind, for the fragility of a fall
LEVELS_WORTH = 2  # a whole descent takes about so many times the steps of one level
USUAL_EPISODES = 130  # that a margin without a search takes


class _Descent(NamedTuple):
    """One job's result. The track of its lowest `fall` is attached."""

    tries: list[Tried]
    fall: Outcome | None


class _Found(NamedTuple):
    """A trial for each level that was searched, and the fall at the lowest."""

    trials: list[Trial]
    fall: StoredEpisode | None


def can_descend(probe: Probe) -> bool:
    """Tell whether the probe is of one fault that the search steers, in episodes that it can foresee."""
    threat = probe.battery.threat
    alone = isinstance(threat, Faults) and len(threat.installed) == 1 and len(threat.at(1.0).variants) == 1
    return alone and probe.about.searched and not probe.about.why_not_applicable and probe.plan.deterministic


def is_sensor_error(probe: Probe) -> bool:
    """Tell whether the probe is of the worst error on all sensors, in multiples of the task's scale."""
    threat = probe.battery.threat
    if not (isinstance(threat, Faults) and can_descend(probe)):
        return False
    return threat.installed[0].kind is Error and not probe.about.sensors and probe.about.parts[0].sizes is None


def expected_seconds(probe: Probe) -> float:
    """Estimate how long any margin of a robot takes. Only the display of the time left depends on it."""
    speed = probe.plan.subject.speed
    if not can_descend(probe):
        return USUAL_EPISODES * speed.length * speed.step
    effort = EFFORT + 8 * SENSOR_EFFORT * is_sensor_error(probe)
    return LEVELS_WORTH * effort * probe.plan.target.budget.search.steps * speed.step


def try_level(probe: Probe, level: float) -> Chain[Tolerance]:
    """Find whether the search fells the robot at `level`. It comes down to it as it does to a margin."""
    higher = [each for each in margins.ladder(probe.about, RUNGS) if each > level]
    trials, _ = yield from _search(probe, [level, *higher], max(probe.about.levels), EFFORT)
    return probe.tolerance(None, trials, None)


def find_margin(probe: Probe, others: Sequence[Probe], clean_count: int, folder: Path) -> Chain[Tolerance]:
    """Find the lowest level at which the search fells the robot, and store that fall in the robot's `folder`.

    `others` are the probes that are measured beside it.
    """
    falls = yield from margins.Falls.begin(probe, clean_count)
    if falls.why_not:
        return falls.result()
    levels = margins.ladder(probe.about, RUNGS)
    trials, episode = yield from _search(probe, levels, max(probe.about.levels), EFFORT, others)
    for other in (other for other in others if _is_random_case(other, probe)):
        lucky = (yield from margins.find_margin(other, clean_count)).at_broken
        if lucky and lucky.level <= bracket(trials)[0]:  # chance has beaten the search
            trials, episode = yield from _below(probe, levels, _Found([lucky], episode), EFFORT)
    found = probe.tolerance(None, trials, None)
    if episode is None or found.broken is None:
        return found
    fall = yield from _stored(probe, episode, folder)
    sensors: list[SensorMargin] = []
    if is_sensor_error(probe):
        # One sensor's errors are among those that all of them may have, so it needs no lower level than theirs.
        sensors = yield from _sensors(probe, [level for level in levels if level >= found.broken], folder)
    return found.model_copy(update={"fall": fall, "sensors": tuple(sensors)})


def _is_random_case(random: Probe, probe: Probe) -> bool:
    """Tell whether the first probe makes the second's pushes at random."""
    pushes = tuple(part.model_copy(update={"fault": "push"}) for part in random.about.parts)
    at_random = [part.fault for part in random.about.parts] == ["random_push"]
    return at_random and random.plan.agent is probe.plan.agent and pushes == probe.about.parts


def _offset_parts(probe: Probe) -> tuple[FaultSetting, ...]:
    """Give the fault that holds the probe's sensor errors for a whole episode."""
    return tuple(part.model_copy(update={"fault": OFFSETS}) for part in probe.about.parts)


def _search(
    probe: Probe, levels: Sequence[float], first: float, effort: int, others: Sequence[Probe] = ()
) -> Chain[_Found]:
    """Descend from the level `first`. For sensor errors, descend with constant offsets too, and count the lower fall.

    Those build up in a policy's memory, which short pushes miss. If one of `others` is that fault, its jobs serve.
    """
    if [part.fault for part in probe.about.parts] != [SENSOR_ERROR]:
        return (yield from _descend(probe, levels, first, effort))
    parts = _offset_parts(probe)
    constant = _descend(probe.with_parts(parts), levels, first, effort)
    for other in others:
        if other.plan.agent is probe.plan.agent and other.about.parts == parts:
            constant = _descend(other, margins.ladder(other.about, RUNGS), max(other.about.levels), effort)
    own, offsets = yield from together([_descend(probe, levels, first, effort), constant])
    _, broken = bracket(offsets.trials)
    if broken >= bracket(own.trials)[1]:
        return own
    return (yield from _below(probe, levels, offsets, effort))


def _below(probe: Probe, levels: Sequence[float], known: _Found, effort: int) -> Chain[_Found]:
    """Go on down from the lowest of some `known` falls, which the probe's own search has missed."""
    _, broken = bracket(known.trials)
    trials = [trial for trial in known.trials if not trial.held]
    if not (lower := [level for level in levels if level < broken]):
        return _Found(trials, known.fall)
    further = yield from _descend(probe, lower, lower[-1], effort)
    return _Found([*trials, *further.trials], further.fall or known.fall)


def _sensors(probe: Probe, levels: Sequence[float], folder: Path) -> Chain[list[SensorMargin]]:
    groups = explanation.groups_of(probe)

    def alone(term: Part) -> Chain[SensorMargin]:
        limited = groups.limited(term.places)
        trials, episode = yield from _search(limited, levels, 4 * levels[0], SENSOR_EFFORT)
        found = limited.tolerance(None, trials, None)
        fall = None
        if episode:
            fall = yield from _stored(limited, episode, folder)
        size = rounded(probe.plan.threat.scale.state[term.places[0]] / np.ravel(term.size)[0])
        return SensorMargin(
            name=term.name,
            unit=term.unit or "",
            size=size,
            tolerated=found.tolerated or 0.0,
            broken=found.broken,
            fall=fall,
        )

    return (yield from together([alone(term) for term in groups.parts if groups.parts[1:]]))


def _descend(probe: Probe, levels: Sequence[float], first: float, effort: int) -> Chain[_Found]:
    """Run one descent as a job."""
    plan = probe.plan
    threat = probe.battery.threat
    assert isinstance(threat, Faults)
    (clean,) = yield from play_clean(plan, plan.seeds)
    problem = Problem(threat, first, list(plan.seeds), (), [each.track() for each in clean.episodes], {}, True)
    budget = plan.target.budget.search
    steps = effort * budget.steps
    key = [threat.key, list(levels), first, problem.seeds, steps, budget.seed]
    job = plan.job(f"{probe.name}, looking for a fall", _Descent, _job, (problem, levels, steps), key)
    cost = LEVELS_WORTH * steps * plan.subject.speed.step
    # It is the longest kind of job, so it starts first.
    job = replace(job, attachment=job.file.with_suffix(".npz"), priority=job.priority + effort, cost=cost)
    (found,) = yield [job]
    trials = []
    for tried in found.tries:
        held = tried.seed is None
        trials.append(Trial(level=tried.level, episodes=0, kept=0, held=held, searched_steps=tried.steps))
    if found.fall is None:
        return _Found(trials, None)
    _, seed = min((tried.level, tried.seed) for tried in found.tries if tried.seed is not None)
    return _Found(trials, StoredEpisode(seed, found.fall, job, 0))


def _job(target: Target, device: str, problem: Problem, levels: Sequence[float], steps: int) -> Attached:
    target, _ = devices.ready(target, device)
    tries, fall = descend(target, problem, levels, steps)
    return Attached(_Descent(tries, fall.outcome if fall else None), tracks.pack([fall] if fall else []))


def _stored(probe: Probe, episode: StoredEpisode, folder: Path) -> Chain[Fall]:
    """Measure a fall's fragility, and write its witness under a name that follows from its content."""
    details = episode.track().fault
    assert details is not None
    level = details.level
    measured = yield from fragility.of_fall(probe.plan, probe.battery, level, episode, REPLAYS)
    path = folder / tolerances.FALLS / f"fall-{episode.file.stem}.npz"
    files.write(path, witnesses.pack(probe.plan.agent.policy.observation_shape, {episode.seed: episode.track()}))
    sha256 = witnesses.sha256_of(path)
    witness = WitnessFile(eps=level, seeds=(episode.seed,), file=path.name, sha256=sha256, fault=probe.name)
    return Fall(steps=episode.outcome.length, witness=witness, fragility=measured)
