"""The discrete actions that a task allows in each state."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from robench.envs.wrappers import Env
from robench.errors import InputError


def action_masks(infos: Sequence[Mapping[str, Any]], actions: int) -> NDArray[np.bool_] | None:
    """Which discrete actions (batch, actions) each `info["action_mask"]` allows, or None if no info has one."""
    if not any("action_mask" in info for info in infos):
        return None
    rows = [np.asarray(info.get("action_mask", np.ones(actions))) for info in infos]
    for row in rows:
        if row.shape != (actions,) or not np.isin(row, (0, 1)).all() or not row.any():
            raise InputError(
                f"the task gave the action_mask {row.tolist()!r:.60}; it must hold 1 for an allowed action and 0 for "
                f"a forbidden one, for each of the {actions} actions, and allow at least one"
            )
    return np.array(rows, bool)


def all_masks(infos: Sequence[Mapping[str, Any]], actions: int) -> NDArray[np.bool_]:
    """`action_masks`, with every action allowed where there are none."""
    masks = action_masks(infos, actions)
    return np.ones((len(infos), actions), bool) if masks is None else masks


def random_action(env: Env, info: Mapping[str, Any]) -> Any:
    """A draw from the action space, among the actions that `info` allows."""
    space = env.action_space
    if isinstance(space, gym.spaces.Discrete) and (masks := action_masks([info], int(space.n))) is not None:
        return space.sample(masks[0].astype(np.int8))
    return space.sample()
