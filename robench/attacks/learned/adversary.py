"""ATLA's learned adversary (Zhang et al., ICLR 2021): PPO picks the perturbation, and is paid the agent's loss."""

import numpy as np
import torch

from robench.attacks.base import Target
from robench.attacks.learned.learner import Learner
from robench.attacks.learned.stored_networks import store_network
from robench.envs.stepper import Array
from robench.learning import ppo
from robench.learning.collect import as_batch
from robench.nn.weights import Tensors
from robench.specs.ppo import PPORecipe

ENVS = 16
ROUNDS = 128  # a batch has this many steps in each environment
LEARNING_RATE = 3e-3  # as ATLA's adversary has
EPOCHS = 4
MINIBATCHES = 8


class Adversary(Learner):
    """Trains the attacker with PPO, one batch at a time.

    The attacker observes the true state. Its action is a direction, in which the observation moves to the edge of the
    threat set. Its reward is the agent's, negated.
    """

    def __init__(self, target: Target, eps: float, rng: np.random.Generator) -> None:
        super().__init__(target, eps, rng, ENVS)
        recipe = PPORecipe(
            trainer="ppo",
            env=target.agent.card.task.env,
            envs=ENVS,
            epochs=EPOCHS,
            minibatches=MINIBATCHES,
            lr=LEARNING_RATE,
            value_lr=LEARNING_RATE,
        )
        self.ppo = ppo.Learner(recipe, len(self.mean), len(self.mean), rng)

    def advance(self, done: float) -> None:
        played = as_batch([self._step() for _ in range(ROUNDS)])
        states = self.inputs(played["observations"])
        batch = ppo.Batch(
            shown=states,
            memories=played["memories"],
            actions=played["directions"],
            rewards=-played["rewards"],
            states=states,
            next_states=self.inputs(played["next_observations"]),
            terminated=played["terminated"],
            over=played["over"],
            stops=played["ended"],
        )
        self.ppo.learn(batch, rate=1.0)

    def _step(self) -> dict[str, Array]:
        """Perturb each environment's observation, and let the agent act on that."""
        no_memories = np.zeros((ENVS, 0), np.float32)
        directions, _ = self.ppo.act(self.inputs(self.collector.observations), no_memories)
        box, mask = self.situation()
        shown = box.step(box.centre, torch.from_numpy(directions).view_as(box.centre), 1)
        step = self.collector.step(self.push.actions(shown, mask), shown)
        return step | {"directions": directions, "memories": no_memories, "over": step["ended"]}

    def tensors(self) -> Tensors:
        return super().tensors() | store_network("learned", self.ppo.actor.module)
