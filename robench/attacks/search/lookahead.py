"""The attack that plans each episode in copies of the simulator, and then plays its plan."""

from contextlib import closing

import torch
from torch import Tensor

from robench.attacks.base import Target
from robench.attacks.gradient.pullbacks import Array
from robench.attacks.learned.learned_attacks import Director
from robench.attacks.learned.stored_networks import load_network
from robench.attacks.search.beam import Beam, Guide
from robench.envs import snapshots
from robench.envs.steppers import open_stepper
from robench.nn.weights import Tensors
from robench.rollout import Turn


class Lookahead(Director):
    """Searches branches of the simulator around the directors' pushes, and plays the one that ends worst.

    An episode that outlasts its plan is left to the best director.
    """

    batch_episodes = 10
    # The rollout computes each row's action on its own, as the search did. In a batch the last bits would differ, and
    # contacts would amplify that until the episode left its plan.
    exact = True

    @classmethod
    def why_not_applicable(cls, target: Target) -> str | None:
        if target.stochastic:
            return "needs deterministic actions"
        return super().why_not_applicable(target) or snapshots.why_not_restorable(target.agent.make_env)

    def __init__(self, target: Target, prepared: Tensors) -> None:
        super().__init__(target, prepared)
        self._plans: list[list[Array]] = []
        self._step = 0

    def _plan(self, turn: Turn) -> None:
        """Search every episode of the batch, one after the other, from its first state."""
        assert turn.snapshot is not None
        with closing(open_stepper(self.target.agent.make_env)) as stepper:
            for row, place in enumerate(self.places(turn)):
                ranked = self.ranked[place]
                value = load_network("value", next(tensors for tensors in ranked if "value.bias0" in tensors))
                directors = [load_network("director", tensors) for tensors in ranked]
                guide = Guide(self.push, float(ranked[0]["reach"]), directors, value)
                steps = self.target.budget.battery.lookahead_steps
                beam = Beam(self.target, guide, float(turn.eps[row]), turn.streams[row], stepper, steps)
                info = {} if turn.mask is None else {"action_mask": turn.mask[row].numpy()}
                self._plans.append(beam.search(turn.snapshot(row), turn.box.centre[row].numpy(), info))
        self.hold(turn.memory)  # the searches left their branches' memory in the policy

    def perturb(self, turn: Turn) -> Tensor:
        if not self._plans:
            self._plan(turn)
        plans = [self._plans[row] for row in turn.rows.tolist()]
        all_planned = self._step < min(map(len, plans))
        shown = (turn.box.centre if all_planned else super().perturb(turn)).clone()
        for index, plan in enumerate(plans):
            if self._step < len(plan):
                shown[index] = torch.from_numpy(plan[self._step])
        self._step += 1
        return turn.box.project(shown)
