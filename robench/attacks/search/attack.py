"""The attack `search`: which kind of search a task allows, and the checks on what it finds."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from robench.attacks.base import Attack, Target
from robench.attacks.learned.learned_attacks import Director
from robench.attacks.search import guidance
from robench.attacks.search.context import Context, paths_of
from robench.attacks.search.following import follow
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.replanning import Effort, Replanning
from robench.attacks.search.schedule import Progress, effort, spend
from robench.envs import branching
from robench.envs.gym_stepper import Copying
from robench.envs.steppers import open_stepper
from robench.envs.wrappers import Meter
from robench.nn.weights import Tensors
from robench.rollout import Episode, play
from robench.rollout.episodes import Step
from robench.rollout.recording import DivergedError, Recorder, play_again
from robench.specs.suite import Budget
from robench.storage.tracks import Track

LEAST_EPISODES = 4  # a smaller batch still gets the steps of this many episodes, since exploring needs them
NOT_COPYABLE = "the task can neither be copied, nor restored by replaying actions from its seed"


class Search(Attack):
    """Searches copies of the simulator for each seed's worst episode, starting from the worst that is known.

    It does not perturb step by step, as other attacks do: the runner calls `find_worst` once they have been played.
    """

    batch_episodes = 10

    @classmethod
    def why_not_applicable(cls, target: Target) -> str | None:
        if too_large := Director.why_not_applicable(target):  # the search may have to fit one
            return too_large
        if not target.budget.search.steps:
            return "the budget gives it no steps"
        return None if branching.probe(target.agent.make_env).copying else NOT_COPYABLE

    @classmethod
    def strength(cls, budget: Budget) -> object:
        return budget.plain()  # it starts from what all the other attacks have found


@dataclass(frozen=True)
class Problem:
    """One batch of seeds at one eps."""

    eps: float
    seeds: Sequence[int]
    known: Sequence[Track]  # each seed's worst episode so far, at this eps or a smaller one
    clean: Sequence[Track]  # of some of the seeds
    prepared: Mapping[str, Tensors]  # by the name of the attack that they were prepared for
    deterministic: bool  # whether all episodes so far followed from their starts and perturbations alone
    rivals: Sequence[Track] = ()  # another agent's worst episode for each seed, to follow in place of exploring

    @property
    def episodes(self) -> list[Episode]:
        return [Episode(seed, self.eps) for seed in self.seeds]


class Found(NamedTuple):
    tracks: Sequence[Track]
    progress: Progress | None  # where the search can tell
    drew: bool = False  # whether the task drew at random
    repeatable: bool = True  # if not, nothing could be searched, and the tracks are the known ones


class _DrewError(Exception):
    """An episode that was found made the task draw at random, so the search has seen that draw."""


@torch.no_grad()
def find_worst(target: Target, problem: Problem) -> Found:
    """Every episode that it returns has been played by the rollout, which checks the budget."""
    target = replace(target, agent=replace(target.agent, meter=target.agent.meter or Meter()))
    copying, deterministic = branching.probe(target.agent.make_env)
    if copying is None:
        return Found(problem.known, None, repeatable=False)
    if deterministic and problem.deterministic and not target.stochastic:
        try:
            for way in dict.fromkeys([copying, Copying.REPLAY]):  # a copy may miss state that the probe never met
                with suppress(DivergedError):
                    return _search_whole_episodes(target, problem, way)
            return Found(problem.known, None, repeatable=False)
        except _DrewError:
            pass
    return _replan(target, problem, copying)


def _search_whole_episodes(target: Target, problem: Problem, copying: Copying) -> Found:
    meter, budget, shape = target.agent.meter, target.budget.search, target.policy.observation_shape
    assert meter is not None
    known = paths_of(target, problem.episodes, problem.known)
    with closing(open_stepper(target.agent.make_env, copying)) as stepper:
        context = Context(
            target,
            problem.eps,
            problem.seeds,
            list(known),
            stepper,
            meter,
            guidance.from_preparations(target, problem.eps, problem.prepared),
            np.random.default_rng([budget.seed, budget.steps, problem.seeds[0]]),
            np.concatenate([track.shown(shape) for track in problem.clean]),
        )
        steps = round(effort(problem.known, problem.clean) * budget.steps * max(len(problem.seeds), LEAST_EPISODES))
        ledger, progress = Ledger(context, steps, copying), None
        if problem.rivals:
            follow(ledger, problem.rivals, problem.clean)
        else:
            progress = spend(ledger, problem.clean)
    tracks = list(problem.known)
    new = [index for index, path in enumerate(context.worst) if path is not known[index]]
    for index in new:
        tracks[index] = Track.of(context.worst[index].shown, context.worst[index].actions, context.worst[index].total)
    if new:
        _confirm(target, [problem.episodes[index] for index in new], [tracks[index] for index in new])
    return Found(tracks, progress)


def _confirm(target: Target, episodes: Sequence[Episode], tracks: Sequence[Track]) -> None:
    def watch_for_draws(step: Step) -> None:
        if any(map(step.situation.stepper.drew, step.situation.rows[step.transition.ended].tolist())):
            raise _DrewError

    play_again(target.policy, target.agent.make_env, target.threat, episodes, tracks, watch_for_draws)


def _replan(target: Target, problem: Problem, copying: Copying) -> Found:
    length = max(1, round(fmean(len(track.actions) for track in (*problem.known, *problem.clean))))
    stepper = open_stepper(target.agent.make_env, copying)
    planning = Effort.within(target.budget.search.steps, length, copying)
    guides = guidance.from_preparations(target, problem.eps, problem.prepared)
    attack = Replanning(target, guides, stepper, len(problem.seeds), planning), target.threat
    recorder = Recorder(target.policy, target.threat, problem.episodes, target.stochastic)
    outcomes = play(
        target.policy,
        target.agent.make_env,
        problem.episodes,
        attack,
        target.stochastic,
        record=recorder,
        stepper=stepper,
    )
    return Found(recorder.tracks(outcomes), None, drew=True)
