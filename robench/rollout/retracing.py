"""What the task did in known episodes, from their actions alone. Neither the agent nor the threat takes part."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from robench.envs import EnvFactory
from robench.envs.stepper import Array
from robench.envs.steppers import open_stepper
from robench.rollout.recording import DivergedError, DrewError
from robench.storage.tracks import Track


def retrace(make_env: EnvFactory, seeds: Sequence[int], tracks: Sequence[Track]) -> list[tuple[Array, Array]]:
    """Give each episode's true observations and rewards. Raise DivergedError unless each ends as its track does."""
    lengths = np.array([len(track.actions) for track in tracks])
    actions = np.zeros((lengths.max(), len(tracks), *tracks[0].actions.shape[1:]), tracks[0].actions.dtype)
    for row, track in enumerate(tracks):
        actions[: lengths[row], row] = track.actions
    rows = np.arange(len(tracks))
    rewards = np.zeros(actions.shape[:2])
    with closing(open_stepper(make_env)) as stepper:
        start = stepper.reset(rows, seeds).observations
        observations = np.zeros((len(actions) + 1, *start.shape), np.float32)
        observations[0] = start
        for time in range(len(actions)):
            step = stepper.step(rows, actions[time, rows])
            observations[time + 1, rows] = step.observations
            rewards[time, rows] = step.rewards
            ending = lengths[rows] == time + 1
            if np.count_nonzero(ending | (ended := step.ended)):
                if any(map(stepper.drew, rows[ending | ended].tolist())):
                    raise DrewError("an episode drew at random")
                if (ending != ended).any() or step.unstable.any():
                    raise DivergedError("an episode ended at another step when it was played again")
                rows = rows[~ending]
    if rewards.cumsum(axis=0)[-1].tolist() != [track.total for track in tracks]:  # summed in the rollout's order
        raise DivergedError("an episode earned another return when it was played again")
    return [(observations[:length, row].copy(), rewards[:length, row].copy()) for row, length in enumerate(lengths)]
