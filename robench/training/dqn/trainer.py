"""The SA-DQN trainer: collect a round of steps, then update."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from robench import envs
from robench.envs.stepper import Array
from robench.errors import InputError
from robench.learning.frame_buffer import FrameReplay, Prioritiser
from robench.policies import DiscretePolicy, masked
from robench.specs.dqn import DQNRecipe
from robench.specs.suite import find_listed
from robench.specs.task import Scale
from robench.threats import Threat
from robench.training.dqn.networks import check_memory, fresh_networks, load_pretrained
from robench.training.dqn.update import Batch, Learner
from robench.training.trainer import as_arrays, copy_into, open_collector
from robench.zoo import Agent

NORMALISING_STEPS = 2000  # observations that the normaliser is fitted to
PIXEL_UNIT = 1 / 8  # of the pixel range: what a centred image is divided by


class DQN:
    """See `robench.training.trainer.Trainer` for what each public method promises."""

    recipe_type = DQNRecipe
    metric_names = (
        "eps", "beta", "exploration", "td_error", "value", "gradient_norm", "penalty", "robust_rate", "reconstruction",
        "attack_success",
    )  # fmt: skip

    def __init__(self, recipe: DQNRecipe, device: torch.device, pretrained: Agent | None) -> None:
        self.recipe, self.device, self.step, self.updates = recipe, device, 0, 0
        self.rng = np.random.default_rng(recipe.seed)
        with envs.make(recipe.task) as env:
            states, actions = env.observation_space, env.action_space
        assert isinstance(states, gym.spaces.Box)
        if not isinstance(actions, gym.spaces.Discrete) or actions.start != 0:
            raise InputError(f"SA-DQN needs discrete actions numbered from 0, unlike {recipe.env}")
        if envs.is_atari(recipe.env) and len(states.shape) == 3 and not recipe.atari:
            raise InputError(f"{recipe.env} needs preprocessing; add an [atari] table, which may be empty")
        self.shape, self.actions, self.pixels = states.shape, int(actions.n), envs.pixel_range(states)

        listed = find_listed(recipe.task)
        self.scale = self._threat_scale(listed.scale if listed else None)
        self.eps = recipe.robust.eps.end if recipe.robust else None
        if listed and listed.scale == self.scale:  # a recipe may train beyond the eps that its suite measures at
            self.eps = listed.eps

        check_memory(recipe, self.shape, self.actions)
        networks = fresh_networks(recipe, self.shape, self.actions)
        networks.normalise.std.fill_(self.pixels[1] if self.pixels else 1)
        self.pretrained = pretrained is not None
        if pretrained:
            load_pretrained(networks, pretrained, recipe.pretrained_part)
        for network in networks:
            network.to(device)
        threat = Threat.of(self.scale.state, self.shape, self.pixels, device) if self.scale else None
        self.learner = Learner(recipe, networks, threat, self.rng)

        dtype = np.uint8 if states.dtype == np.uint8 else np.float32
        frames = recipe.atari.frames if recipe.atari else 1
        capacity = min(recipe.buffer_size, recipe.steps)
        self.replay = FrameReplay(capacity, recipe.envs, self.shape, dtype, frames, self.actions)
        self.priorities = Prioritiser(self.replay, recipe.priorities.alpha) if recipe.priorities else None
        self.collector = open_collector(recipe, recipe.envs, self.rng, self.shape, dtype)

    def _threat_scale(self, listed: Scale | None) -> Scale | None:
        """What eps multiplies: the recipe's scale, or else the suite's, or else the range of a pixel."""
        robust, inputs = self.recipe.robust, int(np.prod(self.shape))
        scale = Scale(state=robust.scale) if robust and robust.scale else listed
        if scale is None and self.pixels:
            scale = Scale(state=(self.pixels[1],))
        if robust and (scale is None or len(scale.state) not in (1, inputs)):
            raise InputError(f"robust.scale needs one entry, or one for each of the {inputs} inputs of this task")
        return scale

    def advance(self) -> None:
        recipe = self.recipe
        self._collect()
        self.step += recipe.envs
        if self.step < recipe.warmup_steps:
            return
        if self.updates == 0 and recipe.normalise and not self.pretrained:
            self._fit_normaliser()
        for _ in range(recipe.updates_per_round or recipe.envs):
            self._update()

    def _collect(self) -> None:
        """Add one step of each environment to the buffer."""
        recipe, collector = self.recipe, self.collector
        masks, lives = envs.all_masks(collector.infos, self.actions), _lives(collector.infos)
        actions = self._explore(masks)
        columns = collector.step(actions)
        # A terminal state's mask is never used, and some tasks allow nothing there.
        next_infos = [
            {} if over else info for over, info in zip(columns["terminated"], collector.next_infos, strict=True)
        ]
        if recipe.life_is_episode:
            columns["terminated"] |= _lives(collector.next_infos) < lives
        if recipe.clip_rewards:
            columns["rewards"] = np.sign(columns["rewards"])
        columns["rewards"] = recipe.reward_scale * columns["rewards"]
        self.replay.add(actions=actions, masks=masks, next_masks=envs.all_masks(next_infos, self.actions), **columns)
        if self.priorities:
            self.priorities.admit()

    def _explore(self, masks: Array) -> Array:
        """Epsilon-greedy actions among those that `masks` allow. A fresh agent acts at random while it warms up."""
        warming = self.step < self.recipe.warmup_steps and not self.pretrained
        random = self.rng.random(len(masks)) < (1 if warming else self.recipe.exploration_at(self.step))
        actions: Array = np.where(masks, self.rng.random(masks.shape), -1).argmax(1)
        if not random.all():
            greedy = self._greedy(self._tensor(self.collector.observations).float(), self._tensor(masks))
            actions = np.where(random, actions, greedy.cpu().numpy())
        return actions

    @torch.no_grad()
    def _greedy(self, observations: Tensor, masks: Tensor) -> Tensor:
        """Under adversarial training the agent acts on attacked observations, and the buffer keeps the true ones."""
        robust, learner = self.recipe.robust, self.learner
        actions = masked(learner.net(observations), masks).argmax(1)
        eps = robust.eps.at(self.step) if robust else 0
        if not (robust and robust.adv_ratio and eps):
            return actions
        rows = self._tensor(self.rng.random(len(masks)) < robust.adv_ratio)
        if rows.any():
            assert learner.threat is not None
            shown = learner.attacked(learner.threat.around(observations[rows], eps), actions[rows], masks[rows])
            misled = masked(learner.net(shown), masks[rows]).argmax(1)
            learner.latest["attack_success"] = misled != actions[rows]
            actions[rows] = misled
        return actions

    def _fit_normaliser(self) -> None:
        """Images lose their mean, which leaves what moves. Other observations are standardised."""
        numbers = self.rng.integers(self.replay.oldest, self.replay.added, NORMALISING_STEPS)
        seen, normalise = self.replay.gather(numbers, 1, 1)[0].observations, self.learner.networks.normalise
        normalise.mean[:] = self._tensor(seen.mean(0))
        if self.pixels:
            normalise.std.fill_(PIXEL_UNIT * self.pixels[1])
        else:
            std = seen.std(0)
            normalise.std[:] = self._tensor(np.where(std > 1e-6, std, 1))

    def _update(self) -> None:
        recipe, replay = self.recipe, self.replay
        if self.priorities:
            numbers, weights = self.priorities.draw(recipe.batch_size, self.rng, recipe.importance_at(self.step))
        else:
            numbers = self.rng.integers(replay.oldest, replay.added, recipe.batch_size)
            weights = np.ones(len(numbers), np.float32)
        transitions, *masks = replay.gather(numbers, recipe.gamma, recipe.n_step)
        batch = Batch(*map(self._tensor, (*transitions, *masks, weights)))
        batch = batch._replace(
            observations=batch.observations.float(), next_observations=batch.next_observations.float()
        )
        errors = self.learner.update(batch, self.step)
        if self.priorities:
            self.priorities.update(numbers, errors.cpu().numpy())
        self.updates += 1
        if self.updates % recipe.target_every == 0:
            self.learner.refresh_target()

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def healthy(self) -> bool:
        return all(bool(tensor.sum().isfinite()) for tensor in self.learner.tensors().values())

    def metrics(self) -> dict[str, float]:
        values = {name: float(value.float().mean()) for name, value in self.learner.latest.items()}
        if robust := self.recipe.robust:
            values |= {"eps": robust.eps.at(self.step), "beta": robust.beta_at(self.step)}
        return values | {"exploration": self.recipe.exploration_at(self.step)}

    def policy(self) -> DiscretePolicy:
        decoder = self.learner.networks.decoder or None
        policy = DiscretePolicy(self.learner.net, self.shape, self.actions, stochastic=False, decoder=decoder)
        return copy.deepcopy(policy).cpu().requires_grad_(False)

    def _tensors(self) -> dict[str, Tensor]:
        """Everything that training changes, sharing its memory."""
        tensors = self.learner.tensors()
        if self.priorities:
            for name in ("blocks", "sums", "highest"):
                tensors[f"priorities.{name}"] = torch.from_numpy(getattr(self.priorities, name))
        return tensors

    def state(self) -> dict[str, Array]:
        return {
            "counters": np.array([self.step, self.updates]),
            "rng": np.array(json.dumps(self.rng.bit_generator.state)),
            **as_arrays(self._tensors()),
            **self.replay.state(),
            **self.collector.state(),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        self.step, self.updates = map(int, state["counters"])
        self.rng.bit_generator.state = json.loads(str(state["rng"]))
        copy_into(self._tensors(), state)
        self.replay.restore(state)
        self.collector.restore(state)

    def close(self) -> None:
        self.collector.close()


def _lives(infos: Sequence[Mapping[str, Any]]) -> Array:
    return np.array([info.get("lives", 0) for info in infos])
