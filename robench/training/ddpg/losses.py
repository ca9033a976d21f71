"""The robust terms of SA-DDPG (Zhang, Chen et al., NeurIPS 2020), as pure functions.

An actor maps states (batch, S) to actions before tanh (batch, A); a critic maps (batch, S + A) to (batch, 1).
"""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from robench.ascent import ascend, gradient_of
from robench.bounds import Layer, mixed_bounds, propagate, to_layers
from robench.bounds.activations import Square, Tanh
from robench.bounds.layers import Affine, Dense, Interval
from robench.threats import Box

Bounder = Callable[[Sequence[Layer], Tensor, Tensor], Interval]
SGLD_TEMPERATURE = 1e-5  # small, because the gradients it competes with are


def bounder(beta: float, full_backward: bool = False) -> Bounder:
    """CROWN with `full_backward`, and otherwise CROWN-IBP and IBP mixed by `beta`."""
    if full_backward:
        return lambda layers, lower, upper: propagate(layers, lower, upper, "crown")
    return lambda layers, lower, upper: mixed_bounds(layers, lower, upper, beta)


def action_bounds(actor: nn.Module, states: Box, bound: Bounder) -> Interval:
    """The range (batch, A) of the actions over each box of states."""
    lower, upper = bound(to_layers(actor), states.lower, states.upper)
    return lower.tanh(), upper.tanh()


def value_bounds(critic: nn.Module, states: Box, actions: Interval, bound: Bounder) -> Interval:
    """The range (batch, 1) of Q over each box of states and range of actions."""
    lower = torch.cat([states.lower, actions[0]], 1)
    upper = torch.cat([states.upper, actions[1]], 1)
    return bound(to_layers(critic), lower, upper)


def worst_value(critic: nn.Module, states: Box, actions: Tensor, bound: Bounder) -> Tensor:
    """A lower bound (batch, 1) on Q over each box: `critic_minimax`'s target, and what `actor_minimax` raises."""
    return value_bounds(critic, states, (actions, actions), bound)[0]


def value_width(critic: nn.Module, states: Box, actions: Interval, bound: Bounder) -> Tensor:
    """`critic_reg`, or `critic_reg_no_act` when the two ends of `actions` are equal: the mean width of Q's range."""
    lower, upper = value_bounds(critic, states, actions, bound)
    return (upper - lower).mean()


def actor_penalty(actor: nn.Module, states: Box, strategies: Collection[str], bound: Bounder) -> Tensor:
    """The sum of the chosen penalties, each a mean over rows and actions.

    `actor_reg` is the width of the action's range, `actor_tv_reg` the distance from the clean action to the
    range's far end, and `actor_l2_reg` that distance squared.
    """
    lower, upper = action_bounds(actor, states, bound)
    action = actor(states.centre).tanh()
    distance = torch.maximum(upper - action, action - lower)
    terms: dict[str, Callable[[], Tensor]] = {
        "actor_reg": lambda: upper - lower,
        "actor_tv_reg": lambda: distance,
        "actor_l2_reg": distance.square,
    }
    return torch.stack([term().mean() for name, term in terms.items() if name in strategies]).sum()


def fused_l2_penalty(actor: nn.Module, states: Box, bound: Bounder) -> Tensor:
    """`actor_l2_reg` with the loss inside the bounded network (Xu et al., NeurIPS 2020)."""
    action = actor(states.centre).tanh().detach()
    mean = Dense(action.new_full((1, action.shape[1]), 1 / action.shape[1]), action.new_zeros(1))
    layers: list[Layer] = [*to_layers(actor), Tanh(), Affine(action, action.new_ones(())), Square(), mean]
    return bound(layers, states.lower, states.upper)[1].mean()


def sgld_l2_penalty(actor: nn.Module, states: Box, steps: int, normal: Callable[[], Tensor]) -> Tensor:
    """`actor_l2_reg` at a state that Langevin dynamics finds: a lower bound, where the convex solver gives an upper.

    `normal()` draws standard normal noise shaped like the states.
    """
    action = actor(states.centre).tanh()
    fixed = action.detach()
    spread = SGLD_TEMPERATURE * (2 * states.radius / steps).sqrt()
    found = ascend(
        gradient_of(lambda points: (actor(points).tanh() - fixed).square().sum(1) / fixed.numel()),
        states,
        start=states.step(states.centre, normal(), 1 / steps),  # the gradient at the clean state is zero
        steps=steps,
        step_size=1 / steps,
        jitter=lambda step: normal() * spread / (step + 2),
    )
    penalty: Tensor = (actor(found).tanh() - action).square().mean()
    return penalty


def critic_attack(actor: nn.Module, critic: nn.Module, states: Box, steps: int, noise: Tensor) -> Tensor:
    """`adv_training`: states that lead the actor to the actions of lowest value. `noise` is uniform in ±1."""
    return ascend(
        gradient_of(lambda points: -critic(torch.cat([states.centre, actor(points).tanh()], 1)).squeeze(1)),
        states,
        start=states.sample(noise, 1 / steps),
        steps=steps,
        step_size=1 / steps,
    )
