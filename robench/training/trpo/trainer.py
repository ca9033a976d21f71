"""The TRPO trainer: collect a batch from many environments, let the attacker poison it, filter it, and update."""

import json
from collections.abc import Mapping

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from robench import envs
from robench.errors import InputError, RunError
from robench.learning.collect import Collector
from robench.learning.distributions import Categorical, Distribution, Gaussian
from robench.learning.replay_buffer import Array
from robench.nn.natural import TanhNetwork
from robench.nn.networks import Normalise, describe_layers
from robench.policies import ContinuousPolicy, DiscretePolicy, Policy
from robench.progress import warn
from robench.specs.trpo import TRPORecipe
from robench.training.trpo.poison import poisoned
from robench.training.trpo.update import Batch, Update, Values
from robench.zoo import Agent

CLIP = 5.0
FORBIDDEN = -1e4  # a logit whose action is never drawn


class TRPO:
    """See `robench.training.loop.Trainer` for what each public method promises."""

    recipe_type = TRPORecipe
    metric_names = ("true_return", "kl", "step_taken", "huber_failed", "poisoned", "dropped", "caught", "delta")
    scale, eps = None, None

    def __init__(self, recipe: TRPORecipe, device: torch.device, pretrained: Agent | None) -> None:
        self.recipe, self.device, self.step = recipe, device, 0
        self.rng, generator = np.random.default_rng(recipe.seed), torch.Generator().manual_seed(recipe.seed)
        self.attacker_rng = np.random.default_rng([recipe.seed, 1])
        with envs.make(recipe.task) as env:
            shape, self.space = env.observation_space.shape or (), env.action_space
        if len(shape) == 1 and isinstance(self.space, gym.spaces.Discrete) and self.space.start == 0:
            self.actions, free = int(self.space.n), 0
            self.distribution: Distribution = Categorical()
        elif len(shape) == 1 and isinstance(self.space, gym.spaces.Box) and len(self.space.shape) == 1:
            self.actions, free = self.space.shape[0], self.space.shape[0] * recipe.learn_std
            self.distribution = Gaussian(None if recipe.learn_std else recipe.log_std)
        else:
            raise InputError(f"TRPO needs flat observations, and flat Box or Discrete actions, unlike {recipe.env}")
        self.network = TanhNetwork([*shape, *recipe.hidden, self.actions], free)
        self.vector = self.network.fresh(generator, recipe.log_std).to(device)
        self.values = Values(recipe, shape[0], generator, device)
        self.seen, self.mean, self.variance = np.zeros(()), np.zeros(shape), np.ones(shape)
        self.totals = np.zeros(recipe.envs)  # of the episodes that are under way
        self.latest: dict[str, float] = {}
        self._warned = False
        if pretrained:
            self._copy_weights(pretrained)
        self.collector = Collector(envs.TaskFactory(recipe.training_task), recipe.envs, self.rng)
        if self.collector.observations.shape[1:] != shape:
            raise InputError("training_env_args changes the observations; move that setting to env_args")

    def _copy_weights(self, agent: Agent) -> None:
        net, policy = agent.policy.net, agent.policy
        if (found := describe_layers(net)) != (wanted := describe_layers(self.policy().net)):
            raise InputError(
                f"pretrained: {agent.origin} has the layers {list(found)}, and the recipe needs {list(wanted)}; "
                "set env and hidden to match"
            )
        normalise = next(net.children())
        assert isinstance(normalise, Normalise)
        weights = nn.utils.parameters_to_vector(net.parameters())
        self.vector[: len(weights)] = weights
        if self.network.free and isinstance(policy, ContinuousPolicy) and policy.std is not None:
            self.vector[len(weights) :] = policy.std.log()
        self.mean[:], self.variance[:] = normalise.mean.numpy(), normalise.std.numpy() ** 2
        self.seen[...] = agent.card.training.steps if agent.card.training else self.recipe.batch_size

    def _std(self) -> Array:
        return np.where(self.variance > 1e-12, np.sqrt(self.variance), 1).astype(np.float32)

    def _observe(self, observations: Array) -> None:
        share, shift = (
            len(observations) / (self.seen + len(observations)),
            observations.mean(0, dtype=float) - self.mean,
        )
        self.variance[:] = (1 - share) * (self.variance + share * shift**2) + share * observations.var(0, dtype=float)
        self.mean += share * shift
        self.seen += len(observations)

    def _states(self, observations: Array) -> Tensor:
        return self._tensor(((observations - self.mean.astype(np.float32)) / self._std()).clip(-CLIP, CLIP))

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def _collect(self) -> dict[str, Array]:
        """Columns whose rows run environment after environment. On a few rows NumPy acts faster than torch."""
        collector, space, rounds, finished = self.collector, self.space, [], []
        *hidden, last = [(w.T.cpu().numpy(), b.cpu().numpy()) for w, b in self.network.layers(self.vector)]
        free = np.tile(self.vector[len(self.vector) - self.network.free :].cpu().numpy(), (self.recipe.envs, 1))
        mean, std = self.mean.astype(np.float32), self._std()
        for _ in range(-(-self.recipe.batch_size // self.recipe.envs)):
            x = np.minimum(np.maximum((collector.observations - mean) / std, -CLIP), CLIP)
            for weight, bias in hidden:
                x = np.tanh(x @ weight + bias)
            outputs, barred = x @ last[0] + last[1], np.zeros((len(x), 1), np.float32)
            if isinstance(space, gym.spaces.Box):
                actions = self.distribution.sample(np.hstack([outputs, free]) if free.size else outputs, self.rng)
                columns = collector.step(np.minimum(np.maximum(actions, space.low), space.high))
            else:
                barred = np.where(envs.all_masks(collector.infos, self.actions), 0, np.float32(FORBIDDEN))
                columns = collector.step(actions := self.distribution.sample(outputs + barred, self.rng))
            rounds.append(columns | {"actions": actions, "barred": barred})
            self.totals += columns["rewards"]
            if (ended := columns["ended"]).any():
                finished += self.totals[ended].tolist()
                self.totals[ended] = 0
        self.latest = {"true_return": float(np.mean(finished))} if finished else {}
        rounds[-1]["ended"] = np.ones_like(ended)
        return {name: np.concatenate(np.stack([part[name] for part in rounds], axis=1)) for name in rounds[0]}

    def advance(self) -> None:
        recipe, columns = self.recipe, self._collect()
        if not all(np.isfinite(column).all() for column in columns.values()):
            raise RunError(
                f"{recipe.env} gave a non-finite observation or reward by step {self.step + recipe.batch_size}"
            )
        if first := not self.seen:  # the fresh policy hardly depends on its inputs, so their units may still change
            self._observe(columns["observations"])
        states = self._states(columns["observations"])
        next_values = self.values(self._states(columns["next_observations"])) * ~columns["terminated"]
        actions, barred = self._tensor(columns["actions"]), self._tensor(columns["barred"])
        batch = Batch(states, actions, barred, self.values(states), next_values, columns["ended"])
        self._learn(
            Update(recipe, self.network, self.distribution, self.vector, batch), columns["rewards"].astype(float)
        )
        if not first:
            self._observe(columns["observations"])
        self.step += len(states)

    def _learn(self, update: Update, true_rewards: Array) -> None:
        def progress(rewards: Array) -> float:
            true_advantages = update.advantages(true_rewards, self.recipe.gae_lambda)
            change = update.scores.times(update.full_step(update.defended(rewards))[1]).cpu().numpy()
            return float((true_advantages - true_advantages.mean()) @ change)

        batch = update.batch
        rewards, rows, delta = poisoned(true_rewards, batch.segments, self.recipe.poison, self.attacker_rng, progress)
        defended = update.defended(rewards)
        if defended.huber_failed and not self._warned:
            warn("a Huber fit failed, so the advantages' median and mean distance stand in; see huber_failed")
            self._warned = True
        kept, goals = defended.filtered.kept, batch.values + update.advantages(rewards, lam=1)
        self.values.fit(batch.states[kept], self._tensor(goals).float()[kept], self.rng)
        if stepped := update.stepped(defended):
            self.vector, self.latest["kl"] = stepped
        dropped = ~kept.cpu().numpy()
        counts = {"poisoned": rows.sum(), "dropped": dropped.sum(), "caught": (rows & dropped).sum()}
        events = {"step_taken": stepped is not None, "huber_failed": defended.huber_failed}
        self.latest |= {name: int(value) for name, value in (counts | events).items()}
        self.latest |= {"delta": delta} if rows.any() else {}

    def healthy(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self._live().values())

    def metrics(self) -> dict[str, float]:
        return dict(self.latest)

    def policy(self) -> Policy:
        layers: list[nn.Module] = [
            Normalise(torch.tensor(self.mean), torch.tensor(self._std())),
            nn.Hardtanh(-CLIP, CLIP),
        ]
        for weight, bias in self.network.layers(vector := self.vector.cpu()):
            layers += [linear := nn.Linear(weight.shape[1], len(weight), device="meta"), nn.Tanh()]
            linear.load_state_dict({"weight": weight.clone(), "bias": bias.clone()}, assign=True)
        net = nn.Sequential(*layers[:-1]).requires_grad_(False)
        if not isinstance(self.space, gym.spaces.Box):
            return DiscretePolicy(net, self.mean.shape, self.actions, stochastic=True)
        log_std = vector[-self.actions :] if self.recipe.learn_std else torch.full([self.actions], self.recipe.log_std)
        low, high = torch.tensor(self.space.low), torch.tensor(self.space.high)
        return ContinuousPolicy(net, self.mean.shape, low, high, "clip", std=log_std.exp())

    def _live(self) -> dict[str, Tensor]:
        arrays = {name: torch.from_numpy(getattr(self, name)) for name in ("seen", "mean", "variance", "totals")}
        adam = {f"values_adam_{name}": tensor for name, tensor in self.values.optimiser.state.items()}
        return arrays | adam | {"policy": self.vector, "values": self.values.flat.vector}

    def state(self) -> dict[str, Array]:
        return {
            "step": np.array(self.step),
            "rng": np.array(json.dumps([rng.bit_generator.state for rng in (self.rng, self.attacker_rng)])),
            **{name: tensor.cpu().numpy() for name, tensor in self._live().items()},
            **self.collector.state(),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        self.step = int(state["step"])
        self.rng.bit_generator.state, self.attacker_rng.bit_generator.state = json.loads(str(state["rng"]))
        for name, tensor in self._live().items():
            tensor.copy_(torch.from_numpy(state[name]))
        self.collector.restore(state)

    def close(self) -> None:
        self.collector.close()
