"""The base class of the algorithms that learn an attack."""

from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import Target
from robench.attacks.gradient.pullbacks import Array
from robench.attacks.gradient.pushing import Pusher
from robench.attacks.learned.stored_networks import standardised
from robench.learning.collect import AgentCollector
from robench.nn.weights import Tensors
from robench.policies import masked
from robench.rollout import mask_of
from robench.threats import Box

SURVEY_ENVS, SURVEY_ROUNDS = 4, 150  # the clean agent is first watched for this many steps in each environment


class Learner:
    """Learns one attack at one eps, from episodes in `envs` environments side by side.

    It first watches the clean agent. That gives the `mean` and `unit` that standardise the states, the `reward_unit`
    (a reward's mean size), and the `reach` of a push (see `Pusher`).
    """

    def __init__(self, target: Target, eps: float, rng: np.random.Generator, envs: int) -> None:
        self.target, self.eps, self.rng, self.push = target, eps, rng, Pusher(target)
        seen, memories, policy = [], [], target.policy
        with closing(AgentCollector(policy, target.agent.make_env, SURVEY_ENVS, rng)) as clean:
            for _ in range(SURVEY_ROUNDS):
                outputs, _ = policy.step(torch.from_numpy(clean.observations), clean.memory)
                if clean.memory is not None:
                    memories.append(clean.memory)
                actions = policy.action(masked(outputs, mask_of(policy, clean.infos)))
                seen.append(clean.step(actions.numpy()))
        self.push.hold(torch.cat(memories)[::4] if memories else None)
        states, rewards = (np.concatenate([step[name] for step in seen]) for name in ("observations", "rewards"))
        # A good agent's states hardly vary until it is attacked, so their spread alone would be too small a unit.
        unit = np.maximum(states.std(0), target.threat.scale.numpy() / 2)
        self.mean, self.unit = states.mean(0).ravel(), np.where(unit > 1e-6, unit, 1).ravel()
        self.reward_unit = float(np.abs(rewards).mean()) or 1.0
        self.reach = self.push.reach(target.threat.around(torch.from_numpy(states[::4]), eps), rng)
        self.collector = AgentCollector(policy, target.agent.make_env, envs, rng)

    def advance(self, done: float) -> None:
        """Take some steps and learn from them. `done` is the share of the learners' budget that is spent."""
        raise NotImplementedError

    def tensors(self) -> Tensors:
        """A copy of the attack so far."""
        return {name: torch.tensor(getattr(self, name)) for name in ("mean", "unit", "reach")}

    def situation(self, boost: float = 1.0) -> tuple[Box, Tensor | None]:
        """The threat sets, at `boost` times eps, and the action masks in the environments' current states."""
        self.push.hold(self.collector.memory)
        box = self.target.threat.around(torch.from_numpy(self.collector.observations), boost * self.eps)
        return box, mask_of(self.target.policy, self.collector.infos)

    def inputs(self, states: Array) -> Array:
        """Raw states as the attack's networks take them."""
        return standardised(states, self.mean, self.unit)

    def close(self) -> None:
        self.collector.close()
