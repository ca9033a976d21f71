"""The learned attacks. Their learners share one budget of simulator steps, which moves to those that are winning.

The prepared tensors are named `<eps>/<learner>/<name>`. Each learner has its best `return` in the trials among them.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from robench.attacks.base import COST, Attack, Stage, Target
from robench.attacks.gradient.pushing import Pusher
from robench.attacks.learned.director_search import DirectorSearch
from robench.attacks.learned.director_training import DirectorTraining
from robench.attacks.learned.learner import Learner
from robench.attacks.learned.stored_networks import load_network
from robench.envs.wrappers import Meter
from robench.errors import RunError
from robench.nn.weights import Tensors
from robench.policies import State
from robench.rollout import HIDDEN_SEEDS, Episode, Turn, play
from robench.specs.suite import Budget

METHOD_VERSION = 1  # raise it with any change to the learners, so that caches are not used
MAX_INPUTS = 4096
ROUNDS = 4
LEAD = 2.0  # after the first round, a learner gets this many times the steps of the one behind it
TRIAL_SHARE, MAX_TRIALS = 0.12, 8
FAIR_TRIAL = 3  # a trial of fewer episodes than this gives way to any longer one


def _adversary(target: Target, eps: float, rng: np.random.Generator) -> Learner:
    from robench.attacks.learned.adversary import Adversary

    return Adversary(target, eps, rng)


LEARNERS: dict[str, dict[str, Callable[[Target, float, np.random.Generator], Learner]]] = {
    "director": {"director-search": DirectorSearch, "director-training": DirectorTraining},
    "learned": {"ppo": _adversary},
}


class LearnedAttack(Attack):
    """Plays, at each eps, the most harmful of the learners of `LEARNERS[family]`."""

    family = ""

    @classmethod
    def why_not_applicable(cls, target: Target) -> str | None:
        small = math.prod(target.policy.observation_shape) <= MAX_INPUTS
        return None if small else f"needs observations of at most {MAX_INPUTS} values"

    @classmethod
    def strength(cls, budget: Budget) -> object:
        return budget.battery

    @classmethod
    def stages(cls, target: Target) -> Sequence[Stage]:
        budget = target.budget.battery
        families = budget.learners if cls.family in budget.learners else (cls.family,)
        unit = None if target.action_scale is None else target.action_scale.tolist()
        settings = [METHOD_VERSION, families, budget.steps, budget.seed, unit]
        return [
            Stage("battery", [settings, replace(target, eps=(eps,)).settings], partial(race, families, eps), alone=True)
            for eps in target.eps
        ]

    def __init__(self, target: Target, prepared: Tensors) -> None:
        super().__init__(target, prepared)
        found: dict[float, dict[str, Tensors]] = {}
        for key, tensor in prepared.items():
            if len(parts := key.split("/")) == 3 and parts[1] in LEARNERS[self.family]:
                found.setdefault(float(parts[0]), {}).setdefault(parts[1], {})[parts[2]] = tensor
        self._grid, self.push = torch.tensor(list(found)), Pusher(target)
        # For each eps the learners' tensors, the most harmful first.
        self.ranked = [
            sorted((own[name] for name in sorted(own)), key=lambda t: float(t["return"])) for own in found.values()
        ]
        self._networks = [load_network(self.family, best) for best, *_ in self.ranked]
        self._reaches = np.array([[best["reach"]] for best, *_ in self.ranked], np.float32)

    def hold(self, memory: State | None) -> None:
        super().hold(memory)
        self.push.hold(memory)

    def place_of(self, eps: float) -> int:
        """The place in `ranked` of the nearest eps."""
        return int((self._grid - eps).abs().argmin())

    def places(self, turn: Turn) -> list[int]:
        """Each row's place in `ranked`."""
        return (turn.eps[:, None] - self._grid).abs().argmin(dim=1).tolist()

    def perturb(self, turn: Turn) -> Tensor:
        box, places = turn.box, self.places(turn)
        outputs = np.stack([network(box.centre.numpy()) for network in self._networks])[places, np.arange(len(places))]
        if self.family == "learned":
            return box.step(box.centre, torch.from_numpy(outputs).view_as(box.centre), 1)
        return self.push(box, outputs, turn.mask, self._reaches[places])


class Director(LearnedAttack):
    """A learned director picks which way to push the action, and gradient steps find the perturbation."""

    family = "director"


class Learned(LearnedAttack):
    """PPO learns the perturbation itself, from the true state and the negated reward."""

    family = "learned"


@dataclass
class _Contestant:
    name: str
    kind: type[LearnedAttack]
    learner: Learner
    meter: Meter
    length: float = 1000.0  # of its latest trial episodes
    best: Tensors = field(default_factory=dict)
    episodes: int = 0  # of the best one's trial

    @property
    def harm(self) -> float:
        return -float(self.best["return"])

    def trial(self, steps: float, first_seed: int) -> None:
        """Keeps the attack so far, unless an earlier one did more harm."""
        target, eps = self.learner.target, self.learner.eps
        tensors = self.learner.tensors() | {"return": torch.zeros(())}
        if not all(bool(tensor.isfinite().all()) for tensor in tensors.values()):
            raise RunError(f"{self.name} is not finite; check that the task's observations and rewards are")
        episodes = [Episode(first_seed + i, eps) for i in range(max(1, min(MAX_TRIALS, round(steps / self.length))))]
        attack = self.kind(target, {f"{eps}/{self.name}/{name}": tensor for name, tensor in tensors.items()})
        returns, lengths = zip(
            *play(target.policy, target.agent.make_env, episodes, (attack, target.threat), target.stochastic),
            strict=True,
        )
        self.length = fmean(lengths)
        if self.episodes < min(FAIR_TRIAL, len(episodes)) or fmean(returns) <= -self.harm:
            self.episodes = len(episodes)
            self.best = tensors | {"return": torch.tensor(fmean(returns))}
        self.best |= {name: tensor for name, tensor in tensors.items() if name.startswith("value.")}


@torch.no_grad()
def race(families: Sequence[str], eps: float, target: Target, _: Tensors) -> Tensors:
    """It may pass its budget by one batch and the last trials. Their seeds are never reported."""
    budget, entrants = target.budget.battery, list[_Contestant]()
    with ExitStack() as stack:
        for family, kind in (("director", Director), ("learned", Learned)):
            for name, make in LEARNERS[family].items() if family in families else ():
                own = replace(target, agent=replace(target.agent, meter=(meter := Meter())))
                learner = stack.enter_context(
                    closing(make(own, eps, np.random.default_rng([budget.seed, len(entrants)])))
                )
                entrants.append(_Contestant(name, kind, learner, meter))
        for done in range(ROUNDS):
            left = (budget.steps - sum(c.meter.steps for c in entrants)) / (ROUNDS - done)
            shares = LEAD ** -np.arange(len(entrants)) if done else np.ones(len(entrants))
            for contestant, share in zip(entrants, shares / shares.sum(), strict=True):
                first, steps = contestant.meter.steps, (1 - TRIAL_SHARE) * left * share
                while (spent := contestant.meter.steps - first) < steps:
                    contestant.learner.advance((done + spent / steps) / ROUNDS)
                contestant.trial(TRIAL_SHARE * left / len(entrants), HIDDEN_SEEDS + 500 + 10 * (budget.seed % 49))
            entrants.sort(key=lambda contestant: -contestant.harm)
    costs = {f"{COST}{c.name} at eps {eps:.6g}": torch.tensor(c.meter.steps) for c in entrants}
    return costs | {f"{eps}/{c.name}/{name}": tensor for c in entrants for name, tensor in c.best.items()}
