"""One beam search from the reset to the episodes' ends, for some seeds side by side.

Each branch holds a direction for a segment of steps, and its moves disturb the agent that way. After each segment
some branches go on, and copies of them, with new directions, replace the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import cycle, islice

import numpy as np
import torch

from robench.attacks.search import selection
from robench.attacks.search.branches import Branches, Lead
from robench.attacks.search.context import Context
from robench.attacks.search.guidance import unit_length
from robench.attacks.search.landmarks import Landmarks
from robench.attacks.search.paths import Path, Tree
from robench.envs.stepper import Array, Transition
from robench.rollout.world import View

SLACK_STEPS = 5  # a branch goes on until it is this many typical rewards past any hope of ending lower
NARROWEST = 2  # a tapering sweep's last width
RESTING = 0.5  # where moves are rationed, the odds that a new branch makes none


class Keep(Enum):
    """Reasons for which a branch goes on."""

    EXTREME = auto()  # some coordinate is at its highest or lowest
    FAR_APART = auto()  # with the others kept so, it spans the edge of what can be reached
    NEAR_EDGE = auto()  # it is near the edge, of those at which the task ends, that the sweep has drawn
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
    partial_pushes: float = 0.0  # the share of branches that use less than the level
    deviations: tuple[float, ...] = (0.0, 0.5, 1.0, 2.0)  # lengths, beside a lead of length one
    restless: bool = False  # whether the survivors get new directions too, which a narrow sweep needs to explore


@dataclass
class Sweep:
    """Gives up on branches that cannot end below `ceiling`, and on all once the meter reaches `last_step`."""

    context: Context
    seeds: Sequence[int]  # places in the search's list
    style: Style
    width: int  # branches for each seed, on average
    segment: int
    last_step: float = np.inf
    ceiling: float = np.inf
    guide: Path | None = None
    boost: float = 1.0  # multiplies the level. What is found above 1 only serves as a guide
    offsets: Array | None = None  # one for each entry of `seeds`, in place of that of the seed's worst episode
    model: int = 0  # the model-based director that leads, and whose value function judges

    def run(self) -> dict[int, Path]:
        """Sweep, and give the lowest episode of each seed for which one was found below its worst so far."""
        self._prepare()
        tree = Tree()
        ends: dict[int, tuple[int, int]] = {}  # the time and the node at which each seed's lowest episode ended
        branches = self._roots()
        time = 0
        while len(branches) and self.context.meter.steps < self.last_step:
            if time % self.segment == 0:
                branches = self._next_generation(branches, time)
                if not len(branches):
                    break
            step = self._step(branches, tree, time)
            if np.count_nonzero(ended := step.ended):
                for node in np.flatnonzero(ended & ~step.unstable).tolist():  # an unstable episode has no return
                    seed = int(branches.seeds[node])
                    if branches.totals[node] < self._bars[seed]:
                        self._bars[seed] = branches.totals[node]
                        ends[seed] = time, node
                branches = branches[~ended]
            time += 1
        return {seed: tree.path_to(*end) for seed, end in ends.items()}

    def _prepare(self) -> None:
        worst = self.context.worst
        self._length = max(len(worst[seed].rewards) for seed in self.seeds)
        if Lead.MODEL in self.style.leads:
            self._length = self.context.longest
        self._bars = np.minimum([path.total for path in worst], self.ceiling)
        typical = float(np.mean([np.abs(path.rewards).mean() for path in worst]))
        self._least_to_come = min(0.0, *(path.to_go.min() for path in worst)) - SLACK_STEPS * typical
        if Lead.MODEL in self.style.leads:  # going on may lose more than the episodes so far have shown
            self._least_to_come = -np.inf
        # A sweep that refines a seed's worst episode gives up on no branch before that episode's end.
        self._patient_until = np.array([len(path.rewards) if Keep.EXACT in self.style.keep else 0 for path in worst])
        self._worst_pushes = [unit_length(path.directions) for path in worst]
        if Keep.NEAR_EDGE in self.style.keep and self.context.edges:
            self._edge = self.context.rng.integers(len(self.context.edges.bias))
        if self.guide is not None:
            self._guiding_states = Landmarks(self.guide.observations, self.context.aim.unit)
            self._guiding_pushes = unit_length(self.guide.directions)

    def _roots(self) -> Branches:
        context = self.context
        count = len(self.seeds)
        seeds = [context.seeds[seed] for seed in self.seeds]
        context.world.reset(seeds, context.aim.disturbance(seeds, self.boost))
        roots = Branches(
            rows=np.arange(count),
            seeds=np.array(self.seeds),
            nodes=np.zeros(count, int),
            totals=np.zeros(count),
            leads=np.full(count, Lead.EXACT),
            deviations=np.zeros((count, context.aim.size), np.float32),
            strengths=np.ones(count, np.float32),
            points=np.zeros_like(context.world.observations[:count]),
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

    def _next_generation(self, branches: Branches, time: int) -> Branches:
        """Keep some of each seed's branches, and fill its other places with copies of them."""
        hopeful = branches.totals + self._least_to_come <= self._bars[branches.seeds]
        hopeful |= time < self._patient_until[branches.seeds]
        scores = {reason: self._scores(reason, branches, time) for reason in self.style.keep}
        width = self._width_at(time)
        survivors: list[int] = []
        parents: list[int] = []
        for seed in self.seeds:
            own = np.flatnonzero((branches.seeds == seed) & hopeful)
            if len(own):
                chosen = self._survivors(branches, own, scores, width)
                survivors += chosen
                parents += islice(cycle(chosen), width - len(chosen))
        taken = set(branches.rows[survivors].tolist())
        free = [row for row in range(len(survivors) + len(parents)) if row not in taken][: len(parents)]
        self.context.world.fork(branches.rows[parents], np.array(free, int))
        generation = branches[np.array(survivors + parents, int)]
        generation.rows[len(survivors) :] = free
        self._draw_directions(generation, first=0 if self.style.restless else len(survivors))
        return generation

    def _scores(self, reason: Keep, branches: Branches, time: int) -> Array:
        """Score each branch. Lower is more promising."""
        observations = self.context.world.observations[branches.rows]
        value = self.context.aim.guidance.value
        if reason is Keep.LOW_VALUE and (models := self.context.aim.guidance.models):
            memory = self.context.world.memory_of(branches.rows)
            return np.asarray(branches.totals + models[self.model].values(observations, memory))
        if reason is Keep.LOW_VALUE and value is not None:
            return np.asarray(branches.totals + value(observations)[:, 0])
        if reason is Keep.NEAR_GUIDE and self.guide is not None:
            return self._guiding_states.nearest(observations, time)[1]
        if reason is Keep.NEAR_EDGE and self.context.edges:
            nearness = self.context.edges.nearness(observations.reshape(len(observations), -1))
            return np.asarray(-nearness[:, self._edge])
        if reason is Keep.FAR_APART:
            return np.asarray(-self.context.clean.distances(observations).min(1))
        return branches.totals

    def _survivors(self, branches: Branches, own: Array, scores: dict[Keep, Array], width: int) -> list[int]:
        """Choose among the branches of one seed. Each reason to keep one ranks them, and the rankings take turns."""
        world = self.context.world
        count = max(1, round(self.style.surviving * width))
        exact = np.flatnonzero(branches.leads[own] == int(Lead.EXACT)) if Keep.EXACT in scores else np.zeros(0, int)
        distinct = selection.distinct(world.states(branches.rows[own]), branches.totals[own])
        if len(exact):
            distinct = np.concatenate([exact, np.setdiff1d(distinct, exact)])
        own = own[distinct]
        scaled = world.observations[branches.rows[own]].reshape(len(own), -1) / self.context.aim.unit
        rankings: list[Sequence[int]] = []
        for reason, score in scores.items():
            if reason is Keep.EXTREME:
                rankings.append(selection.extremes(np.column_stack([scaled, score[own]]), self.context.rng))
            elif reason is Keep.FAR_APART:
                rankings.append(selection.spread_out(scaled, int(score[own].argmin()), min(count, len(own))))
            elif reason is Keep.EXACT:
                rankings.append(range(len(exact)))
            else:
                rankings.append(score[own].argsort(kind="stable").tolist())
        if self.context.aim.rationed:  # the branch that has saved most goes on too, so that later moves are tried
            rankings.insert(1, [int(world.disturbance.savings(branches.rows[own]).argmax())])
        chosen: list[int] = own[selection.take_turns(rankings, count)].tolist()
        return chosen

    def _draw_directions(self, branches: Branches, first: int) -> None:
        """Draw new directions for the branches from `first` on."""
        aim = self.context.aim
        rng = self.context.rng
        count = len(branches) - first
        odds: dict[int, float] = {}
        for lead, weight in self.style.leads.items():
            if lead is Lead.DIRECTOR:
                odds |= {lead + index: weight for index in range(len(aim.guidance.directors))}
            elif lead is not Lead.GUIDE or self.guide is not None:
                odds[lead] = weight
        if aim.rationed:
            odds[Lead.REST] = RESTING * sum(odds.values())
        leads = rng.choice(list(map(int, odds)), count, p=np.array(list(odds.values())) / sum(odds.values()))
        lengths = rng.choice(self.style.deviations, count)
        lengths[leads == int(Lead.NOTHING)] = 1
        lengths[leads == int(Lead.REST)] = 0
        branches.leads[first:] = leads
        branches.deviations[first:] = lengths[:, None] * unit_length(rng.standard_normal((count, aim.size)))
        branches.strengths[first:] = np.where(rng.random(count) < self.style.partial_pushes, rng.random(count), 1)
        if Lead.RANDOM_POINT in odds:
            branches.points[first:] = rng.uniform(-2, 2, branches.points[first:].shape).clip(-1, 1)

    def _directions(self, branches: Branches, view: View, time: int) -> Array:
        """Add each branch's lead to its deviation."""
        directions = branches.deviations.copy()
        if len(led := branches.led_by(Lead.GUIDE)):
            directions[led] += self._guiding_pushes[self._guiding_states.nearest(view.observations[led], time)[0]]
        if len(led := np.concatenate([branches.led_by(Lead.OWN_WORST), branches.led_by(Lead.EXACT)])):
            pushes = np.array([own[min(time, len(own) - 1)] for own in self._worst_pushes])
            directions[led] += pushes[branches.seeds[led]]
        directors = self.context.aim.guidance.directors if Lead.DIRECTOR in self.style.leads else ()
        for index, director in enumerate(directors):
            if len(led := branches.led_by(Lead.DIRECTOR + index)):
                directions[led] += unit_length(director(view.observations[led]))
        return directions

    def _moves(self, view: View, directions: Array) -> Array:
        aim = self.context.aim
        if Lead.MODEL not in self.style.leads:
            return aim.moves(view, directions, self.boost)
        box = aim.target.threat.around(torch.from_numpy(view.observations), self.boost * aim.problem.level)
        return aim.guidance.models[self.model].shown(box, view.memory, directions).numpy()

    def _step(self, branches: Branches, tree: Tree, time: int) -> Transition:
        """Advance every branch in place, and add the step to the tree."""
        aim = self.context.aim
        worst = self.context.worst
        view = self.context.world.look(branches.rows)
        directions = self._directions(branches, view, time)
        moves = self._moves(view, directions)
        if self.style.partial_pushes or Lead.RANDOM_POINT in self.style.leads:
            moves = aim.vary(view, moves, branches, self.boost)
        recorded = {}
        for index in branches.led_by(Lead.EXACT).tolist():
            path = worst[branches.seeds[index]]
            if time < len(path.rewards):
                moves[index] = path.moves[time]
                recorded[index] = path.actions[time]
        if time == 0 and aim.largest_offset.any():  # an offset holds from here on
            held = np.array([worst[seed].moves[0] for seed in branches.seeds])
            offsets = held if self.offsets is None else self.offsets[branches.rows]
            moves = np.where(aim.largest_offset > 0, offsets, moves).astype(np.float32)
        actions, step = self.context.world.step(view, moves, recorded if aim.repeats_actions else None)
        if Lead.MODEL in self.style.leads:  # its directions may guide sweeps that only push
            directions = actions - aim.act(view, view.observations)[0]
        if aim.rationed:  # a path's directions guide others, so it must not seem to push where it could not
            directions = directions * aim.moved(moves)[:, None]
        tree.add(Path(view.observations, moves, actions, directions, step.rewards), branches.nodes)
        branches.nodes = np.arange(len(branches))
        branches.totals = branches.totals + step.rewards
        return step
