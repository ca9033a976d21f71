"""The SA-DDPG trainer: collect a round of steps, then update."""

import copy
import json
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from robench.envs.stepper import Array
from robench.errors import InputError
from robench.learning.collect import Exploration
from robench.learning.replay_buffer import Replay
from robench.nn.networks import Normalise
from robench.policies import ContinuousPolicy, Critic
from robench.specs.ddpg import DDPGRecipe
from robench.threats import Box
from robench.training.ddpg import losses, setup
from robench.training.ddpg.update import Learner
from robench.training.trainer import as_arrays, copy_into, open_collector
from robench.zoo import Agent


class DDPG:
    """See `robench.training.trainer.Trainer` for what each public method promises."""

    recipe_type = DDPGRecipe
    metric_names = ("eps", "beta", "td_error", "value", "actor_penalty", "critic_penalty")

    def __init__(self, recipe: DDPGRecipe, device: torch.device, pretrained: Agent | None) -> None:
        self.recipe, self.device, self.step = recipe, device, 0
        self.rng = np.random.default_rng(recipe.seed)
        states, actions = setup.spaces(recipe)
        inputs, outputs = states.shape[0], actions.shape[0]
        setup.check_memory(recipe, inputs, outputs)
        self.scale = setup.threat_scale(recipe, states)
        self.eps = recipe.robust.eps.end if recipe.robust else None

        self.low, self.high = setup.action_range(recipe, actions)
        self.normalise = Normalise(torch.zeros(inputs), setup.input_unit(recipe, inputs))
        actor, critics = setup.fresh_networks(recipe, inputs, outputs)
        self.pretrained = pretrained is not None
        if pretrained:
            self.normalise, own_range = setup.load_pretrained(pretrained, actor, critics)
            if recipe.action_limit and not np.array_equal(own_range, (self.low, self.high)):
                raise InputError(f"pretrained: {pretrained.origin} has another range of actions; remove action_limit")
            self.low, self.high = own_range
        self.normalise.to(device)
        normalised_scale = torch.tensor(self.scale.state if self.scale else 0.0, device=device) / self.normalise.std
        self.learner = Learner(recipe, actor, critics, normalised_scale, self.rng)
        if (noise := setup.observation_noise(recipe, self.scale)) is not None:
            self.learner.input_noise = noise.to(device) / self.normalise.std

        self.replay = Replay(min(recipe.buffer_size, recipe.steps), recipe.envs, inputs, outputs)
        self.collector = open_collector(recipe, recipe.envs, self.rng, states.shape)
        self.exploration = Exploration(recipe.noise, (recipe.envs, outputs), self.rng)

    def advance(self) -> None:
        recipe = self.recipe
        if self.step < recipe.warmup_steps and not self.pretrained:
            actions = self.rng.uniform(-1, 1, self.exploration.position.shape).astype(np.float32)
        else:
            states = self._attacked(self._states(self.collector.observations))
            actions = self.learner.actor.forward(self.learner.as_seen(states))[-1].tanh_().cpu().numpy()
            actions = (actions + self.exploration.draw()).clip(-1, 1)
        middle, half_range = (self.high + self.low) / 2, (self.high - self.low) / 2
        columns = self.collector.step(middle + actions * half_range)
        self.replay.add(actions=actions, **columns)
        self.exploration.restart(columns["ended"])
        self.step += recipe.envs
        if self.step >= recipe.warmup_steps:
            self._learn(recipe.updates_per_round or recipe.envs)

    def _learn(self, updates: int) -> None:
        """Draw the batches of all the round's `updates` at once, which is quicker."""
        recipe = self.recipe
        if self.learner.updates == 0 and recipe.normalise and not self.pretrained:
            seen = self.replay.columns["observations"][: len(self.replay)]
            self.normalise.mean[:] = torch.from_numpy(seen.mean(0))
        drawn = self.replay.sample(updates * recipe.batch_size, self.rng, recipe.gamma, recipe.n_step)
        columns = (
            self._states(drawn.observations),
            self._tensor(drawn.actions),
            self._tensor(drawn.rewards[:, None] * recipe.reward_scale),
            self._states(drawn.next_observations),
            self._tensor(drawn.discounts[:, None]),
        )
        if updates == 1:
            self.learner.update(columns, self.step)
            return
        for batch in zip(*(column.chunk(updates) for column in columns), strict=True):
            self.learner.update(batch, self.step)

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _states(self, observations: Array) -> Tensor:
        return self.normalise.forward(self._tensor(observations))

    def _attacked(self, states: Tensor) -> Tensor:
        """What the actor is shown while it collects; the buffer keeps the true states."""
        robust, learner = self.recipe.robust, self.learner
        if not robust or "adv_training" not in robust.strategies:
            return states
        chosen = self.rng.random((len(states), 1)) < robust.adv_ratio
        eps = (robust.adv_eps or robust.eps).at(self.step)
        if eps == 0 or not chosen.any():
            return states
        box = Box.around(states, self._tensor(chosen) * eps * learner.scale)
        noise = self._tensor(self.rng.uniform(-1, 1, states.shape).astype(np.float32))
        return losses.critic_attack(learner.actor.module, learner.critics[0].module, box, robust.adv_steps, noise)

    def healthy(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self.learner.tensors().values())

    def metrics(self) -> dict[str, float]:
        latest = self.learner.latest
        values = {name: float((value.abs() if name == "td_error" else value).mean()) for name, value in latest.items()}
        if robust := self.recipe.robust:
            values |= {"eps": robust.eps.at(self.step), "beta": robust.beta_at(self.step)}
        return values

    def policy(self) -> ContinuousPolicy:
        def frozen(*layers: nn.Module) -> nn.Sequential:
            return copy.deepcopy(nn.Sequential(*layers)).cpu().requires_grad_(False)

        critic = Critic(frozen(self.normalise), [frozen(*critic.module) for critic in self.learner.critics])
        net = frozen(self.normalise, *self.learner.actor.module)
        return ContinuousPolicy(
            net, self.normalise.mean.shape, torch.tensor(self.low), torch.tensor(self.high), "tanh", critic
        )

    def _tensors(self) -> dict[str, Tensor]:
        """Everything that training changes, sharing its memory."""
        return self.learner.tensors() | {
            "input_mean": self.normalise.mean,
            "noise": torch.from_numpy(self.exploration.position),
        }

    def state(self) -> dict[str, Array]:
        return {
            "counters": np.array([self.step, self.learner.updates]),
            "rng": np.array(json.dumps(self.rng.bit_generator.state)),
            **as_arrays(self._tensors()),
            **self.replay.state(),
            **self.collector.state(),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        self.step, self.learner.updates = map(int, state["counters"])
        self.rng.bit_generator.state = json.loads(str(state["rng"]))
        copy_into(self._tensors(), state)
        self.replay.restore(state)
        self.collector.restore(state)

    def close(self) -> None:
        self.collector.close()
