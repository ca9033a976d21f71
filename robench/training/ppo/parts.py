"""What a regulariser or a training adversary is given and must answer, and how a user's own is called."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from robench import plugins
from robench.envs.stepper import Array
from robench.errors import InputError, blamed_on, describe
from robench.specs.ppo import OwnPart
from robench.threats import Box


@dataclass(frozen=True)
class View:
    """The agent as it is now, at some normalised states."""

    actor: nn.Module  # from one state for each row to the mean actions; an LSTM answers from that row's memory
    log_std: Tensor  # of each action
    box: Box  # the states as its `centre`, and all that lies within eps of them
    rng: np.random.Generator  # draw only from this, and the run resumes exactly


@dataclass(frozen=True)
class Minibatch(View):
    """The steps of one update. The log-probabilities are those at collection, without the Gaussian's constant."""

    actions: Tensor
    advantages: Tensor
    old_log_probabilities: Tensor
    raw_advantages: Tensor  # before they were standardised


class Part:
    def tensors(self) -> dict[str, Tensor]:
        """Whatever the part changes as training goes on. Checkpoints save these, and restore them in place."""
        return {}


class Regulariser(Part):
    """A term that is added to the actor's loss, once eps is above 0."""

    def penalty(self, batch: Minibatch) -> Tensor:
        """One number to lower, which is differentiable in the actor's weights or `log_std`."""
        raise NotImplementedError


class Adversary(Part):
    """Perturbs what the agent is shown while it collects."""

    def push(self, view: View) -> Tensor:
        """The change of each input (rows, inputs), as a share of the box's radius. It is clipped to ±1."""
        raise NotImplementedError


P = TypeVar("P", bound=Part)


def make_own(named: OwnPart, base: type[P]) -> P:
    found = plugins.resolve(named.name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{named.name} must be a subclass of robench.training.ppo.{base.__name__}")
    try:
        return found(**named.args)
    except Exception as error:
        raise InputError(f"{named.name} cannot be made ({describe(error):.200}); check its args") from error


def add_gradient(regulariser: Regulariser, batch: Minibatch) -> float:
    """Add the penalty's gradient to those of the weights, and return the penalty."""
    with blamed_on(regulariser):
        penalty = regulariser.penalty(batch)
        torch.autograd.backward(penalty)
        return float(penalty.detach())


def push_of(adversary: Adversary, view: View) -> Array:
    with blamed_on(adversary):
        push = torch.as_tensor(adversary.push(view)).detach().float()
        if push.shape != view.box.centre.shape or push.isnan().any():
            raise ValueError(f"push must give numbers of shape {list(view.box.centre.shape)}, none of them NaN")
        return push.numpy()
