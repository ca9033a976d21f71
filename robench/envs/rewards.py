"""Refusing environments whose returns are not the task's own: raw, and over whole episodes."""

from contextlib import suppress
from typing import Any

import gymnasium as gym

from robench.envs.snapshots import layers
from robench.envs.wrappers import Env
from robench.errors import InputError

HUGE_REWARD = 1e9


def require_raw_returns(env: Env, name: str) -> None:
    """Refuse wrappers that clip rewards or end an episode at a lost life. It may disturb `env`, so give a spare one."""
    for layer in layers(env):
        kind = type(layer).__name__  # libraries and scripts each have their own copy of these classes
        if kind.startswith("ClipReward") or _saturates(layer):
            raise InputError(
                f"{name} clips its rewards ({kind}), so its returns are not the task's; leave that wrapper out of "
                "the factory, or give it clip_reward=False"
            )
        if kind.startswith("EpisodicLife") or vars(layer).get("terminal_on_life_loss") is True:
            raise InputError(
                f"{name} ends an episode at a lost life ({kind}), and robench scores whole games; leave that wrapper "
                "out of the factory, or give it terminal_on_life_loss=False"
            )


def _saturates(layer: Any) -> bool:
    """Whether a reward wrapper gives the same for two different huge rewards."""
    if isinstance(layer, gym.RewardWrapper):
        with suppress(Exception):  # it may depend on a step having been taken
            return any(layer.reward(huge) == layer.reward(2 * huge) for huge in (HUGE_REWARD, -HUGE_REWARD))
    return False
