"""What the training loop asks of a trainer, and the pieces that every trainer uses to answer."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from robench import envs
from robench.envs.stepper import Array
from robench.errors import InputError
from robench.learning.collect import Collector
from robench.policies import Policy
from robench.specs.recipe import Recipe
from robench.specs.task import Scale


class Trainer(Protocol):
    """Its class has a `recipe_type`, and is called with such a recipe, a device, and the pretrained agent or None."""

    step: int  # environment steps so far
    scale: Scale | None  # the threat it trains against, for the card
    eps: float | None

    @property
    def metric_names(self) -> Sequence[str]: ...

    def advance(self) -> None:
        """Take a few steps and learn from them."""

    def healthy(self) -> bool:
        """Whether every weight and optimiser moment is finite."""

    def metrics(self) -> dict[str, float]:
        """The latest values of those of `metric_names` that apply."""

    def policy(self) -> Policy:
        """A frozen copy of the current policy, on the CPU."""

    def state(self) -> dict[str, Array]:
        """Everything that the rest of the run depends on."""

    def restore(self, state: Mapping[str, Array]) -> None:
        """Go back to a `state`."""

    def close(self) -> None:
        """Close its environments."""


def open_collector(
    recipe: Recipe, count: int, rng: np.random.Generator, shape: tuple[int, ...], dtype: Any = np.float32
) -> Collector:
    """`count` environments of the training task, whose observations must have the evaluation task's `shape`."""
    collector = Collector(envs.TaskFactory(recipe.training_task), count, rng, dtype)
    if collector.observations.shape[1:] != shape:
        collector.close()
        raise InputError("training_env_args changes the observations; move that setting to env_args")
    return collector


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """A trainer's tensors as part of its `state`."""
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def copy_into(tensors: Mapping[str, Tensor], state: Mapping[str, Array]) -> None:
    """Overwrite a trainer's tensors in place from a `state`, so that every view of them stays valid."""
    for name, tensor in tensors.items():
        tensor.copy_(torch.from_numpy(state[name]))
