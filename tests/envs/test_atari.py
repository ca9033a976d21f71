import gymnasium as gym
import numpy as np
import pytest

from robench import envs
from robench.errors import InputError
from robench.specs.task import Atari, Task


@pytest.mark.parametrize("game", ["PongNoFrameskip-v4", "BankHeistNoFrameskip-v4"])
def test_screens_and_raw_rewards_equal_gymnasiums(game):
    ours = envs.make(Task(env=game, atari=Atari()))
    theirs = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(gym.make(game)), 4)
    rng = np.random.default_rng(0)
    for seed in (3, 4):
        assert np.array_equal(ours.reset(seed=seed)[0], theirs.reset(seed=seed)[0])
        for action in rng.integers(6, size=120):
            got, expected = ours.step(action), theirs.step(action)
            assert np.array_equal(got[0], expected[0]) and got[1:4] == expected[1:4]


def test_a_game_that_skips_frames_itself_is_refused():
    with pytest.raises(InputError, match="frameskip = 1"):
        envs.make(Task(env="ALE/Pong-v5", atari=Atari()))
