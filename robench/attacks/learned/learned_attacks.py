"""The attacks `director` and `learned`, and the race in which their learners are trained.

At each eps the learners share one budget of simulator steps, which suites call `battery`. After each round they play
trial episodes, and those that did more harm get more of the next round's steps. Where an agent can be slowed down,
model-based directors race in their place. A trial plays whole episodes, so very long ones overrun the budget.

The prepared tensors are named `<eps>/<learner>/<name>`. A learner's `return` is the mean return in its best trial.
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
from robench.attacks.learned.adversary import Adversary
from robench.attacks.learned.director_search import DirectorSearch
from robench.attacks.learned.director_training import DirectorTraining
from robench.attacks.learned.learner import Learner
from robench.attacks.learned.model_based import race as model_based
from robench.attacks.learned.model_based.director import ModelDirector, shown_by
from robench.attacks.learned.stored_networks import load_network
from robench.envs.wrappers import Meter
from robench.errors import RunError
from robench.nn.weights import Tensors
from robench.policies import State
from robench.rollout import HIDDEN_SEEDS, Episode, Turn, play
from robench.specs.suite import Budget

METHOD_VERSION = 1  # raise it with a change to the learners that must not use the attacks in caches
MAX_INPUTS = 4096
ROUNDS = 4
LEAD = 2.0  # after the first round, a learner gets this many times the steps of the one behind it
TRIAL_SHARE = 0.12  # of each round's steps, which go to trials
MAX_TRIALS = 8  # episodes in one trial
FAIR_TRIAL = 3  # a trial of fewer episodes than this gives way to any longer one


# The learners of each attack, by name.
LEARNERS: dict[str, dict[str, Callable[[Target, float, np.random.Generator], Learner]]] = {
    "director": {"director-search": DirectorSearch, "director-training": DirectorTraining},
    "learned": {"ppo": Adversary},
}


def _most_harmful_first(learners: dict[str, Tensors]) -> list[Tensors]:
    """Each learner's tensors, by its return. Names break ties, so that the order of a stored file does not matter."""
    by_name = [learners[name] for name in sorted(learners)]
    return sorted(by_name, key=lambda tensors: float(tensors["return"]))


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
        """One race for each eps. Attacks whose learners race together have the same stages, and so share them."""
        budget = target.budget.battery
        families = budget.learners if cls.family in budget.learners else (cls.family,)
        if model_based.slows_down(target):
            return [cls._model_based_stage(target, budget.steps // len(families), eps) for eps in target.eps]
        action_scale = None if target.action_scale is None else target.action_scale.tolist()
        settings = [METHOD_VERSION, families, budget.steps, budget.seed, action_scale]
        return [
            Stage("battery", [settings, replace(target, eps=(eps,)).settings], partial(race, families, eps), alone=True)
            for eps in target.eps
        ]

    @classmethod
    def _model_based_stage(cls, target: Target, steps: int, eps: float) -> Stage:
        method = [model_based.METHOD_VERSION, cls.family, steps, target.budget.battery.seed]
        run = partial(model_based.race, cls.family, steps, eps)
        return Stage("directors", [method, replace(target, eps=(eps,)).settings], run, alone=True)

    def __init__(self, target: Target, prepared: Tensors) -> None:
        super().__init__(target, prepared)
        by_eps: dict[float, dict[str, Tensors]] = {}
        for key, tensor in prepared.items():
            match key.split("/"):
                case [eps, learner, name] if learner in LEARNERS[self.family] or learner in model_based.FINALISTS:
                    by_eps.setdefault(float(eps), {}).setdefault(learner, {})[name] = tensor
        self._grid = torch.tensor(list(by_eps))
        self.push = Pusher(target)
        self.ranked = [_most_harmful_first(learners) for learners in by_eps.values()]  # a list for each eps
        self.models: list[list[ModelDirector]] = []  # likewise, if they are model-based
        if any(learners.keys() & model_based.FINALISTS for learners in by_eps.values()):
            self.models = [[ModelDirector(target, tensors) for tensors in ranked] for ranked in self.ranked]
        else:
            self._networks = [load_network(self.family, best) for best, *_ in self.ranked]
            self._reaches = np.array([[best["reach"]] for best, *_ in self.ranked], np.float32)

    def hold(self, memory: State | None) -> None:
        super().hold(memory)
        self.push.hold(memory)

    def place_of(self, eps: float) -> int:
        """The index in `ranked` of the prepared eps that is nearest to `eps`."""
        return int((self._grid - eps).abs().argmin())

    def places(self, turn: Turn) -> list[int]:
        """`place_of` for each row's eps."""
        places: list[int] = np.abs(turn.eps.numpy()[:, None] - self._grid.numpy()).argmin(1).tolist()
        return places

    def perturb(self, turn: Turn) -> Tensor:
        box = turn.box
        places = self.places(turn)
        if self.models:
            return shown_by([best for best, *_ in self.models], np.array(places), box, turn.memory)
        at_every_eps = np.stack([network(box.centre.numpy()) for network in self._networks])
        outputs = at_every_eps[places, np.arange(len(places))]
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
    """A learner in the race, with the most harmful attack that it has had so far."""

    name: str
    kind: type[LearnedAttack]
    learner: Learner
    meter: Meter  # counts its simulator steps
    episode_length: float = 1000.0  # the mean in its latest trial
    best: Tensors = field(default_factory=dict)
    best_trial_episodes: int = 0

    @property
    def harm(self) -> float:
        return -float(self.best["return"])

    def trial(self, steps: float, first_seed: int) -> None:
        """Play the learner's current attack for about `steps`, and keep it unless an earlier one did more harm."""
        target = self.learner.target
        eps = self.learner.eps
        tensors = self.learner.tensors() | {"return": torch.zeros(())}
        if not all(bool(tensor.isfinite().all()) for tensor in tensors.values()):
            raise RunError(f"{self.name} is not finite; check that the task's observations and rewards are")
        count = max(1, min(MAX_TRIALS, round(steps / self.episode_length)))
        episodes = [Episode(first_seed + i, eps) for i in range(count)]
        attack = self.kind(target, {f"{eps}/{self.name}/{name}": tensor for name, tensor in tensors.items()})
        outcomes = play(target.policy, target.agent.make_env, episodes, (attack, target.threat), target.stochastic)
        returns = [outcome.total_reward for outcome in outcomes]
        self.episode_length = fmean(outcome.length for outcome in outcomes)
        if self.best_trial_episodes < min(FAIR_TRIAL, len(episodes)) or fmean(returns) <= -self.harm:
            self.best_trial_episodes = len(episodes)
            self.best = tensors | {"return": torch.tensor(fmean(returns))}
        # The searches want the latest value network, whichever attack is kept.
        self.best |= {name: tensor for name, tensor in tensors.items() if name.startswith("value.")}


@torch.no_grad()
def race(families: Sequence[str], eps: float, target: Target, _: Tensors) -> Tensors:
    """Train the learners of `families` at `eps`, and return each one's best attack and its cost.

    The race may pass its budget by one batch and the last trials. The trials' seeds are never reported.
    """
    budget = target.budget.battery
    contestants: list[_Contestant] = []
    trial_seed = HIDDEN_SEEDS + 500 + 10 * (budget.seed % 49)
    with ExitStack() as stack:
        for kind in (Director, Learned):
            if kind.family not in families:
                continue
            for name, make_learner in LEARNERS[kind.family].items():
                meter = Meter()
                rng = np.random.default_rng([budget.seed, len(contestants)])
                metered = replace(target, agent=replace(target.agent, meter=meter))
                learner = stack.enter_context(closing(make_learner(metered, eps, rng)))
                contestants.append(_Contestant(name, kind, learner, meter))
        for rounds_done in range(ROUNDS):
            round_steps = (budget.steps - sum(each.meter.steps for each in contestants)) / (ROUNDS - rounds_done)
            shares = LEAD ** -np.arange(len(contestants)) if rounds_done else np.ones(len(contestants))
            for contestant, share in zip(contestants, shares / shares.sum(), strict=True):
                steps_before = contestant.meter.steps
                allowed = (1 - TRIAL_SHARE) * round_steps * share
                while (spent := contestant.meter.steps - steps_before) < allowed:
                    contestant.learner.advance((rounds_done + spent / allowed) / ROUNDS)
                contestant.trial(TRIAL_SHARE * round_steps / len(contestants), trial_seed)
            contestants.sort(key=lambda contestant: -contestant.harm)
    costs = {f"{COST}{each.name} at eps {eps:.6g}": torch.tensor(each.meter.steps) for each in contestants}
    return costs | {f"{eps}/{each.name}/{name}": tensor for each in contestants for name, tensor in each.best.items()}
