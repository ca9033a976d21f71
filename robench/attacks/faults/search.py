"""Each seed's worst episode under faults that an adversary steers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from robench.attacks.base import Target
from robench.attacks.faults import strategies, trials
from robench.attacks.faults.aim import Aim
from robench.attacks.faults.context import FaultContext
from robench.attacks.faults.trials import Director
from robench.attacks.search import guidance
from robench.attacks.search.attack import LEAST_EPISODES
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.paths import Path
from robench.attacks.search.schedule import Progress, effort, spend
from robench.envs import branching
from robench.envs.gym_stepper import Copying
from robench.envs.stepper import Array
from robench.envs.steppers import open_stepper
from robench.envs.wrappers import Meter
from robench.nn.weights import Tensors
from robench.rollout import HIDDEN_SEEDS, Outcome
from robench.rollout.recording import DivergedError
from robench.rollout.under_faults import Faulted, Script, play_faults, play_scripts
from robench.storage.tracks import Track
from robench.storage.witnesses import Witness
from robench.threats.faults import Adversary, Faults
from robench.threats.faults.chosen import COUNTERPARTS

USUAL_STATES = 64
OFFSETS_SHARE = 0.4  # of the steps, where other faults want the rest
STEADY_SHARE = 0.25  # of the steps, which whole episodes under one steady push take on top
GUIDING_SEEDS, CHOOSING_SEEDS = 3, 6  # hidden ones, where the future is random


@dataclass(frozen=True)
class FaultProblem:
    """One batch of seeds at one level."""

    faults: Faults
    seeds: Sequence[int]
    known: Sequence[Witness]  # each seed's worst episode at a lower level, or none
    clean: Sequence[Track]  # of some seeds
    prepared: Mapping[str, Tensors]  # of the attacks that can tell which way to push an action
    deterministic: bool  # whether the clean episodes followed from their starts alone


class FoundFaults(NamedTuple):
    played: Faulted
    progress: Progress | None  # None where whole episodes could not be searched


@torch.no_grad()
def find_worst_faults(target: Target, problem: FaultProblem) -> FoundFaults:
    """Every episode that it returns has been played by the rollout, in which the faults enforce their budgets."""
    target = replace(target, agent=replace(target.agent, meter=target.agent.meter or Meter()))
    faults, known, deterministic = problem.faults, list(problem.known), problem.deterministic
    copying = branching.probe(faults.configure(target.agent.make_env)).copying
    stack = faults.stack(0)
    if deterministic and (not known or len(stack.chosen) < len(stack.faults)):
        resting = _play(target, faults, problem.seeds)
        pairs = zip(resting.witnesses, known or resting.witnesses, strict=True)
        known, deterministic = [min(pair, key=lambda witness: witness.total) for pair in pairs], not resting.drew
    if deterministic and copying:
        for way in dict.fromkeys([copying, Copying.REPLAY]):  # a copy may miss state that the probe never met
            with suppress(DivergedError):
                found = _search_whole_episodes(target, replace(problem, known=known), way)
                if not found.played.drew:
                    return found
                break
    return FoundFaults(_without_foresight(target, problem, copying), None)


def _play(target: Target, faults: Faults, seeds: Sequence[int], adversary: Adversary | None = None) -> Faulted:
    return play_faults(target.policy, target.agent.make_env, faults, seeds, adversary, target.stochastic)


def _search_whole_episodes(target: Target, problem: FaultProblem, copying: Copying) -> FoundFaults:
    with _opened(target, problem, copying) as context:
        before = list(context.worst)
        _start_from_random_moves(context, problem)
        progress = _lower(context, problem, copying)
    witnesses, drew = list(problem.known), False
    if new := [index for index, path in enumerate(context.worst) if path is not before[index]]:
        scripts = [Script(path.shown, path.actions, path.total) for path in map(context.worst.__getitem__, new)]
        seeds = [problem.seeds[index] for index in new]
        confirmed = play_scripts(target.policy, target.agent.make_env, problem.faults, seeds, scripts)
        for index, witness in zip(new, confirmed.witnesses, strict=True):
            witnesses[index] = witness
        drew = confirmed.drew
    outcomes = [Outcome(witness.total, len(witness.actions)) for witness in witnesses]
    return FoundFaults(Faulted(outcomes, witnesses, None, drew), progress)


def _start_from_random_moves(context: FaultContext, problem: FaultProblem) -> None:
    """With few moves to make, the search can miss what luck finds. So it starts no higher than the random fault."""
    first, *others = problem.faults.installed
    if others or first.kind not in COUNTERPARTS:
        return
    random = replace(problem.faults, installed=(first._replace(kind=COUNTERPARTS[first.kind]),))
    for index, witness in enumerate(_play(context.target, random, problem.seeds).witnesses):
        if witness.total < context.worst[index].total:
            context.worst[index] = _path_of(witness, context.aim)


def _without_foresight(target: Target, problem: FaultProblem, copying: Copying | None) -> Faulted:
    """Episodes of hidden seeds are searched, and guide strategies. The one that does best on others is played."""
    faults, hidden = problem.faults, range(HIDDEN_SEEDS, HIDDEN_SEEDS + GUIDING_SEEDS + CHOOSING_SEEDS)
    guiding, choosing = hidden[:GUIDING_SEEDS], hidden[GUIDING_SEEDS:]
    tuning = replace(problem, seeds=guiding, known=_play(target, faults, guiding).witnesses)
    with _opened(target, tuning, copying or Copying.REPLAY) as context:
        _lower(context, tuning, copying)

    def mean_return(strategy: Adversary) -> float:
        return fmean(outcome.total_reward for outcome in _play(target, faults, choosing, strategy).outcomes)

    best = min(strategies.candidates(context, context.guidance.directors), key=mean_return)
    return _play(target, faults, problem.seeds, best)._replace(drew=True)


@contextmanager
def _opened(target: Target, problem: FaultProblem, copying: Copying) -> Iterator[FaultContext]:
    faults, meter, budget = problem.faults, target.agent.meter, target.budget.search
    assert meter is not None
    rng = np.random.default_rng([budget.seed, budget.steps, problem.seeds[0]])
    aim = Aim(target, faults.stack(0), _usual_states(target, problem), rng)
    directors = [_with_kicks(director, aim) for director in _directors(target, problem)] if aim.actions else []
    clean = np.concatenate([track.shown(target.policy.observation_shape) for track in problem.clean])
    worst = [_path_of(witness, aim) for witness in problem.known]
    with closing(open_stepper(faults.configure(target.agent.make_env), copying)) as stepper:
        guides = guidance.Guidance(directors)
        yield FaultContext(target, 0.0, problem.seeds, worst, stepper, meter, guides, rng, clean, faults, aim)


def _lower(context: FaultContext, problem: FaultProblem, copying: Copying | None) -> Progress:
    """Lower the context's worst episodes. Where the task cannot be copied, only whole episodes are tried."""
    target, aim, episodes = context.target, context.aim, max(len(problem.seeds), LEAST_EPISODES)
    steps = effort([known.track for known in problem.known], problem.clean) * target.budget.search.steps * episodes
    progress = Progress(0.0, settled=True)
    if aim.largest_offset.any():
        share, states = OFFSETS_SHARE if aim.size else 1.0, _usual_states(target, problem)
        settled = trials.find_offsets(context, share * steps, _directors(target, problem), states)
        progress, steps = Progress(0.0, settled), (1 - share) * steps
    if aim.size:
        for director in context.guidance.directors:
            trials.try_out(context, range(len(problem.seeds)), director)
        trials.try_steady_pushes(context, STEADY_SHARE * steps)
        if copying:
            progress = spend(Ledger(context, round(steps), copying), problem.clean)
    return progress


def _usual_states(target: Target, problem: FaultProblem) -> Array:
    states = np.concatenate([track.shown(target.policy.observation_shape) for track in problem.clean])
    return states[:: 1 + len(states) // USUAL_STATES]


def _directors(target: Target, problem: FaultProblem) -> Sequence[Director]:
    middle = target.shipped_eps[len(target.shipped_eps) // 2]
    return guidance.from_preparations(target, middle, problem.prepared).directors


def _with_kicks(director: Director, aim: Aim) -> Director:
    """The director, with zeros for the directions of kicks."""
    if aim.size == aim.actions:
        return director
    return lambda observations: np.pad(director(observations), [(0, 0), (0, aim.size - aim.actions)])


def _path_of(witness: Witness, aim: Aim) -> Path:
    details = witness.fault
    assert details is not None
    directions = aim.directions_of(details, witness.actions)
    return Path(details.observations, details.moves, details.chosen, directions, details.rewards)
