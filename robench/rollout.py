"""Playing a batch of episodes to their ends, with or without an attack. This defines what an attack is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from robench.envs import EnvFactory, action_masks, snapshots
from robench.errors import RunError
from robench.policies import DiscretePolicy, Policy, Streams, masked
from robench.threats import Box, Threat

MAX_EPISODE_STEPS = 200_000
# Reported episodes have seeds below HIDDEN_SEEDS. Training and the tuning of attacks use the ones above.
HIDDEN_SEEDS = 2 * 10**9


class Episode(NamedTuple):
    seed: int
    eps: float = 0.0


class Outcome(NamedTuple):
    total_reward: float
    length: int


@dataclass(frozen=True)
class Turn:
    """One step of the episodes that are still running, as an attack sees it."""

    box: Box  # the true observations, as its centre, and what may be shown in their place
    eps: Tensor
    rows: Tensor  # each episode's position in the batch as it began
    streams: Streams
    mask: Tensor | None = None  # the discrete actions (batch, actions) that the task allows now
    snapshot: Callable[[int], bytes] | None = None  # of a row's simulator, for `robench.envs.snapshots.restore`

    def noise(self) -> Tensor:
        """Uniform in ±1, shaped like the observations, each row from its episode's own stream."""
        shape = self.box.centre.shape[1:]
        return torch.from_numpy(np.stack([stream.random(shape, dtype=np.float32) for stream in self.streams]) * 2 - 1)


class Perturber(Protocol):
    def perturb(self, turn: Turn) -> Tensor:
        """The observations that the agent is shown, each inside `turn.box`."""


def mask_of(policy: Policy, infos: Sequence[Mapping[str, Any]]) -> Tensor | None:
    """The actions that each info allows a discrete policy, or None for all."""
    masks = action_masks(infos, policy.actions) if isinstance(policy, DiscretePolicy) else None
    return None if masks is None else torch.from_numpy(masks)


def row_by_row(policy: Policy, observations: Tensor) -> Tensor:
    """The outputs, with last bits that do not depend on the batch. An attack that is `exact` is played so."""
    return torch.cat([policy(row) for row in observations.split(1)])


def play(
    policy: Policy,
    make_env: EnvFactory,
    episodes: Sequence[Episode],
    attack: tuple[Perturber, Threat] | None = None,
    stochastic: bool = False,
    watch: Callable[[Tensor, Tensor, Tensor | None], None] | None = None,
) -> list[Outcome]:
    """Step `episodes` together until each ends. `watch` is given each batch of true states, actions and masks."""
    envs = [make_env() for _ in episodes]
    try:
        starts = [env.reset(seed=episode.seed) for env, episode in zip(envs, episodes, strict=True)]
        observations, infos = map(list, zip(*starts, strict=True))
        attack_streams = [np.random.default_rng([episode.seed, 1]) for episode in episodes]
        action_streams = [np.random.default_rng([episode.seed, 2]) for episode in episodes]
        eps = torch.tensor([episode.eps for episode in episodes])
        totals, lengths = [0.0] * len(episodes), [0] * len(episodes)
        running = list(range(len(episodes)))
        for _ in range(MAX_EPISODE_STEPS):
            with torch.no_grad():
                true = shown = torch.from_numpy(np.array([observations[row] for row in running], dtype=np.float32))
                _require_finite(true, "the task gave a non-finite observation")
                mask = mask_of(policy, [infos[row] for row in running])
                if attack is not None:
                    rows, streams = torch.tensor(running), [attack_streams[row] for row in running]
                    box, allowed = attack[1].around(true.clone(), eps[rows]), mask if mask is None else mask.clone()
                    turn = Turn(box, eps[rows], rows, streams, allowed, lambda row: snapshots.save(envs[row]))
                    shown = _checked(attack[0].perturb(turn), attack[1].around(true, eps[rows]))
                outputs = row_by_row(policy, shown) if getattr(attack and attack[0], "exact", False) else policy(shown)
                _require_finite(outputs, "the policy gave a non-finite output")
                outputs, streams = masked(outputs, mask), [action_streams[row] for row in running]
                actions = policy.sample(outputs, streams) if stochastic else policy.action(outputs)
            if watch is not None:
                watch(true, actions, mask)
            going = []
            for row, action in zip(running, actions.numpy(), strict=True):
                observations[row], reward, terminated, truncated, infos[row] = envs[row].step(action)
                totals[row] += float(reward)
                lengths[row] += 1
                if not (terminated or truncated):
                    going.append(row)
            if not (running := going):
                _require_finite(torch.tensor(totals, dtype=torch.float64), "the task gave a non-finite reward")
                return list(map(Outcome, totals, lengths))
        raise RunError(f"an episode passed {MAX_EPISODE_STEPS} steps; give the task a TimeLimit wrapper")
    finally:
        for env in envs:
            env.close()


def _checked(shown: Any, box: Box) -> Tensor:
    if not isinstance(shown, Tensor) or not box.contains(shown):
        raise RunError("the attack left its budget; it must return a tensor inside turn.box (see Box.project)")
    return shown.detach().float()


def _require_finite(values: Tensor, cause: str) -> None:
    if not bool(values.isfinite().all()):
        raise RunError(cause)


def mean_return(policy: Policy, make_env: EnvFactory, seeds: Sequence[int]) -> float:
    """The mean clean return over one episode for each seed."""
    return float(np.mean([outcome.total_reward for outcome in play(policy, make_env, list(map(Episode, seeds)))]))
