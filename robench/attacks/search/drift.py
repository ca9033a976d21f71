"""The search for sensor errors that change slowly.

A search that pushes step by step comes too late, since such an error must start to turn long before it is needed. So
this one first searches the threats on either side: a constant offset, which is a drift too, and errors that may jump.
The episodes of the latter are smoothed and played early, and then guide wide sweeps. The usual search goes on from
each seed's lowest episode.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from robench.attacks.base import Target
from robench.attacks.search.attack import find_worst
from robench.attacks.search.context import aim_at, metered, opened
from robench.attacks.search.falls import EXPLORE, EXPLORING_WIDTH
from robench.attacks.search.guidance import unit_length
from robench.attacks.search.known_falls import ALIKE, CARRYING_WIDTH
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.paths import Path
from robench.attacks.search.problem import Found, Problem
from robench.attacks.search.schedule import LEAST_EPISODES
from robench.envs import branching
from robench.envs.stepper import Array
from robench.errors import UnstableError
from robench.rollout.recording import DivergedError, play_again, record
from robench.storage.tracks import Track
from robench.threats import Situation
from robench.threats.faults import Fault, Faults
from robench.threats.faults.chosen import Bias, Error
from robench.threats.faults.drift import Drift

# How far plans and guides look ahead, as shares of the time in which an error can go from 0 to its limit.
PLANS_AHEAD = (0.25, 0.5, 1.0)
GUIDES_AHEAD = 0.7
LATER = 0.35  # a guided episode may end this share above its guide


class _Plans(NamedTuple):
    """For each episode a move for every step. The last one holds from then on."""

    plans: Sequence[Array]

    def moves(self, time: int, situation: Situation, sensed: Array) -> Array:
        running = [self.plans[row] for row in situation.rows.tolist()]
        return np.array([plan[min(time, len(plan) - 1)] for plan in running])


def has_drift(problem: Problem) -> bool:
    return isinstance(problem.threat, Faults) and any(part.kind is Drift for part in problem.threat.installed)


@torch.no_grad()
def find_worst_drift(target: Target, problem: Problem) -> Found:
    """Find each seed's worst episode under faults of which some are a `Drift`."""
    if problem.rivals:  # their errors are slow already, and following them takes the place of exploring
        found = find_worst(target, _with_plans(target, problem, _moves_of(problem.rivals)))
        if found.drew or not any(map(_is_behind, found.tracks, problem.rivals)):
            return found
        return found._replace(tracks=_with_guides(target, replace(problem, known=found.tracks), problem.rivals).known)
    constant = find_worst(target, _in_place_of_drift(problem, Bias))
    if constant.drew:  # a plan would need to know the draws to come
        drifting = find_worst(target, problem)
        return min(constant, drifting, key=lambda found: fmean(track.total for track in found.tracks))
    problem = _with_starts(problem, constant.tracks)

    jumping = find_worst(target, _in_place_of_drift(problem, Error)).tracks
    problem = _with_plans(target, problem, _moves_of(jumping))
    for share in PLANS_AHEAD:
        problem = _with_plans(target, problem, [_slowed(moves, problem, share) for moves in _moves_of(jumping)])
    lowest = min(problem.known, key=lambda track: track.total)
    problem = _with_plans(target, problem, _moves_of([lowest] * len(problem.seeds)))
    return find_worst(target, _with_guides(target, problem, jumping))


def _in_place_of_drift(problem: Problem, kind: type[Fault]) -> Problem:
    assert isinstance(problem.threat, Faults)
    parts = [part._replace(kind=kind, options={}) if part.kind is Drift else part for part in problem.threat.installed]
    return replace(problem, threat=replace(problem.threat, installed=tuple(parts)), known=())


def _drifts(problem: Problem) -> list[tuple[Drift, slice]]:
    """List the drifting faults, each with its place in a move."""
    assert isinstance(problem.threat, Faults)
    stack = problem.threat.stack(0)
    return [(fault, place) for fault, place in zip(stack.chosen, stack.places, strict=True) if isinstance(fault, Drift)]


def _moves_of(tracks: Sequence[Track]) -> list[Array]:
    return [track.fault.moves for track in tracks if track.fault is not None]


def _is_behind(episode: Track | Path, other: Track | Path) -> bool:
    return episode.total > other.total + ALIKE * abs(other.total)


def _ahead(values: Array, share: float, rate: float) -> Array:
    """Average `values` around a later step: later by `share` of the time in which a drift reaches its limit."""
    steps = share / max(rate, 1 / len(values))
    later = np.minimum(np.arange(len(values)) + round(steps), len(values) - 1)
    from scipy.ndimage import gaussian_filter1d  # which is slow to import

    return np.asarray(gaussian_filter1d(values, steps, axis=0, mode="nearest")[later])


def _slowed(moves: Array, problem: Problem, share: float) -> Array:
    """Make each drifting error head for the side on which `moves` mostly lie a little later."""
    plan = moves.copy()
    for fault, place in _drifts(problem):
        plan[:, place] = np.sign(_ahead(moves[:, place], share, fault.rate)) * fault.limits
    return plan


def _with_starts(problem: Problem, tracks: Sequence[Track]) -> Problem:
    """Let each seed start from the lower of its known episode, if there is any, and its one of `tracks`."""
    pairs = zip(problem.known or tracks, tracks, strict=True)
    return replace(problem, known=[min(pair, key=lambda track: track.total) for pair in pairs])


def _with_plans(target: Target, problem: Problem, plans: Sequence[Array]) -> Problem:
    """Play a plan on each seed, as far as the budgets allow. Random or unstable episodes do not count."""
    if problem.deterministic and len(plans) == len(problem.seeds):
        with suppress(UnstableError):
            tracks, drew = record(target.policy, target.agent.make_env, problem.threat, _Plans(plans), problem.episodes)
            return problem if drew else _with_starts(problem, tracks)
    return problem


def _with_guides(target: Target, problem: Problem, guides: Sequence[Track]) -> Problem:
    """Lead each seed into its one of `guides`. Those that do not follow then try the lowest episode of another."""
    aim = aim_at(metered(target), problem)
    copying = branching.probe(aim.make_env).copying
    rate = min(fault.rate for fault, _ in _drifts(problem))
    if not (copying and rate and problem.deterministic):
        return problem
    steps = target.budget.search.steps * max(len(problem.seeds), LEAST_EPISODES)
    with opened(aim, aim.paths_of(problem.episodes, problem.known), copying) as context:
        ledger = Ledger(context, 2 * steps, copying)
        for seed, guide in enumerate(aim.paths_of(problem.episodes, guides)):
            early = _ahead(unit_length(guide.directions), GUIDES_AHEAD, rate)
            _follow(ledger, seed, guide._replace(directions=early))
        for seed, path in enumerate(context.worst):
            if _is_behind(path, context.lowest):
                _follow(ledger, seed, context.lowest)
    scripts = [path.script for path in context.worst]
    with suppress(DivergedError):
        tracks = play_again(target.policy, target.agent.make_env, problem.threat, problem.episodes, scripts)
        return _with_starts(problem, tracks)
    return problem


def _follow(ledger: Ledger, seed: int, guide: Path) -> None:
    """Sweep along a guide. A slow error cannot steer closely, so the sweep is as wide as the seed's steps allow."""
    length = len(guide.rewards)
    affordable = ledger.steps / len(ledger.context.seeds) / ledger.cost(EXPLORE, length) / (1 + LATER)
    width = int(np.clip(affordable, CARRYING_WIDTH, EXPLORING_WIDTH))
    ledger.sweep([seed], EXPLORE, width, length, ceiling=guide.total + LATER * guide.size, guide=guide)
