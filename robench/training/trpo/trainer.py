"""The TRPO trainer: collect a batch from many environments, let the attacker poison it, filter it, and update."""

import json
import math
from collections.abc import Mapping

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from robench import envs
from robench.envs.stepper import Array
from robench.errors import InputError, RunError
from robench.learning.collect import as_batch
from robench.learning.distributions import Categorical, Distribution, Gaussian
from robench.learning.moments import RunningMoments
from robench.nn import compute
from robench.nn.natural import TanhNetwork
from robench.nn.networks import Normalise, describe_layers
from robench.policies import ContinuousPolicy, DiscretePolicy, Policy
from robench.progress import warn
from robench.specs.trpo import Screen, TRPORecipe
from robench.training import memory
from robench.training.trainer import as_arrays, copy_into, open_collector
from robench.training.trpo.evidence import UNKNOWN_CEILING, Ceiling, Steps
from robench.training.trpo.poison import poisoned
from robench.training.trpo.screen import describe_steps, feature_count
from robench.training.trpo.update import Batch, Update, Values
from robench.training.trpo.victim import BatchVictim
from robench.zoo import Agent

CLIP = 5.0  # of normalised inputs
STEPS_PER_FEATURE = 5  # with fewer, a screen could fit the poison too
FORBIDDEN = -1e4  # a logit whose action is never drawn


class TRPO:
    """See `robench.training.trainer.Trainer` for what each public method promises."""

    recipe_type = TRPORecipe
    metric_names = ("true_return", "kl", "step_taken", "huber_failed", "poisoned", "dropped", "caught", "delta")
    scale = None
    eps = None

    def __init__(self, recipe: TRPORecipe, device: torch.device, pretrained: Agent | None) -> None:
        self.recipe = recipe
        self.device = compute.with_float64(device)
        self.step = 0
        if self.device != device:
            warn(f"TRPO needs 64-bit floats, which {device} lacks, so it runs on the CPU")
        self.rng = np.random.default_rng(recipe.seed)
        generator = torch.Generator().manual_seed(recipe.seed)
        self.attacker_rng = np.random.default_rng([recipe.seed, 1])

        with envs.make(recipe.task) as env:
            shape = env.observation_space.shape or ()
            self.space = env.action_space
        if len(shape) == 1 and isinstance(self.space, gym.spaces.Discrete) and self.space.start == 0:
            self.actions = int(self.space.n)
            learned_stds = 0
            self.distribution: Distribution = Categorical()
        elif len(shape) == 1 and isinstance(self.space, gym.spaces.Box) and len(self.space.shape) == 1:
            self.actions = self.space.shape[0]
            learned_stds = self.actions if recipe.learn_std else 0
            self.distribution = Gaussian(None if recipe.learn_std else recipe.log_std)
        else:
            raise InputError(f"TRPO needs flat observations, and flat Box or Discrete actions, unlike {recipe.env}")
        _check_memory(recipe, shape[0], self.actions)
        if recipe.regresses_rewards:
            _check_screen(recipe, feature_count(shape[0], self.actions, recipe.screen or Screen()))

        self.network = TanhNetwork([*shape, *recipe.hidden, self.actions], learned_stds)
        self.vector = self.network.fresh(generator, recipe.log_std).to(self.device)  # the policy's weights
        self.values = Values(recipe, shape[0], generator, self.device)
        self.inputs = RunningMoments(shape)
        if pretrained:
            self._copy_weights(pretrained)

        self.totals = np.zeros(recipe.envs)  # the true returns so far of the episodes that are under way
        self.ceiling = UNKNOWN_CEILING  # what the screen remembers of earlier batches
        self.latest: dict[str, float] = {}
        self._warned = False
        self.collector = open_collector(recipe, recipe.envs, self.rng, shape)

    def advance(self) -> None:
        self._learn(*self.gather())

    def gather(self) -> tuple[Update, Array]:
        """Collect a batch. Returns what follows from it for any rewards, and its true rewards."""
        recipe = self.recipe
        columns = self._collect()
        if not all(np.isfinite(column).all() for column in columns.values()):
            raise RunError(
                f"{recipe.env} gave a non-finite observation or reward by step {self.step + recipe.batch_size}"
            )
        # An update must see the inputs as the policy saw them. A fresh policy hardly depends on its inputs, though,
        # so the first batch can set their units at once.
        first_batch = not self.inputs.seen
        if first_batch:
            self.inputs.add(columns["observations"])
        states = self._states(columns["observations"])
        batch = Batch(
            states=states,
            actions=self._tensor(columns["actions"]),
            barred=self._tensor(columns["barred"]),
            values=self.values(states),
            next_values=self.values(self._states(columns["next_observations"])) * ~columns["terminated"],
            stops=columns["ended"],
            steps=self._steps(columns) if recipe.regresses_rewards else None,
            ceiling=self.ceiling,
        )
        if not first_batch:
            self.inputs.add(columns["observations"])
        self.step += len(states)
        return Update(recipe, self.network, self.distribution, self.vector, batch), columns["rewards"].astype(float)

    def _collect(self) -> dict[str, Array]:
        """Columns whose rows run environment after environment. On a few rows NumPy acts faster than torch."""
        recipe = self.recipe
        collector = self.collector
        space = self.space
        vector = self.vector.cpu()
        *hidden, (last_weight, last_bias) = [(w.T.numpy(), b.numpy()) for w, b in self.network.layers(vector)]
        log_stds = np.tile(vector[len(vector) - self.network.free :].numpy(), (recipe.envs, 1))  # empty unless learned
        mean = self.inputs.mean.astype(np.float32)
        std = self.inputs.std
        rounds = []
        returns = []
        for _ in range(math.ceil(recipe.batch_size / recipe.envs)):
            x = np.minimum(np.maximum((collector.observations - mean) / std, -CLIP), CLIP)
            for weight, bias in hidden:
                x = np.tanh(x @ weight + bias)
            outputs = x @ last_weight + last_bias
            if isinstance(space, gym.spaces.Box):
                barred = np.zeros((len(x), 1), np.float32)
                actions = self.distribution.sample(
                    np.hstack([outputs, log_stds]) if log_stds.size else outputs, self.rng
                )
                columns = collector.step(np.minimum(np.maximum(actions, space.low), space.high))
            else:
                barred = np.where(envs.all_masks(collector.infos, self.actions), 0, np.float32(FORBIDDEN))
                actions = self.distribution.sample(outputs + barred, self.rng)
                columns = collector.step(actions)
            rounds.append(columns | {"actions": actions, "barred": barred})
            self.totals += columns["rewards"]
            if (ended := columns["ended"]).any():
                returns += self.totals[ended].tolist()
                self.totals[ended] = 0
        self.latest = {"true_return": float(np.mean(returns))} if returns else {}
        return as_batch(rounds)

    def _steps(self, columns: Mapping[str, Array]) -> Steps:
        """Describe the steps for a screen. A reward follows from the action as the task got it."""
        if isinstance(self.space, gym.spaces.Box):
            sent = columns["actions"].clip(self.space.low, self.space.high)
        else:
            sent = columns["actions"][:, None] == np.arange(self.actions)
        step = columns["observations"], sent, columns["next_observations"], columns["terminated"], columns["ended"]
        return describe_steps(*step, self.recipe.screen or Screen(), self.recipe.seed)

    def _learn(self, update: Update, true_rewards: Array) -> None:
        batch = update.batch
        victim = BatchVictim(update, true_rewards)
        attack = poisoned(true_rewards, batch.segments, self.recipe.poison, self.attacker_rng, victim)
        defended = update.defended(attack.rewards)
        self.ceiling = defended.ceiling
        if defended.huber_failed and not self._warned:
            warn("a Huber fit failed, so the advantages' median and mean distance stand in; see huber_failed")
            self._warned = True

        kept = defended.filtered.kept
        returns = batch.values + update.advantages(defended.rewards, lam=1)
        self.values.fit(batch.states[kept], self._tensor(returns).float()[kept], self.rng)
        stepped = update.stepped(defended)
        if stepped:
            self.vector, self.latest["kl"] = stepped

        dropped = defended.replaced | ~kept.cpu().numpy()
        self.latest |= {
            "poisoned": int(attack.rows.sum()),
            "dropped": int(dropped.sum()),
            "caught": int((attack.rows & dropped).sum()),
            "step_taken": int(stepped is not None),
            "huber_failed": int(defended.huber_failed),
        }
        if attack.delta is not None:
            self.latest["delta"] = attack.delta

    def _states(self, observations: Array) -> Tensor:
        return self._tensor(((observations - self.inputs.mean.astype(np.float32)) / self.inputs.std).clip(-CLIP, CLIP))

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def healthy(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self._tensors().values())

    def metrics(self) -> dict[str, float]:
        return dict(self.latest)

    def policy(self) -> Policy:
        vector = self.vector.cpu()
        shape = self.inputs.mean.shape
        normalise = Normalise(torch.tensor(self.inputs.mean), torch.tensor(self.inputs.std))
        layers: list[nn.Module] = [normalise, nn.Hardtanh(-CLIP, CLIP)]
        for weight, bias in self.network.layers(vector):
            linear = nn.Linear(weight.shape[1], len(weight), device="meta")
            linear.load_state_dict({"weight": weight.clone(), "bias": bias.clone()}, assign=True)
            layers += [linear, nn.Tanh()]
        net = nn.Sequential(*layers[:-1]).requires_grad_(False)
        if not isinstance(self.space, gym.spaces.Box):
            return DiscretePolicy(net, shape, self.actions, stochastic=True)
        log_std = vector[-self.actions :] if self.recipe.learn_std else torch.full([self.actions], self.recipe.log_std)
        low = torch.tensor(self.space.low)
        high = torch.tensor(self.space.high)
        return ContinuousPolicy(net, shape, low, high, "clip", std=log_std.exp())

    def _copy_weights(self, agent: Agent) -> None:
        """Take the agent's policy and normaliser. The value function starts afresh."""
        policy = agent.policy
        net = policy.net
        found = describe_layers(net)
        wanted = describe_layers(self.policy().net)
        if found != wanted:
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
        self.inputs.mean[:] = normalise.mean.numpy()
        self.inputs.variance[:] = normalise.std.numpy() ** 2
        self.inputs.seen[...] = agent.card.training.steps if agent.card.training else self.recipe.batch_size

    def _tensors(self) -> dict[str, Tensor]:
        """Everything that training changes, sharing its memory."""
        arrays = self.inputs.arrays() | {"totals": self.totals}
        return {
            **{name: torch.from_numpy(array) for name, array in arrays.items()},
            **{f"values_adam_{name}": tensor for name, tensor in self.values.optimiser.state.items()},
            "policy": self.vector,
            "values": self.values.flat.vector,
        }

    def state(self) -> dict[str, Array]:
        return {
            "step": np.array(self.step),
            "rng": np.array(json.dumps([rng.bit_generator.state for rng in (self.rng, self.attacker_rng)])),
            "ceiling": np.array(self.ceiling),
            **as_arrays(self._tensors()),
            **self.collector.state(),
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        self.step = int(state["step"])
        self.rng.bit_generator.state, self.attacker_rng.bit_generator.state = json.loads(str(state["rng"]))
        self.ceiling = Ceiling(*map(float, state.get("ceiling", UNKNOWN_CEILING)))  # checkpoints of 0.1.0 have none
        copy_into(self._tensors(), state)
        self.collector.restore(state)

    def close(self) -> None:
        self.collector.close()


def _check_memory(recipe: TRPORecipe, inputs: int, actions: int) -> None:
    policy = [inputs, *recipe.hidden, actions]
    value = [inputs, *recipe.value_hidden, 1]
    memory.check_weights(memory.dense_weights(policy) + memory.dense_weights(value), "hidden or value_hidden")
    memory.check_update(3 * recipe.batch_size * (sum(policy) + sum(value)), "batch_size, hidden or value_hidden")
    if recipe.value_solver == "lbfgs":  # it keeps 25 vectors of 64-bit floats
        memory.check_update(50 * memory.dense_weights(value), "value_hidden, or set value_solver = 'adam'")
    else:  # all the minibatches' rows are drawn at once, as 64-bit integers
        numbers = recipe.value_batch_size * (2 * recipe.value_steps + 3 * sum(value))
        memory.check_update(numbers, "value_steps, value_batch_size or value_hidden")
    if recipe.sever:  # an informed filter may assume up to a half, and then a round drops a quarter of the batch
        memory.check_update(recipe.batch_size * 2 * (2 * recipe.sever.neighbours + 1), "batch_size or sever.neighbours")


def _check_screen(recipe: TRPORecipe, features: int) -> None:
    if recipe.batch_size < STEPS_PER_FEATURE * features:
        raise InputError(
            f"the screen fits {features} numbers to each batch, which takes {STEPS_PER_FEATURE * features} steps; "
            "raise batch_size, or lower screen.random_features"
        )
    memory.check_update(8 * recipe.batch_size * features, "batch_size or screen.random_features")  # 64-bit copies
