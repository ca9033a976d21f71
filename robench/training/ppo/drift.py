"""A training adversary that makes the simulator search's moves, without its copies of the simulator."""

import numpy as np
import torch
from torch import Tensor

from robench.training.ppo.parts import Adversary, View


def corners(view: View, directions: Tensor) -> Tensor:
    """Give the signs of each box's corner that moves the action farthest in its direction, to first order."""
    states = view.box.centre.requires_grad_()
    return torch.autograd.grad((view.actor(states) * directions).sum(), states)[0].sign()


class Drift(Adversary):
    """Pushes each environment's action in one random direction, which changes after `hold` steps on average.

    Noise that is drawn anew at each step mostly cancels. A push that lasts builds up the drift that ends in a fall.
    A short direction gives a weaker push, so that the agent does not come to rely on being pushed.
    """

    def __init__(self, hold: int, envs: int, actions: int) -> None:
        self.hold, self.directions = hold, torch.zeros(envs, actions)

    def push(self, view: View) -> Tensor:
        directions = self._steer(view.rng)
        return corners(view, directions) * directions.square().mean(1, keepdim=True).sqrt().clamp(max=1)

    def _steer(self, rng: np.random.Generator) -> Tensor:
        """Give this step's directions."""
        changing = torch.from_numpy(rng.random(len(self.directions)) < 1 / self.hold)
        fresh = torch.from_numpy(rng.standard_normal(self.directions.shape, dtype=np.float32))
        self.directions[changing] = fresh[changing]
        return self.directions

    def tensors(self) -> dict[str, Tensor]:
        return {"directions": self.directions}
