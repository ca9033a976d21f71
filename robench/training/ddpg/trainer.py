"""The SA-DDPG trainer: collect a round of steps, then update."""

import copy
import json
from collections.abc import Mapping

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from robench import envs
from robench.errors import InputError
from robench.learning.collect import Collector, Exploration
from robench.learning.replay_buffer import Array, Replay
from robench.nn.networks import Normalise, describe_layers, mlp
from robench.policies import ContinuousPolicy, Critic
from robench.specs.ddpg import DDPGRecipe
from robench.specs.suite import DEFAULT_SUITE, find_listed
from robench.specs.task import Scale
from robench.threats import Box
from robench.training.ddpg import losses
from robench.training.ddpg.update import Learner
from robench.zoo import Agent


class DDPG:
    """See `robench.training.loop.Trainer` for what each public method promises."""

    recipe_type = DDPGRecipe
    metric_names = ("eps", "beta", "td_error", "value", "actor_penalty", "critic_penalty")

    def __init__(self, recipe: DDPGRecipe, device: torch.device, pretrained: Agent | None) -> None:
        self.recipe, self.device, self.step = recipe, device, 0
        self.rng = np.random.default_rng(recipe.seed)
        with envs.make(recipe.task) as env:
            states, actions = env.observation_space, env.action_space
        assert isinstance(states, gym.spaces.Box)
        if not (
            isinstance(actions, gym.spaces.Box) and actions.is_bounded() and len(actions.shape + states.shape) == 2
        ):
            raise InputError(f"SA-DDPG needs flat observations and bounded continuous actions, unlike {recipe.env}")
        self.low, self.high = actions.low.astype(np.float32), actions.high.astype(np.float32)
        size, count = states.shape[0], actions.shape[0]

        self.scale, self.eps = self._threat_scale(states), recipe.robust.eps.end if recipe.robust else None
        self.normalise = Normalise(torch.zeros(size), self._input_unit(size))
        actor, critics = self._fresh_networks(size, count)
        self.pretrained = pretrained is not None
        if pretrained:
            self._copy_weights(pretrained, actor, critics)
        self.normalise.to(device)
        scale = torch.tensor(self.scale.state if self.scale else 0.0, device=device) / self.normalise.std
        self.learner = Learner(recipe, actor, critics, scale, self.rng)
        self.replay = Replay(min(recipe.buffer_size, recipe.steps), recipe.envs, size, count)
        self.collector = Collector(envs.TaskFactory(recipe.training_task), recipe.envs, self.rng)
        if self.collector.observations.shape[1:] != states.shape:
            raise InputError("training_env_args changes the observations; move that setting to env_args")
        self.exploration = Exploration(recipe.noise, (recipe.envs, count), self.rng)

    def _suite_scale(self) -> Scale | None:
        listed = find_listed(self.recipe.task)
        return listed.scale if listed else None

    def _threat_scale(self, states: gym.spaces.Box) -> Scale | None:
        robust = self.recipe.robust
        if robust is None:
            return None
        if robust.scale_by == "none":
            return Scale(state=(1.0,) * states.shape[0])
        if robust.scale_by == "std":
            key, scale = "state_std", Scale(state=robust.state_std) if robust.state_std else self._suite_scale()
        else:
            ranges = robust.state_range or (zip(states.low, states.high, strict=True) if states.is_bounded() else ())
            widths = tuple(float(high - low) for low, high in ranges)
            key, scale = "state_range", Scale(state=widths) if widths else None
        if scale is None or len(scale.state) != states.shape[0]:
            raise InputError(f"robust.{key} needs one entry for each of the {states.shape[0]} inputs of this task")
        return scale

    def _input_unit(self, size: int) -> Tensor:
        if (given := self.recipe.input_std) is not None:
            if len(given) != size or not self.recipe.normalise:
                raise InputError(f"input_std needs normalise = true, and one entry for each of the {size} inputs")
            return torch.tensor(given)
        if not self.recipe.normalise:
            return torch.ones(size)
        if (scale := self._suite_scale()) is None:
            raise InputError(
                f"normalise needs a task that {DEFAULT_SUITE} lists; give input_std, or set normalise = false"
            )
        std = torch.tensor(scale.state)
        return std.where(std > 0, 1.0)

    def _fresh_networks(self, size: int, count: int) -> tuple[nn.Sequential, list[nn.Sequential]]:
        recipe = self.recipe
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(recipe.seed)
            actor = mlp([size, *recipe.actor_hidden, count])
            critics = [mlp([size + count, *recipe.critic_hidden, 1]) for _ in range(1 + recipe.twin_critics)]
        for network in (actor, *critics):
            for parameter in network[-1].parameters():
                parameter.data *= 0.01
        return actor, critics

    def _copy_weights(self, agent: Agent, actor: nn.Sequential, critics: list[nn.Sequential]) -> None:
        """Take the agent's normaliser, actor and, where their shapes agree with the recipe's, critics."""
        policy = agent.policy
        assert isinstance(policy.net, nn.Sequential)
        layers = list(policy.net)
        self.normalise.std.fill_(1)
        if isinstance(first := layers[0], Normalise):
            self.normalise, layers = copy.deepcopy(first), layers[1:]
        found = nn.Sequential(*layers)
        if not (
            isinstance(policy, ContinuousPolicy)
            and policy.squashing == "tanh"
            and describe_layers(found) == describe_layers(actor)
        ):
            raise InputError(
                f"pretrained: {agent.origin} has the layers {list(describe_layers(found))}, and the recipe needs "
                f"{list(describe_layers(actor))} before tanh; set env and actor_hidden to match"
            )
        actor.load_state_dict(found.state_dict())
        self.low, self.high = policy.low.numpy(), policy.high.numpy()
        if policy.critic and describe_layers(policy.critic.heads[0]) == describe_layers(critics[0]):
            for index, critic in enumerate(critics):
                critic.load_state_dict(policy.critic.heads[index % len(policy.critic.heads)].state_dict())

    def advance(self) -> None:
        recipe = self.recipe
        if self.step < recipe.warmup_steps and not self.pretrained:
            actions = self.rng.uniform(-1, 1, self.exploration.position.shape).astype(np.float32)
        else:
            states = self._attacked(self._states(self.collector.observations))
            actions = self.learner.actor.forward(states)[-1].tanh_().cpu().numpy()
            actions = (actions + self.exploration.draw()).clip(-1, 1)
        columns = self.collector.step((self.high + self.low) / 2 + actions * ((self.high - self.low) / 2))
        self.replay.add(actions=actions, **columns)
        self.exploration.restart(columns["ended"])
        self.step += recipe.envs
        if self.step >= recipe.warmup_steps:
            self._learn(recipe.updates_per_round or recipe.envs)

    def _learn(self, updates: int) -> None:
        recipe = self.recipe
        if self.learner.updates == 0 and recipe.normalise and not self.pretrained:
            self.normalise.mean[:] = torch.from_numpy(self.replay.columns["observations"][: len(self.replay)].mean(0))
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
        latest, robust = self.learner.latest, self.recipe.robust
        values = {name: float((value.abs() if name == "td_error" else value).mean()) for name, value in latest.items()}
        return values | ({"eps": robust.eps.at(self.step), "beta": robust.beta_at(self.step)} if robust else {})

    def policy(self) -> ContinuousPolicy:
        def frozen(*layers: nn.Module) -> nn.Sequential:
            return copy.deepcopy(nn.Sequential(*layers)).cpu().requires_grad_(False)

        critic = Critic(frozen(self.normalise), [frozen(*critic.module) for critic in self.learner.critics])
        net = frozen(self.normalise, *self.learner.actor.module)
        return ContinuousPolicy(
            net, self.normalise.mean.shape, torch.tensor(self.low), torch.tensor(self.high), "tanh", critic
        )

    def _live(self) -> dict[str, Tensor]:
        return self.learner.tensors() | {
            "input_mean": self.normalise.mean,
            "noise": torch.from_numpy(self.exploration.position),
        }

    def state(self) -> dict[str, Array]:
        return {
            "counters": np.array([self.step, self.learner.updates]),
            "rng": np.array(json.dumps(self.rng.bit_generator.state)),
            **{name: tensor.cpu().numpy() for name, tensor in self._live().items()},
            **self.replay.state(),
            **self.collector.state(),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        self.step, self.learner.updates = map(int, state["counters"])
        self.rng.bit_generator.state = json.loads(str(state["rng"]))
        for name, tensor in self._live().items():
            tensor.copy_(torch.from_numpy(state[name]))
        self.replay.restore(state)
        self.collector.restore(state)

    def close(self) -> None:
        self.collector.close()
