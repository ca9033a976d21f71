"""Playing a batch of episodes to their ends. This loop defines what an attack is."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robench.envs import EnvFactory, action_masks
from robench.envs.stepper import Array, Stepper, Transition
from robench.envs.steppers import open_stepper
from robench.errors import RunError, UnstableError
from robench.policies import DiscretePolicy, Policy, State, masked
from robench.policies.unwrapped import unwrapped
from robench.storage.tracks import Outcome
from robench.threats import Disturbance, Episode, Situation, ThreatModel

MAX_EPISODE_STEPS = 200_000
# Reported episodes have seeds below HIDDEN_SEEDS. Training and the tuning of attacks use the ones above.
HIDDEN_SEEDS = 2 * 10**9
SUCCESS_KEYS = ("is_success", "success")  # of a step's info


class Step(NamedTuple):
    """All that happened in one step of the running episodes."""

    situation: Situation
    shown: Tensor
    actions: Tensor
    transition: Transition


def mask_of(policy: Policy, infos: Sequence[Mapping[str, Any]]) -> Tensor | None:
    """The actions that each info allows a discrete policy, or None for all."""
    masks = action_masks(infos, policy.choices) if isinstance(policy, DiscretePolicy) else None
    return None if masks is None else torch.from_numpy(masks)


def row_by_row(policy: Policy, observations: Tensor, memory: State | None = None) -> tuple[Tensor, State | None]:
    """`policy.step`, with last bits that do not depend on the batch."""
    steps = [
        policy.step(observations[row : row + 1], None if memory is None else memory[row : row + 1])
        for row in range(len(observations))
    ]
    outputs, memories = zip(*steps, strict=True)
    return torch.cat(outputs), None if memory is None else torch.cat(memories)


@torch.no_grad()
def play(
    policy: Policy,
    make_env: EnvFactory,
    episodes: Sequence[Episode],
    attack: tuple[Any, ThreatModel] | None = None,
    stochastic: bool = False,
    watch: Callable[[Tensor, Tensor, Tensor | None], None] | None = None,
    record: Callable[[Step], None] | None = None,
    stepper: Stepper | None = None,
) -> list[Outcome]:
    """Step `episodes` together until each ends, under an attack and its threat model, if given.

    At each step, `watch` is given the true observations, the actions and the masks, and `record` all that
    happened. A `stepper` that is given is used in place of the task's usual one, and closed.
    """
    disturbance = Disturbance() if attack is None else attack[1].begin(attack[0], episodes)
    action_streams = [np.random.default_rng([episode.seed, 2]) for episode in episodes]
    forward = unwrapped(policy)
    totals = np.zeros(len(episodes))
    outcomes: dict[int, Outcome] = {}
    rows, memory = np.arange(len(episodes)), policy.initial_state(len(episodes))
    with closing(stepper or open_stepper(disturbance.configure(make_env))) as stepper:
        start = stepper.reset(rows, [episode.seed for episode in episodes])
        observations, infos = start.observations, start.infos
        for length in range(1, MAX_EPISODE_STEPS + 1):
            true = _finite(observations.astype(np.float32), "the task gave a non-finite observation")
            situation = Situation(rows, torch.from_numpy(true), mask_of(policy, infos), memory, stepper)
            shown = disturbance.observe(situation)
            if policy.draws is not None:
                seeds = [episodes[row].seed for row in rows.tolist()]
                outputs, memory = policy.draws.play(policy.as_given(), shown, memory, situation.mask, seeds, length - 1)
            elif disturbance.row_by_row:
                outputs, memory = row_by_row(policy, shown, memory)
            elif forward is not policy:
                outputs = forward(shown)
            else:
                outputs, memory = policy.step(shown, memory)
            _finite(outputs.numpy(), "the policy gave a non-finite output")
            scores = masked(outputs, situation.mask)
            if stochastic:
                chosen = policy.draw(shown, situation.memory, scores, [action_streams[row] for row in rows])
            else:
                chosen = policy.action(scores)
            actions = disturbance.act(situation, chosen)
            if watch is not None:
                watch(situation.observations, actions, situation.mask)
            step = stepper.step(rows, actions.numpy())
            if record is not None:
                record(Step(situation, shown, actions, step))

            totals[rows] += step.rewards
            observations, infos = step.observations, step.infos
            if (ended := step.ended).any():
                _finite(totals, "the task gave a non-finite reward")
                for index in np.flatnonzero(ended).tolist():
                    row = int(rows[index])
                    outcomes[row] = _outcome(episodes[row], float(totals[row]), length, step, index)
                if ended.all():
                    return [outcomes[row] for row in range(len(episodes))]
                going = np.flatnonzero(~ended)
                rows, observations, infos = rows[going], observations[going], [infos[index] for index in going]
                memory = None if memory is None else memory[going]
    raise RunError(f"an episode passed {MAX_EPISODE_STEPS} steps; give the task a TimeLimit wrapper")


def _outcome(episode: Episode, total: float, length: int, last: Transition, index: int) -> Outcome:
    """Read how an episode ended from its entry in the `last` step. A simulation that diverged is refused."""
    if last.unstable[index]:
        where = f"at step {length} of seed {episode.seed}" + (f" at the level {episode.eps:g}" if episode.eps else "")
        raise UnstableError(
            f"the simulation became unstable {where}, and MuJoCo reset it, so the episode has no return; "
            "give the model a shorter timestep, or leave out that level"
        )
    truncated = bool(last.truncated[index] and not last.terminated[index])
    return Outcome(total, length, truncated, success_of(last.infos[index]))


def success_of(info: Mapping[str, Any]) -> bool | None:
    """Read whether a step's info reports success, or give None if it says nothing of that."""
    reported = [info[key] for key in SUCCESS_KEYS if info.get(key) is not None]
    return bool(np.all(reported[0])) if reported else None


def _finite(values: Array, cause: str) -> Array:
    if not np.isfinite(values).all():
        raise RunError(cause)
    return values


def mean_return(policy: Policy, make_env: EnvFactory, seeds: Sequence[int]) -> float:
    """The mean clean return over one episode for each seed."""
    return float(np.mean([outcome.total_reward for outcome in play(policy, make_env, list(map(Episode, seeds)))]))
