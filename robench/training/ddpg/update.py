"""SA-DDPG's networks and one update of them, with TD3's refinements (Fujimoto et al., ICML 2018) as options."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from robench.nn.flat import FlatAdam, FlatGroup
from robench.specs.ddpg import ACTOR_PENALTIES, DDPGRecipe
from robench.threats import Box
from robench.training.ddpg import losses


class Learner:
    """Works on normalised states and actions in ±1. `scale` is what eps multiplies, in those units."""

    def __init__(
        self,
        recipe: DDPGRecipe,
        actor: nn.Sequential,
        critics: Sequence[nn.Sequential],
        scale: Tensor,
        rng: np.random.Generator,
    ) -> None:
        self.recipe, self.scale, self.rng = recipe, scale, rng
        modules = {"actor": [actor], "critics": list(critics)}
        modules |= {f"target_{name}": copy.deepcopy(group) for name, group in modules.items()}
        self.groups = {name: FlatGroup(group, scale.device) for name, group in modules.items()}
        self.optimisers = {name: FlatAdam(self.groups[name]) for name in ("actor", "critics")}
        self.actor, self.critics = self.groups["actor"].networks[0], self.groups["critics"].networks
        self.strategies = recipe.robust.strategies if recipe.robust else ()
        self.input_noise: Tensor | None = None  # its standard deviation, on normalised states
        self.updates = 0
        self.latest: dict[str, Tensor] = {}  # the last update's errors and penalties, for the metrics

    def tensors(self) -> dict[str, Tensor]:
        """Everything that an update changes, sharing its memory."""
        live = {name: group.vector for name, group in self.groups.items()}
        for name, optimiser in self.optimisers.items():
            live |= {f"{name}_adam_{key}": value for key, value in optimiser.state.items()}
        return live

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.rng.standard_normal(tuple(shape), dtype=np.float32)).to(self.scale.device)

    def as_seen(self, states: Tensor) -> Tensor:
        """What the actor is shown. The critics always get the true states."""
        return states if self.input_noise is None else states + self.input_noise * self.normal(states.shape)

    def update(self, batch: Sequence[Tensor], step: int) -> None:
        """One critic update, and an actor and target update when one is due. See `Transitions` for the `batch`."""
        recipe = self.recipe
        states, actions, rewards, next_states, discounts = batch
        robust = _RobustTerms(self, states, step) if recipe.robust and recipe.robust.eps.at(step) > 0 else None
        rate = recipe.rate_factor(step, recipe.final_lr_fraction)

        targets = torch.addcmul(rewards, discounts, self._next_values(next_states, robust))
        inputs = torch.cat([states, actions], 1)
        for critic in self.critics:
            trace = critic.forward(inputs)
            self.latest["td_error"] = errors = trace[-1] - targets
            critic.backward(trace, errors / len(errors))
        if robust:
            robust.add_critic_gradients()
        self.optimisers["critics"].step(rate * recipe.critic_lr)

        self.updates += 1
        if self.updates % recipe.policy_delay:
            return
        if step >= recipe.warmup_steps + recipe.critic_warmup_steps:
            if robust and "actor_minimax" in self.strategies:
                self.groups["actor"].gradient.zero_()  # the worst-case value takes the place of Q
            else:
                self._set_policy_gradient(states)
            if robust:
                robust.add_actor_gradients()
            self.optimisers["actor"].step(rate * recipe.actor_lr)
        for name in self.optimisers:
            self.groups[f"target_{name}"].vector.lerp_(self.groups[name].vector, recipe.tau)

    def _next_values(self, states: Tensor, robust: "_RobustTerms | None") -> Tensor:
        recipe, critics = self.recipe, self.groups["target_critics"].networks
        actions = self.groups["target_actor"].networks[0].forward(self.as_seen(states))[-1].tanh_()
        if recipe.target_noise:
            noise = self.normal(actions.shape).mul_(recipe.target_noise)
            actions.add_(noise.clamp_(-recipe.target_noise_clip, recipe.target_noise_clip)).clamp_(-1, 1)
        if robust and "critic_minimax" in self.strategies:
            box = Box.around(states, robust.box.radius)
            with torch.no_grad():
                values = [losses.worst_value(critic.module, box, actions, robust.bound) for critic in critics]
        else:
            inputs = torch.cat([states, actions], 1)
            values = [critic.forward(inputs)[-1] for critic in critics]
        return values[0] if len(values) == 1 else torch.minimum(*values)

    def _set_policy_gradient(self, states: Tensor) -> None:
        """The gradient of mean(-Q(s, tanh(u)) + saturation_weight × |u|² / 2), where u is the actor's output."""
        actor_trace = self.actor.forward(self.as_seen(states))
        actions = actor_trace[-1].tanh()
        critic_trace = self.critics[0].forward(torch.cat([states, actions], 1))
        self.latest["value"] = critic_trace[-1]
        at_values = torch.full_like(critic_trace[-1], -1 / len(states))
        at_actions = self.critics[0].input_gradient(critic_trace, at_values)[:, states.shape[1] :]
        before_tanh = at_actions * (1 - actions.square())
        before_tanh.add_(actor_trace[-1], alpha=self.recipe.saturation_weight / len(states))
        self.actor.backward(actor_trace, before_tanh)


class _RobustTerms:
    """The robust terms of one update. Each adds its gradient to the plain one that is already there."""

    def __init__(self, learner: Learner, states: Tensor, step: int) -> None:
        assert learner.recipe.robust is not None
        self.learner, self.settings = learner, learner.recipe.robust
        self.box = Box.around(states, self.settings.eps.at(step) * learner.scale)
        self.bound = losses.bounder(self.settings.beta_at(step), self.settings.full_backward)

    def add_critic_gradients(self) -> None:
        actor, ranges = self.learner.actor, []
        if "critic_reg" in self.settings.strategies:
            with torch.no_grad():
                ranges.append(losses.action_bounds(actor.module, self.box, self.bound))
        if "critic_reg_no_act" in self.settings.strategies:
            actions = actor.forward(self.box.centre)[-1].tanh()
            ranges.append((actions, actions))
        if ranges:
            critics = [critic.module for critic in self.learner.critics]
            widths = torch.stack([losses.value_width(q, self.box, a, self.bound) for q in critics for a in ranges])
            torch.autograd.backward(self.settings.critic_weight * widths.sum())
            self.learner.latest["critic_penalty"] = widths.detach()

    def add_actor_gradients(self) -> None:
        learner, actor, terms = self.learner, self.learner.actor.module, []
        if "actor_minimax" in self.settings.strategies:
            worst = losses.worst_value(learner.critics[0].module, self.box, actor(self.box.centre).tanh(), self.bound)
            learner.latest["value"] = worst.detach()
            terms.append(-worst.mean())
        if any(name in self.settings.strategies for name in ACTOR_PENALTIES):
            penalty = self._actor_penalty(actor)
            learner.latest["actor_penalty"] = penalty.detach()
            terms.append(self.settings.actor_weight * penalty)
        if terms:
            torch.autograd.backward(terms, inputs=list(actor.parameters()))

    def _actor_penalty(self, actor: nn.Module) -> Tensor:
        box = Box.around(self.box.centre[: self.settings.penalty_rows], self.box.radius)
        if self.settings.solver == "sgld":
            shape = box.centre.shape
            return losses.sgld_l2_penalty(actor, box, self.settings.sgld_steps, lambda: self.learner.normal(shape))
        if self.settings.loss_fusion:
            return losses.fused_l2_penalty(actor, box, self.bound)
        return losses.actor_penalty(actor, box, self.settings.strategies, self.bound)
