"""One update of SA-DQN's networks."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from robench.nn.flat import FlatAdam, FlatVector
from robench.policies import masked
from robench.specs.dqn import DQNRecipe
from robench.threats import Box, Threat
from robench.training.dqn import losses
from robench.training.dqn.networks import Networks


class Batch(NamedTuple):
    """`Transitions` as tensors, with the allowed actions before and after, and each row's importance weight."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    discounts: Tensor
    masks: Tensor
    next_masks: Tensor
    weights: Tensor


class Learner:
    """Works on raw observations, so that it trains against the very `threat` that the agent will be measured under."""

    def __init__(self, recipe: DQNRecipe, networks: Networks, threat: Threat | None, rng: np.random.Generator) -> None:
        self.recipe, self.networks, self.threat, self.rng = recipe, networks, threat, rng
        self.net, self.target = networks.whole(), copy.deepcopy(networks.head)
        self.teacher = copy.deepcopy(self.net) if recipe.robust and recipe.robust.anchor is not None else None
        parts: dict[str, nn.Module] = {"head": networks.head, "target": self.target}
        if recipe.autoencoder:
            parts["autoencoder"] = nn.ModuleList([networks.encoder, networks.decoder])
        self.groups = {name: FlatVector(list(part.parameters())) for name, part in parts.items()}
        self.optimisers = {name: FlatAdam(self.groups[name], recipe.adam_eps) for name in parts if name != "target"}
        self.latest: dict[str, Tensor] = {}

    def tensors(self) -> dict[str, Tensor]:
        """Everything that training changes, sharing its memory."""
        live = {name: group.vector for name, group in self.groups.items()}
        live |= dict(self.networks.normalise.named_buffers())
        for name, optimiser in self.optimisers.items():
            live |= {f"{name}_adam_{key}": value for key, value in optimiser.state.items()}
        return live

    def refresh_target(self) -> None:
        self.groups["target"].vector.copy_(self.groups["head"].vector)

    def attacked(self, box: Box, chosen: Tensor, mask: Tensor) -> Tensor:
        """The observations in `box` that PGD finds against the `chosen` actions."""
        robust = self.recipe.robust
        assert robust is not None
        noise = torch.from_numpy(2 * self.rng.random(box.centre.shape, dtype=np.float32) - 1).to(chosen.device)
        return losses.margin_attack(self.net, box, chosen, mask, robust.attack_steps, noise, robust.attack_reach)

    def update(self, batch: Batch, step: int) -> Tensor:
        """One gradient step on the TD loss, the robust regulariser and the auto-encoder's loss. Returns TD errors."""
        recipe = self.recipe
        normalise, encoder, head, decoder = self.networks
        states, next_states = normalise(batch.observations), normalise(batch.next_observations)
        codes, next_codes = encoder(states), encoder(next_states)
        with torch.no_grad():
            online = head(next_codes) if recipe.double else None
            next_values = losses.next_values(self.target(next_codes), online, batch.next_masks)
            goals = batch.rewards + batch.discounts * next_values
        values = head(codes.detach())
        errors: Tensor = values.gather(1, batch.actions[:, None]).squeeze(1) - goals
        loss = (batch.weights * losses.td_loss(errors, recipe.loss)).mean()
        self.latest |= {"td_error": errors.detach().abs(), "value": goals}
        if (robust := recipe.robust) and robust.solver != "none" and robust.eps.at(step) > 0:
            penalties = self._penalties(batch, masked(values.detach(), batch.masks).argmax(1), step)
            loss = loss + robust.kappa * (batch.weights[: len(penalties)] * penalties).mean()
        if recipe.autoencoder:
            distortion = (decoder(codes) - states).square().mean() + (decoder(next_codes) - next_states).square().mean()
            loss, self.latest["reconstruction"] = loss + distortion, distortion.detach()
        self._descend(loss, recipe.rate_factor(step, recipe.final_lr_fraction))
        return errors.detach()

    def _penalties(self, batch: Batch, chosen: Tensor, step: int) -> Tensor:
        """The regulariser on each of the first `penalty_rows`, which is low where no attack changes `chosen`."""
        robust = self.recipe.robust
        assert robust is not None and self.threat is not None
        rows = slice(robust.penalty_rows)
        box = self.threat.around(batch.observations[rows], robust.eps.at(step))
        chosen, mask = chosen[rows], batch.masks[rows]
        if self.teacher and robust.anchor is not None:
            with torch.no_grad():
                values = masked(self.teacher(box.centre), mask)
            regret = values.amax(1) - values.gather(1, chosen[:, None]).squeeze(1)
            chosen = torch.where(regret > robust.anchor, values.argmax(1), chosen)
        if robust.solver == "pgd":
            margins = losses.margins_at(self.net(self.attacked(box, chosen, mask)), chosen)
        else:
            margins = losses.certified_margins(self.net, box, chosen, mask.shape[1], robust.beta_at(step))
        if robust.loss == "hinge":
            penalties = losses.hinge(margins, chosen, mask, robust.hinge)
        else:
            penalties = losses.cross_entropy(margins, chosen, mask)
        self.latest |= {"penalty": penalties.detach(), "robust_rate": losses.least(margins.detach(), chosen, mask) > 0}
        return penalties

    def _descend(self, loss: Tensor, rate: float) -> None:
        recipe, gradients = self.recipe, [self.groups[name].gradient for name in self.optimisers]
        for gradient in gradients:
            gradient.zero_()
        torch.autograd.backward(loss)
        norm = torch.stack([gradient.dot(gradient) for gradient in gradients]).sum().sqrt()
        self.latest["gradient_norm"] = norm
        if 0 < recipe.gradient_clip < norm:
            for gradient in gradients:
                gradient *= recipe.gradient_clip / norm
        self.optimisers["head"].step(rate * recipe.lr)
        if recipe.autoencoder:
            self.optimisers["autoencoder"].step(rate * recipe.autoencoder.lr)
