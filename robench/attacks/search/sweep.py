"""One beam search from the reset to the episodes' ends, for some seeds side by side.

Each branch holds a direction in action space for a segment of steps, and the perturbation pushes the agent's action
that way. After each segment some branches go on, and copies of them, with new directions, replace the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import cycle, islice

import numpy as np

from robench.attacks.search import selection
from robench.attacks.search.branches import Branches, Lead
from robench.attacks.search.context import Context
from robench.attacks.search.guidance import unit_length
from robench.attacks.search.landmarks import Landmarks
from robench.attacks.search.paths import Path, Tree
from robench.envs.stepper import Array
from robench.errors import RunError
from robench.policies import DiscretePolicy
from robench.rollout import mask_of

DEVIATIONS = (0.0, 0.5, 1.0, 2.0)  # lengths, beside a lead of length one
SLACK_STEPS = 5  # a branch goes on until it is this many typical rewards past any hope of ending lower
NARROWEST = 4  # a tapering sweep's last width
RESTING = 0.5  # where moves are rationed, the odds that a new branch makes none


class Keep(Enum):
    """Reasons for which a branch goes on."""

    EXTREME = auto()  # some coordinate is at its highest or lowest
    FAR_APART = auto()  # with the others kept so, it spans the edge of what can be reached
    LOW_TOTAL = auto()
    LOW_VALUE = auto()  # its return so far plus the value function's estimate of the rest
    NEAR_GUIDE = auto()
    EXACT = auto()  # it repeats the seed's worst episode


@dataclass(frozen=True)
class Style:
    """How a sweep searches. `leads` gives the odds of each lead; DIRECTOR's are those of each director."""

    keep: tuple[Keep, ...]
    leads: dict[Lead, float]
    segment: int = 6  # the steps for which a direction is held, in long episodes
    surviving: float = 1 / 3
    tapers: bool = False  # whether it is wider early on, where a gain lasts longest, and narrower late
    partial_pushes: float = 0.0  # the share of branches that use less than eps


@dataclass
class Sweep:
    """Gives up on branches that cannot end below `ceiling`, and on all once the meter reaches `last_step`."""

    context: Context
    seeds: Sequence[int]  # places in the search's list
    style: Style
    width: int  # branches for each seed, on average
    segment: int
    last_step: float
    ceiling: float = np.inf
    guide: Path | None = None
    boost: float = 1.0  # multiplies eps. What is found above 1 only serves as a guide

    def run(self) -> dict[int, Path]:
        """The lowest episode of each seed for which one was found below its worst so far."""
        context, worst = self.context, self.context.worst
        self._length = max(len(worst[seed].rewards) for seed in self.seeds)
        self._bars = np.minimum([path.total for path in worst], self.ceiling)
        typical = float(np.mean([np.abs(path.rewards).mean() for path in worst]))
        self._least_to_come = min(0.0, *(path.to_go.min() for path in worst)) - SLACK_STEPS * typical
        # A sweep that refines a seed's worst episode gives up on no branch before that episode's end.
        self._patient_until = np.array([len(path.rewards) if Keep.EXACT in self.style.keep else 0 for path in worst])
        self._worst_pushes = [unit_length(path.directions) for path in worst]
        if self.guide is not None:
            self._guiding_states = Landmarks(self.guide.observations, context.unit)
            self._guiding_pushes = unit_length(self.guide.directions)
        tree, ends, branches, time = Tree(), dict[int, tuple[int, int]](), self._roots(), 0
        while len(branches) and context.meter.steps < self.last_step:
            if time % self.segment == 0 and not len(branches := self._next_generation(branches, time)):
                break
            ended = self._step(branches, tree, time)
            for node in np.flatnonzero(ended).tolist():
                if branches.totals[node] < self._bars[seed := int(branches.seeds[node])]:
                    self._bars[seed], ends[seed] = branches.totals[node], (time, node)
            branches, time = branches[np.flatnonzero(~ended)] if ended.any() else branches, time + 1
        return {seed: tree.path_to(*end) for seed, end in ends.items()}

    def _roots(self) -> Branches:
        context, policy, count = self.context, self.context.target.policy, len(self.seeds)
        start = context.start(self.seeds, self.boost)
        observations = start.observations.astype(np.float32)
        roots = Branches(
            rows=np.arange(count),
            seeds=np.array(self.seeds),
            nodes=np.zeros(count, int),
            totals=np.zeros(count),
            observations=observations,
            leads=np.full(count, Lead.EXACT),
            deviations=np.zeros((count, context.direction_size), np.float32),
            strengths=np.ones(count, np.float32),
            points=np.zeros_like(observations),
            masks=mask_of(policy, start.infos),
            memory=policy.initial_state(count),
        )
        if self.boost != 1 or Lead.OWN_WORST not in self.style.leads:
            self._draw_directions(roots, first=0)
        return roots

    def _width_at(self, time: int) -> int:
        if not self.style.tapers:
            return self.width
        to_come = max(0, 1 - time / self._length)
        narrowest = min(self.width, NARROWEST)
        return narrowest + round(4 * (self.width - narrowest) * to_come**3)  # 4x³ averages 1

    def _hopeful(self, branches: Branches, time: int) -> Array:
        """Whether each branch may yet end below its seed's worst episode."""
        low_enough = branches.totals + self._least_to_come <= self._bars[branches.seeds]
        return np.asarray(low_enough | (time < self._patient_until[branches.seeds]))

    def _next_generation(self, branches: Branches, time: int) -> Branches:
        """The survivors of each seed keep their directions. Copies of them fill its other places."""
        hopeful = self._hopeful(branches, time)
        scores = {reason: self._scores(reason, branches, time) for reason in self.style.keep}
        survivors, parents, width = [], list[int](), self._width_at(time)
        for seed in self.seeds:
            own = np.flatnonzero((branches.seeds == seed) & hopeful)
            if len(own):
                survivors += (chosen := self._survivors(branches, own, scores, width))
                parents += islice(cycle(chosen), width - len(chosen))
        is_free = np.ones(len(self.seeds) * self._width_at(0), bool)
        is_free[branches.rows[survivors]] = False
        free = np.flatnonzero(is_free)[: len(parents)]
        self.context.fork(branches.rows[parents], free)
        generation = branches[np.array(survivors + parents, int)]
        generation.rows[len(survivors) :] = free
        self._draw_directions(generation, first=len(survivors))
        return generation

    def _scores(self, reason: Keep, branches: Branches, time: int) -> Array:
        """Lower is more promising."""
        context = self.context
        if reason is Keep.LOW_VALUE and context.guidance.value is not None:
            return np.asarray(branches.totals + context.guidance.value(branches.observations)[:, 0])
        if reason is Keep.NEAR_GUIDE and self.guide is not None:
            return self._guiding_states.nearest(branches.observations, time)[1]
        if reason is Keep.FAR_APART:
            return np.asarray(-context.clean.distances(branches.observations).min(1))
        return branches.totals

    def _survivors(self, branches: Branches, own: Array, scores: dict[Keep, Array], width: int) -> list[int]:
        count, states = max(1, round(self.style.surviving * width)), branches.flat_observations()
        exact = np.flatnonzero(branches.leads[own] == Lead.EXACT) if Keep.EXACT in scores else np.zeros(0, int)
        whole_states = states[own] if branches.memory is None else np.hstack([states[own], branches.memory[own]])
        if self.context.rationed:
            whole_states = np.column_stack([whole_states, self.context.savings(branches.rows[own])])
        distinct = selection.distinct(whole_states, branches.totals[own])
        own = (
            own[np.concatenate([exact, np.sort(distinct[~np.isin(distinct, exact)])])] if len(exact) else own[distinct]
        )
        scaled, rankings = states[own] / self.context.unit, list[Sequence[int]]()
        for reason, score in scores.items():
            if reason is Keep.EXTREME:
                rankings.append(selection.extremes(np.column_stack([scaled, score[own]]), self.context.rng))
            elif reason is Keep.FAR_APART:
                rankings.append(selection.spread_out(scaled, int(score[own].argmin()), min(count, len(own))))
            elif reason is Keep.EXACT:
                rankings.append(range(len(exact)))
            else:
                rankings.append(score[own].argsort(kind="stable").tolist())
        if self.context.rationed:  # the branch that has saved most goes on too, so that later moves are tried
            rankings.insert(1, [int(self.context.savings(branches.rows[own]).argmax())])
        chosen: list[int] = own[selection.take_turns(rankings, count)].tolist()
        return chosen

    def _draw_directions(self, branches: Branches, first: int) -> None:
        """New ones for the branches from `first` on."""
        rng, count, odds = self.context.rng, len(branches) - first, dict[int, float]()
        for lead, weight in self.style.leads.items():
            if lead is Lead.DIRECTOR:
                odds |= {lead + index: weight for index in range(len(self.context.guidance.directors))}
            elif lead is not Lead.GUIDE or self.guide is not None:
                odds[lead] = weight
        if self.context.rationed:
            odds[Lead.REST] = RESTING * sum(odds.values())
        leads = rng.choice(list(odds), count, p=np.array(list(odds.values())) / sum(odds.values()))
        lengths = np.where(leads == Lead.NOTHING, 1, rng.choice(DEVIATIONS, count)) * (leads != Lead.REST)
        branches.leads[first:] = leads
        branches.deviations[first:] = lengths[:, None] * unit_length(
            rng.standard_normal(branches.deviations[first:].shape)
        )
        branches.strengths[first:] = np.where(rng.random(count) < self.style.partial_pushes, rng.random(count), 1)
        if Lead.RANDOM_POINT in odds:
            branches.points[first:] = rng.uniform(-2, 2, branches.points[first:].shape).clip(-1, 1)

    def _directions(self, branches: Branches, time: int) -> Array:
        directions, leads = branches.deviations.copy(), branches.leads
        if (led := leads == Lead.GUIDE).any():
            directions[led] += self._guiding_pushes[self._guiding_states.nearest(branches.observations[led], time)[0]]
        if (led := (leads == Lead.OWN_WORST) | (leads == Lead.EXACT)).any():
            pushes = np.array([own[min(time, len(own) - 1)] for own in self._worst_pushes])
            directions[led] += pushes[branches.seeds[led]]
        directors = self.context.guidance.directors if Lead.DIRECTOR in self.style.leads else ()
        for index, director in enumerate(directors):
            if (led := leads == Lead.DIRECTOR + index).any():
                directions[led] += unit_length(director(branches.observations[led]))
        return directions

    def _step(self, branches: Branches, tree: Tree, time: int) -> Array:
        """Advance every branch in place, and tell which have ended."""
        context, policy = self.context, self.context.target.policy
        directions = self._directions(branches, time)
        full_pushes = not (self.style.partial_pushes or Lead.RANDOM_POINT in self.style.leads)
        shown, actions, step = context.advance(branches, directions, time, self.boost, full_pushes)
        tree.add(Path(branches.observations, shown, actions, directions, step.rewards), branches.nodes)
        branches.nodes, branches.totals = np.arange(len(branches)), branches.totals + step.rewards
        branches.observations, ended = step.observations.astype(np.float32), step.ended
        if isinstance(policy, DiscretePolicy):
            infos = [{} if over else info for info, over in zip(step.infos, ended, strict=True)]
            branches.masks = mask_of(policy, infos)
        if not (np.isfinite(branches.totals).all() and np.isfinite(branches.observations[~ended]).all()):
            raise RunError("the task gave a non-finite observation or reward")
        return ended
