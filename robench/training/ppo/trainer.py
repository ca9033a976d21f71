"""The PPO trainer: play a batch, under an adversary if there is one, and learn from it with any regularisers."""

import copy
import json
import math
from collections.abc import Mapping
from statistics import fmean

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from robench import envs
from robench.envs.stepper import Array
from robench.errors import InputError, RunError
from robench.learning.collect import Collector, as_batch
from robench.learning.moments import RunningMoments
from robench.learning.ppo import Batch, Learner, Sample
from robench.nn.networks import Normalise
from robench.nn.recurrent import sequential
from robench.policies import ContinuousPolicy
from robench.progress import warn
from robench.specs.ppo import PPORecipe
from robench.specs.suite import find_listed
from robench.specs.task import Scale
from robench.threats import Box
from robench.training import memory
from robench.training.ppo import parts
from robench.training.ppo.drift import Drift, corners
from robench.training.ppo.pretrained import Pretrained
from robench.training.ppo.regularisers import Convex, Radial, Sgld
from robench.training.ppo.rehearsal import Rehearsal
from robench.training.ppo.sweep import PushedAgent
from robench.training.trainer import as_arrays, copy_into, open_collector
from robench.zoo import Agent

CLIP = 10.0  # of normalised inputs


class Episodes:
    """The episodes under way in a set of environments, with both players' memories and the returns so far."""

    def __init__(self, collector: Collector, memory_size: int) -> None:
        self.collector = collector
        self.totals = np.zeros(len(collector.observations))
        self.memory, self.adversary_memory = np.zeros((2, len(self.totals), memory_size), np.float32)

    def arrays(self) -> dict[str, Array]:
        return {"totals": self.totals, "memory": self.memory, "adversary_memory": self.adversary_memory}


class PPO:
    """See `robench.training.trainer.Trainer` for what each public method promises."""

    recipe_type = PPORecipe
    metric_names = ("eps", "collected_return", "kl", "std", "value_error", "search_eps", "penalty")

    def __init__(self, recipe: PPORecipe, device: torch.device, pretrained: Agent | None) -> None:
        self.recipe = recipe
        self.step = 0
        robust = recipe.robust
        self.rng = np.random.default_rng(recipe.seed)
        if device.type != "cpu":
            warn(f"PPO runs on the CPU, not on {device}")
        with envs.make(recipe.task) as env:
            shape = env.observation_space.shape or ()
            space = env.action_space
        if not (isinstance(space, gym.spaces.Box) and len(shape) == len(space.shape) == 1):
            raise InputError(
                f"PPO needs flat observations and continuous actions, unlike {recipe.env}; try trpo or sa-dqn"
            )
        self.low = space.low.astype(np.float32)
        self.high = space.high.astype(np.float32)
        inputs = shape[0]
        outputs = space.shape[0]
        _check_memory(recipe, inputs, outputs)
        self.scale = _threat_scale(recipe, inputs)
        self.eps = robust.eps.end if robust and self.scale else None

        start = Pretrained.of(pretrained, recipe, inputs, space) if pretrained else None
        self.agent = Learner(recipe, inputs, outputs, self.rng, start.actor if start else None)
        self.inputs = RunningMoments(shape)
        self.clip = start.clip if start else CLIP
        self.keeps_normaliser = start is not None  # since a change of it would change what the agent has learned
        if start:
            self.inputs.mean[:] = start.mean
            self.inputs.variance[:] = start.std**2
            if start.log_std is not None:
                self.agent.log_std.detach().copy_(start.log_std)
        self.regularisers = _regularisers(recipe)
        self.adversary = _adversary(recipe, outputs)
        self.rehearsal = self.adversary if isinstance(self.adversary, Rehearsal) else None
        self.atla = None
        if robust and robust.atla:
            settings = recipe.model_copy(update=robust.atla.plain() | {"log_std": 0.0, "robust": None})
            self.atla = Learner(settings, inputs, inputs, self.rng)

        self.latest: dict[str, float] = {}
        self.episodes = {
            player: Episodes(open_collector(recipe, recipe.envs, self.rng, shape), self.agent.actor.memory_size)
            for player in (["agent", "atla"] if self.atla else ["agent"])
        }

    def advance(self) -> None:
        recipe = self.recipe
        rate = recipe.rate_factor(self.step, recipe.final_lr_fraction)
        eps = recipe.robust.eps.at(self.step) if recipe.robust else 0
        if recipe.final_log_std is not None:
            ceiling = np.interp(self.step, [0, recipe.steps], [recipe.log_std, recipe.final_log_std])
            self.agent.log_std.detach().clamp_(max=float(ceiling))

        if self.rehearsal and self.step % self.rehearsal.settings.every < self._batch_steps:
            memory_size = self.agent.actor.memory_size
            self.rehearsal.search(self._pushed_agent, memory_size, self.inputs.std, self.rng)

        played, returns = self._play(self.episodes["agent"])
        # An update must see the inputs as the policy saw them. A fresh policy hardly depends on its inputs, though,
        # so the first batch can set their units at once.
        first_batch = not self.inputs.seen
        if first_batch and not self.keeps_normaliser:
            self.inputs.add(played["observations"])
        batch = self._batch(played, played["memory"], played["actions"], self._counted(played["rewards"]))
        if "pushes" in played:
            batch = batch._replace(shown=self._pushed(batch.states, played["pushes"]))
        self.latest = {"collected_return": fmean(returns)} if returns else {}
        self._learn(batch, rate, eps)

        if self.atla:  # it learns from a batch of its own, against the updated agent, and earns what the agent loses
            own, _ = self._play(self.episodes["atla"])
            self.atla.learn(self._batch(own, own["adversary_memory"], own["pushes"], -own["rewards"]), rate)
        if not first_batch and not self.keeps_normaliser:
            self.inputs.add(played["observations"])
        self.step += len(batch.states)

    @property
    def _batch_steps(self) -> int:
        return math.ceil(self.recipe.batch_size / self.recipe.envs) * self.recipe.envs

    def _pushed_agent(self, boost: float) -> PushedAgent:
        """The agent without its noise, under pushes of `boost` times eps."""

        def act(observations: Array, memories: Array, directions: Array) -> tuple[Array, Array]:
            states = self._normalised(observations.astype(np.float32))
            signs = corners(self._view(states, memories), torch.from_numpy(directions)).numpy()
            means, memories = self.agent.actor.step(states + boost * self._radius() * signs, memories)
            return means.clip(self.low, self.high), memories

        return act

    def _normalised(self, observations: Array) -> Array:
        states = (observations - self.inputs.mean.astype(np.float32)) / self.inputs.std
        return np.asarray(np.minimum(np.maximum(states, -self.clip), self.clip))

    def _counted(self, rewards: Array) -> Array:
        """The rewards that the agent learns from."""
        robust = self.recipe.robust
        if robust is None or robust.reward_cap is None:
            return rewards
        excess: Array = np.maximum(rewards - robust.reward_cap, 0)
        return rewards - (1 + robust.excess_cost) * excess

    def _play(self, episodes: Episodes) -> tuple[dict[str, Array], list[float]]:
        """A batch's columns, and the returns of the episodes that ended in it."""
        recipe = self.recipe
        rounds = []
        returns = []
        for _ in range(self._batch_steps // recipe.envs):
            states = self._normalised(episodes.collector.observations)
            columns: dict[str, Array] = {"memory": episodes.memory.copy()}
            columns["adversary_memory"] = episodes.adversary_memory.copy()
            if self.atla:
                columns["pushes"], episodes.adversary_memory[:] = self.atla.act(states, episodes.adversary_memory)
            elif self.adversary:
                columns["pushes"] = parts.push_of(self.adversary, self._view(states, columns["memory"]))
            shown = self._pushed(states, columns["pushes"]) if "pushes" in columns else states
            columns["actions"], episodes.memory[:] = self.agent.act(shown, episodes.memory)
            columns |= episodes.collector.step(np.minimum(np.maximum(columns["actions"], self.low), self.high))
            if self.rehearsal:
                columns["ended"] |= self.rehearsal.is_over()
            columns["over"] = over = columns["ended"]
            rounds.append(columns)
            episodes.totals += columns["rewards"]
            if over.any():
                returns += episodes.totals[over].tolist()
                for array in episodes.arrays().values():
                    array[over] = 0
                if self.rehearsal:
                    for row in np.flatnonzero(over).tolist():
                        fell = columns["terminated"][row]
                        self.rehearsal.begin(row, fell, episodes.collector, episodes.memory[row], self.rng)
        played = as_batch(rounds)
        if not all(np.isfinite(played[name]).all() for name in ("rewards", "observations", "next_observations")):
            raise RunError(
                f"{recipe.env} gave a non-finite observation or reward by step {self.step + recipe.batch_size}"
            )
        return played, returns

    def _batch(self, played: Mapping[str, Array], memories: Array, actions: Array, rewards: Array) -> Batch:
        """One player's side of `played`, as if it was shown the true states."""
        states = self._normalised(played["observations"])
        next_states = self._normalised(played["next_observations"])
        endings = played["terminated"], played["over"], played["ended"]
        return Batch(states, memories, actions, rewards, states, next_states, *endings)

    def _learn(self, batch: Batch, rate: float, eps: float) -> None:
        if self.step < (self.recipe.critic_warmup or 0):
            self.latest |= self.agent.learn(batch, rate, critic_only=True)
            return
        if not (self.recipe.robust and self.regularisers and eps):
            self.latest |= self.agent.learn(batch, rate)
            return
        for regulariser in self.regularisers:
            if isinstance(regulariser, Convex):
                regulariser.beta = self.recipe.robust.eps.falling().at(self.step)
        penalties = []

        def regularise(sample: Sample) -> None:
            view = self._view(batch.shown[sample.rows], batch.memories[sample.rows], eps)
            minibatch = parts.Minibatch(
                actor=view.actor,
                log_std=view.log_std,
                box=view.box,
                rng=view.rng,
                actions=torch.from_numpy(sample.actions),
                advantages=torch.from_numpy(sample.advantages),
                old_log_probabilities=torch.from_numpy(sample.old_log_probabilities),
                raw_advantages=torch.from_numpy(sample.raw_advantages),
            )
            penalties.append(sum(parts.add_gradient(regulariser, minibatch) for regulariser in self.regularisers))

        self.latest |= self.agent.learn(batch, rate, regularise)
        self.latest["penalty"] = fmean(penalties)

    def _radius(self, eps: float | None = None) -> Array:
        """How far each normalised input may move at `eps`, which is by default its final value."""
        assert self.recipe.robust is not None
        unit = np.array(self.scale.state) / self.inputs.std if self.scale else np.ones(self.inputs.mean.shape)
        radius: Array = (self.recipe.robust.eps.end if eps is None else eps) * unit
        return radius.astype(np.float32)

    def _pushed(self, states: Array, pushes: Array) -> Array:
        shown: Array = states + self._radius() * pushes.clip(-1, 1)
        return shown

    def _view(self, states: Array, memories: Array, eps: float | None = None) -> parts.View:
        box = Box.around(torch.tensor(states), torch.from_numpy(self._radius(eps)))
        return parts.View(self.agent.actor.at(memories), self.agent.log_std, box, self.rng)

    def healthy(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self._tensors().values())

    def metrics(self) -> dict[str, float]:
        metrics = dict(self.latest)
        if robust := self.recipe.robust:
            metrics["eps"] = robust.eps.at(self.step)
            if self.rehearsal:
                metrics["search_eps"] = float(self.rehearsal.boost) * robust.eps.end
        return metrics

    def policy(self) -> ContinuousPolicy:
        net = self._on_raw_inputs(self.agent.actor.module)
        value = None if self.recipe.lstm else self._on_raw_inputs(self.agent.critic.module)
        low = torch.tensor(self.low)
        high = torch.tensor(self.high)
        std = self.agent.log_std.detach().exp()
        policy = ContinuousPolicy(net, self.inputs.mean.shape, low, high, "clip", std=std, value=value)
        return policy.requires_grad_(False)

    def _on_raw_inputs(self, layers: nn.Sequential) -> nn.Sequential:
        normalise = Normalise(torch.tensor(self.inputs.mean), torch.tensor(self.inputs.std))
        clamp = [nn.Hardtanh(-self.clip, self.clip)] if math.isfinite(self.clip) else []
        return sequential(normalise, *clamp, *copy.deepcopy(layers))

    def _tensors(self) -> dict[str, Tensor]:
        """Everything that training changes, sharing its memory."""
        arrays = {"inputs": self.inputs.arrays()} | {f"{name}_envs": e.arrays() for name, e in self.episodes.items()}
        groups = {group: {name: torch.from_numpy(a) for name, a in own.items()} for group, own in arrays.items()}
        owners = {"agent": self.agent, "atla": self.atla, "adversary": self.adversary}
        groups |= {name: owner.tensors() for name, owner in owners.items() if owner}
        groups |= {f"regulariser{index}": part.tensors() for index, part in enumerate(self.regularisers)}
        return {f"{group}.{name}": tensor.detach() for group, own in groups.items() for name, tensor in own.items()}

    def state(self) -> dict[str, Array]:
        state = {"step": np.array(self.step), "rng": np.array(json.dumps(self.rng.bit_generator.state))}
        for player, episodes in self.episodes.items():
            state |= {f"{player}:{name}": array for name, array in episodes.collector.state().items()}
        if self.rehearsal:
            state |= self.rehearsal.state()
        return state | as_arrays(self._tensors())

    def restore(self, state: Mapping[str, Array]) -> None:
        self.step = int(state["step"])
        self.rng.bit_generator.state = json.loads(str(state["rng"]))
        copy_into(self._tensors(), state)
        if self.rehearsal:
            self.rehearsal.restore(state)
        for player, episodes in self.episodes.items():
            names = episodes.collector.state().keys()
            episodes.collector.restore({name: state[f"{player}:{name}"] for name in names})

    def close(self) -> None:
        for episodes in self.episodes.values():
            episodes.collector.close()


def _regularisers(recipe: PPORecipe) -> list[parts.Regulariser]:
    robust = recipe.robust
    chosen: list[parts.Regulariser] = []
    if robust and (sa := robust.sa):
        chosen.append(Convex(sa.kappa) if sa.solver == "convex" else Sgld(sa.kappa, sa.sgld_steps))
    if robust and robust.radial:
        chosen.append(Radial(robust.radial.share, recipe.clip, raw=robust.radial.advantages == "raw"))
    if robust and robust.regulariser:
        chosen.append(parts.make_own(robust.regulariser, parts.Regulariser))
    return chosen


def _adversary(recipe: PPORecipe, actions: int) -> parts.Adversary | None:
    """Other than ATLA's, which learns."""
    robust = recipe.robust
    if robust and robust.rehearsal:
        return Rehearsal(robust.rehearsal, envs.TaskFactory(recipe.training_task), recipe.envs, actions)
    if robust and robust.drift:
        return Drift(robust.drift.hold, recipe.envs, actions)
    return parts.make_own(robust.adversary, parts.Adversary) if robust and robust.adversary else None


def _threat_scale(recipe: PPORecipe, inputs: int) -> Scale | None:
    """What a robust recipe's eps multiplies, in raw units. None if that is the agent's own standard deviations."""
    robust = recipe.robust
    if robust is None or robust.units == "agent":
        return None
    listed = find_listed(recipe.task)
    scale = Scale(state=robust.scale) if robust.scale else listed.scale if listed else None
    if scale is None or len(scale.state) not in (1, inputs):
        raise InputError(
            f"robust.scale needs one entry, or one for each of the {inputs} inputs of this task; "
            "or set robust.units = 'agent'"
        )
    return scale


def _check_memory(recipe: PPORecipe, inputs: int, outputs: int) -> None:
    sizes = [inputs, *recipe.hidden, max(inputs, outputs)]  # no smaller than any actor or critic, or ATLA's
    weights = memory.dense_weights(sizes)
    numbers_per_row = 4 * sum(sizes)
    rows = recipe.batch_size
    if recipe.lstm:  # four gates, and sequences that are padded to the longest
        weights += 4 * sum(recipe.hidden) * recipe.hidden[-1]
        rows *= max(4, recipe.memory_steps // 4)
    elif recipe.robust and recipe.robust.sa:  # CROWN holds coefficients for both bounds of each output
        rows += 6 * outputs * recipe.batch_size // recipe.minibatches
    memory.check_weights(weights * (4 if recipe.robust and recipe.robust.atla else 2), "hidden")
    memory.check_update(rows * numbers_per_row, "batch_size or hidden")
