"""The attack that plans each episode in copies of the simulator, and then plays its plan."""

import torch
from torch import Tensor

from robench.attacks import guides
from robench.attacks.base import Target
from robench.attacks.battery import Director
from robench.attacks.beam import Beam, Guide
from robench.attacks.pullbacks import Array
from robench.envs import Env, snapshots
from robench.rollout import Turn
from robench.weights import Tensors


class Lookahead(Director):
    """Searches branches of the simulator around the directors' pushes, and plays the one that ends worst.

    An episode that outlasts its plan is left to the best director.
    """

    batch_episodes = 10
    exact = True  # contacts would amplify a last bit until the episode left its plan

    @classmethod
    def obstacle(cls, target: Target) -> str | None:
        if target.stochastic:
            return "needs deterministic actions"
        return super().obstacle(target) or snapshots.obstacle(target.agent.make_env)

    def __init__(self, target: Target, prepared: Tensors) -> None:
        super().__init__(target, prepared)
        self._plans: list[list[Array]] = []
        self._step = 0

    def _plan(self, turn: Turn) -> None:
        assert turn.snapshot is not None
        twins: list[Env] = []
        try:
            for row, place in enumerate(self.places(turn)):
                ranked = self.ranked[place]
                value = guides.network("value", next(tensors for tensors in ranked if "value.bias0" in tensors))
                guide = Guide(
                    self.push, float(ranked[0]["reach"]), [guides.network("director", t) for t in ranked], value
                )
                beam = Beam(
                    self.target,
                    guide,
                    float(turn.eps[row]),
                    turn.streams[row],
                    twins,
                    self.target.budget.battery.lookahead_steps,
                )
                info = {} if turn.mask is None else {"action_mask": turn.mask[row].numpy()}
                self._plans.append(beam.search(turn.snapshot(row), turn.box.centre[row].numpy(), info))
        finally:
            for twin in twins:
                twin.close()

    def perturb(self, turn: Turn) -> Tensor:
        if not self._plans:
            self._plan(turn)
        plans = [self._plans[row] for row in turn.rows.tolist()]
        shown = (turn.box.centre if self._step < min(map(len, plans)) else super().perturb(turn)).clone()
        for index, plan in enumerate(plans):
            if self._step < len(plan):
                shown[index] = torch.from_numpy(plan[self._step])
        self._step += 1
        return turn.box.project(shown)
