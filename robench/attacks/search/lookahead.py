"""The attack that plans each episode with sweeps down the directors' value function, and then plays its plan."""

import math
from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Target
from robench.attacks.learned.learned_attacks import Director
from robench.attacks.search import slowing, trials
from robench.attacks.search.aim import ObservationAim
from robench.attacks.search.branches import Lead
from robench.attacks.search.context import Context, metered
from robench.attacks.search.paths import Path
from robench.attacks.search.problem import Problem
from robench.attacks.search.sweep import Keep, Style, Sweep
from robench.envs import randomness, snapshots
from robench.envs.stepper import Array, Stepper
from robench.envs.steppers import open_stepper
from robench.nn.weights import Tensors
from robench.policies import Policy, State, masked
from robench.rollout import Turn, row_by_row
from robench.rollout.world import Steerable, View, World

LOOK_AHEAD = Style(
    keep=(Keep.LOW_VALUE,),
    leads={Lead.DIRECTOR: 1},
    segment=8,
    surviving=0.5,
    deviations=(0.0, 0.5, 1.0, 3.0),
    restless=True,
)
LEAST_WIDTH, MAX_WIDTH = 4, 48


class Lookahead(Director):
    """Searches branches of the simulator around the directors' pushes, and plays the one that ends worst.

    An episode that leaves its plan, or outlasts it, is left to the best director. Planning needs about five times an
    episode's length in steps, and with fewer the attack equals `director`.
    """

    batch_episodes = 10
    # The rollout computes each row's action on its own, as the search did. In a batch the last bits would differ, and
    # contacts would amplify that until the episode left its plan.
    exact = True

    @classmethod
    def why_not_applicable(cls, target: Target) -> str | None:
        if target.stochastic or target.policy.draws:
            return "needs deterministic actions"
        return super().why_not_applicable(target) or snapshots.why_not_restorable(target.agent.make_env)

    def __init__(self, target: Target, prepared: Tensors) -> None:
        super().__init__(metered(target), prepared)
        self._plans: dict[int, Path] = {}  # of the rows that are still on theirs
        self._time = 0

    def perturb(self, turn: Turn) -> Tensor:
        if self._time == 0:
            with closing(open_stepper(self.target.agent.make_env)) as stepper, randomness.kept_global_state():
                self._plans = {row: self._plan(turn, row, stepper) for row in range(len(turn.rows))}
            self.hold(turn.memory)  # the sweeps left their branches' memory in the policy
        planned = {}
        for index, row in enumerate(turn.rows.tolist()):
            plan = self._plans.pop(row, None)
            true = turn.box.centre[index : index + 1].numpy()
            if plan is not None and np.array_equal(plan.observations[self._time : self._time + 1], true):
                planned[index] = plan.moves[self._time]
                self._plans[row] = plan
        shown = (turn.box.centre if len(planned) == len(turn.rows) else super().perturb(turn)).clone()
        for index, move in planned.items():
            shown[index] = torch.from_numpy(move)
        self._time += 1
        return turn.box.project(shown)

    def _plan(self, turn: Turn, row: int, stepper: Stepper) -> Path:
        """Let the best director play one episode alone, and then sweep it for as long as the steps allow."""
        eps = float(turn.eps[row])
        problem = Problem(self.target.threat, eps, [0], (), (), {"director": self.prepared}, deterministic=True)
        aim = ObservationAim(self.target, problem, turn.box.centre[row : row + 1].numpy(), turn.streams[row])
        aim.push = self.push
        unplayed = Path.unplayed(aim.size)
        context = Context(aim, _FromSnapshot(stepper, self.target.policy, turn, row), [unplayed])
        steps = self.target.budget.battery.lookahead_steps
        last_step = context.meter.steps + steps
        if self.models:
            style = slowing.DEVIATE
            context.worst[0] = Sweep(context, [0], slowing.FOLLOW, 1, 1, last_step).run().get(0, unplayed)
        else:
            style = LOOK_AHEAD
            aim.reach = float(self.ranked[self.place_of(eps)][0]["reach"])
            trials.try_out(context, [0], trials.directed(aim.guidance.directors[0]), longest=steps)
        while context.lowest is not unplayed:
            if last_step - context.meter.steps < LEAST_WIDTH * len(context.lowest.rewards):
                break
            found = _Beam(context, [0], style, MAX_WIDTH, style.segment, last_step).run()
            context.worst[0] = found.get(0, context.lowest)
        return context.lowest


class _Beam(Sweep):
    """A sweep of one episode that is as wide as its remaining steps allow."""

    def _width_at(self, time: int) -> int:
        best = self.context.lowest
        if time == 0:
            limit = self.context.world.stepper.steps_left(0)
            steps_cost = best.total < 0 and limit < math.inf  # then the worst episode takes them all
            self._likely_length = limit if steps_cost else len(best.rewards)
        to_come = max(self._likely_length - time, 4 * self.segment)
        return int(np.clip((self.last_step - self.context.meter.steps) // to_come, 1, self.width))


class _FromSnapshot(World):
    """A world whose episode starts where a row of the turn is, with random draws of its own from there on."""

    def __init__(self, stepper: Stepper, policy: Policy, turn: Turn, row: int) -> None:
        super().__init__(stepper, policy, self._act_row_by_row)
        assert turn.snapshot is not None
        self._snapshot = turn.snapshot(row)
        self._observations = turn.box.centre[row : row + 1].numpy()
        self._masks = None if turn.mask is None else turn.mask[row : row + 1]
        self._future = int(turn.streams[row].integers(2**31))

    def reset(self, seeds: Sequence[int], disturbance: Steerable) -> None:
        rows = np.zeros(1, int)
        self.stepper.restore(0, self._snapshot)
        self.redraw(rows, [self._future])  # an attacker may not see the episode's real draws
        self.enter(rows, self._observations, self._masks, self._policy.initial_state(1))

    def _act_row_by_row(self, view: View, shown: Array) -> tuple[Array, State | None]:
        outputs, memory = row_by_row(self._policy, torch.from_numpy(shown), view.memory)
        return self._policy.action(masked(outputs, view.masks)).numpy(), memory
