"""The Robust SARSA attacks, and the trials that pick their critic and ratio at each eps.

The ratio is the weight w in `sarsa_action`'s objective, w × distance from the clean action − (1 − w) × Q. Beside the
critics, a prepared attack holds the tensors `eps`, `critic` and `ratio`: the grid, and the choices for each value.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from robench.attacks.base import Stage, Target
from robench.attacks.gradient.steering import Steer, SteeringAttack
from robench.attacks.sarsa import critics
from robench.nn.weights import Tensors
from robench.policies import ContinuousPolicy
from robench.rollout import HIDDEN_SEEDS, Episode, Turn, play
from robench.specs.suite import Budget

MAX_INPUTS = 4096
TRIAL_BATCH = 100  # episodes that are played side by side
METHOD_VERSION = 2  # raise it with any change to how critics are trained or chosen, so that caches are not used


class Sarsa(SteeringAttack):
    """Leads the agent to the actions that a critic trained for the purpose values least."""

    mixes_distance = False
    _rows: object = None  # those of the latest turn, with their eps

    @classmethod
    def why_not_applicable(cls, target: Target) -> str | None:
        if not isinstance(target.policy, ContinuousPolicy):
            return "needs continuous actions"
        shape = target.policy.observation_shape
        if len(shape) != 1 or shape[0] > MAX_INPUTS:
            return f"needs flat observations of at most {MAX_INPUTS} values"
        return super().why_not_applicable(target)

    @classmethod
    def stages(cls, target: Target) -> Sequence[Stage]:
        """Train the critics, then choose one for each eps, and then for `sarsa_action` the ratio."""
        if cls.uses_released_critic(target):
            assert target.agent.card.sarsa is not None
            return [
                Stage(
                    "released",
                    [target.agent.card.sarsa.plain(), target.agent.released_fingerprint()],
                    _load_released_critic,
                )
            ]
        assert target.action_scale is not None
        budget = target.budget.sarsa
        training = budget.model_dump(exclude={"action_ratios", "trials"})
        stages = [
            Stage("critics", [METHOD_VERSION, training, target.action_scale.tolist()], critics.train),
            Stage("critic-choice", [replace(target, eps=_tuning_grid(target)).settings, budget.trials], _choose_critic),
        ]
        if cls.mixes_distance:
            stages.append(Stage("ratio-choice", budget.action_ratios, _choose_ratio))
        return stages

    @classmethod
    def strength(cls, budget: Budget) -> object:
        return budget.sarsa

    @staticmethod
    def uses_released_critic(target: Target) -> bool:
        """Whether the agent was imported with a critic, which is then used in place of training any."""
        return bool(target.agent.card.sarsa and target.agent.released_sarsa)

    def settings(self, turn: Turn) -> tuple[Tensor, Tensor | None]:
        """Each row's critic and ratio, as chosen for the nearest prepared eps. Plain `sarsa` has no ratio."""
        nearest = (turn.eps[:, None] - self.prepared["eps"]).abs().argmin(dim=1)
        ratios = self.prepared["ratio"][nearest] if self.mixes_distance else None
        return self.prepared["critic"][nearest], ratios

    def steer(self, turn: Turn) -> Steer:
        states = turn.box.centre.numpy()
        if (rows := (turn.rows.tolist(), turn.eps.tolist())) != self._rows:  # they change only as episodes end
            critic, self._ratio = self.settings(turn)
            self._values = critics.of_rows(self.prepared, critic.numpy(), states.shape[1])
            self._rows = rows
        ratio = self._ratio
        down = self.down(self._values(states), len(states))
        if ratio is None:
            return down
        away, distance_weight = self.away_from_clean(turn), ratio.numpy()[:, None]
        value_weight = 1 - distance_weight
        return lambda outputs: distance_weight * away(outputs) + value_weight * down(outputs)


class SarsaAction(Sarsa):
    """Mixes the SARSA critic's value with the distance from the clean action."""

    mixes_distance = True


class Candidate(NamedTuple):
    """One setting of the attack to try at one eps. `critic` is an index into the stack of critics."""

    eps: float
    critic: int
    ratio: float = 0.0


class _Trial(Sarsa):
    """Gives every episode of a batch its own candidate."""

    def __init__(self, target: Target, prepared: Tensors, rows: Sequence[Candidate]) -> None:
        super().__init__(target, prepared)
        self._critics = torch.tensor([row.critic for row in rows])
        self._ratios = torch.tensor([row.ratio for row in rows]) if any(row.ratio for row in rows) else None

    def settings(self, turn: Turn) -> tuple[Tensor, Tensor | None]:
        return self._critics[turn.rows], None if self._ratios is None else self._ratios[turn.rows]


def most_harmful(target: Target, prepared: Tensors, groups: Sequence[Sequence[Candidate]]) -> list[Candidate]:
    """The winner of each group by successive halving, on seeds that are never reported.

    After each round the worse two thirds drop out, and the rest play twice as many new episodes.
    """
    totals = {candidate: 0.0 for group in groups for candidate in group}
    trials = target.budget.sarsa.trials
    first_seed = HIDDEN_SEEDS + 1000 * (1 + target.budget.sarsa.seed % 997)
    while contested := [candidate for group in groups if len(group) > 1 for candidate in group]:
        seeds = range(first_seed, first_seed + trials)
        to_play = [(candidate, Episode(seed, candidate.eps)) for candidate in contested for seed in seeds]
        for start in range(0, len(to_play), TRIAL_BATCH):
            rows, episodes = zip(*to_play[start : start + TRIAL_BATCH], strict=True)
            attack = _Trial(target, prepared, rows), target.threat
            outcomes = play(target.policy, target.agent.make_env, episodes, attack, target.stochastic)
            for candidate, outcome in zip(rows, outcomes, strict=True):
                totals[candidate] += outcome.total_reward
        groups = [sorted(group, key=totals.__getitem__)[: math.ceil(len(group) / 3)] for group in groups]
        first_seed, trials = first_seed + trials, 2 * trials
    return [group[0] for group in groups]


def _tuning_grid(target: Target) -> tuple[float, ...]:
    """The zoo's whole grid where the agent ships one, so that a run on a part of it finds the shipped choices."""
    return target.shipped_eps or target.eps


def _choose_critic(target: Target, prepared: Tensors) -> Tensors:
    grid = _tuning_grid(target)
    groups = [[Candidate(eps, critic) for critic in range(len(prepared["weight0"]))] for eps in grid]
    winners = most_harmful(target, prepared, groups)
    return {"eps": torch.tensor(grid), "critic": torch.tensor([winner.critic for winner in winners])}


def _choose_ratio(target: Target, prepared: Tensors) -> Tensors:
    chosen = zip(_tuning_grid(target), prepared["critic"].tolist(), strict=True)
    groups = [[Candidate(eps, critic, ratio) for ratio in target.budget.sarsa.action_ratios] for eps, critic in chosen]
    return {"ratio": torch.tensor([winner.ratio for winner in most_harmful(target, prepared, groups)])}


def _load_released_critic(target: Target, _: Tensors) -> Tensors:
    assert target.agent.card.sarsa is not None
    ratio = torch.tensor([target.agent.card.sarsa.action_ratio])
    return target.agent.released_sarsa | {"eps": torch.zeros(1), "critic": torch.tensor([0]), "ratio": ratio}
