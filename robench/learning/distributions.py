"""Action distributions of on-policy training, as functions of a network's outputs (batch, outputs)."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from robench.envs.stepper import Array


class Distribution(Protocol):
    def sample(self, outputs: Array, rng: np.random.Generator) -> Array: ...

    def log_probability(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Up to a constant."""

    def score(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """The gradient of each log-probability at the outputs."""

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """Of each row, from `old` to `new`."""

    def fisher(self, outputs: Tensor, change: Tensor) -> Tensor:
        """The KL divergence's Hessian at `outputs`, times `change`."""


class Gaussian:
    """Outputs are the means, followed by the log standard deviations unless those are `fixed` at one value."""

    def __init__(self, fixed: float | None) -> None:
        self.fixed = fixed

    def _parts(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if self.fixed is not None:
            return outputs, outputs.new_tensor(self.fixed)
        mean, log_std = outputs.chunk(2, dim=1)
        return mean, log_std

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        mean, log_std = np.hsplit(outputs, 2) if self.fixed is None else (outputs, np.float32(self.fixed))
        drawn: Array = mean + np.exp(log_std) * rng.standard_normal(mean.shape, dtype=np.float32)
        return drawn

    def log_probability(self, outputs: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = self._parts(outputs)
        return -(((actions - mean) / log_std.exp()).square() / 2 + log_std).sum(1)

    def score(self, outputs: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = self._parts(outputs)
        of_mean = (actions - mean) * (-2 * log_std).exp()
        return of_mean if self.fixed is not None else torch.cat([of_mean, of_mean * (actions - mean) - 1], dim=1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (mean, log_std), (other_mean, other_log_std) = self._parts(old), self._parts(new)
        log_ratio = log_std - other_log_std
        from_spreads = (2 * log_ratio).expm1() / 2 - log_ratio
        from_means = ((mean - other_mean) / other_log_std.exp()).square() / 2
        return (from_spreads + from_means).sum(1)

    def fisher(self, outputs: Tensor, change: Tensor) -> Tensor:
        of_mean, of_log_std = self._parts(change)
        of_mean = of_mean * (-2 * self._parts(outputs)[1]).exp()
        return of_mean if self.fixed is not None else torch.cat([of_mean, 2 * of_log_std], dim=1)


class Categorical:
    """Outputs are logits."""

    def sample(self, outputs: Array, rng: np.random.Generator) -> Array:
        drawn: Array = (outputs + rng.gumbel(size=outputs.shape)).argmax(1)
        return drawn

    def log_probability(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return outputs.log_softmax(1).gather(1, actions[:, None]).squeeze(1)

    def score(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(actions, outputs.shape[1]) - outputs.softmax(1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return (old.softmax(1) * (old.log_softmax(1) - new.log_softmax(1))).sum(1)

    def fisher(self, outputs: Tensor, change: Tensor) -> Tensor:
        chances = outputs.softmax(1)
        return chances * (change - (chances * change).sum(1, keepdim=True))
