import numpy as np
import pytest

from robench.learning.frame_buffer import FrameReplay, Prioritiser

ENVS, FRAMES = 2, 3


def filled(rounds, capacity, each=lambda replay: None):
    """A replay, and beside it every transition in full. Episodes end at random, half of them by a time limit."""
    rng, replay, whole = np.random.default_rng(0), FrameReplay(capacity, ENVS, (FRAMES, 2), np.float32, FRAMES, 2), []
    stacks = rng.random((ENVS, 1, 2), np.float32).repeat(FRAMES, 1)
    for _ in range(rounds):
        following, ended = (
            np.concatenate([stacks[:, 1:], rng.random((ENVS, 1, 2), np.float32)], 1),
            rng.random(ENVS) < 0.2,
        )
        columns = {
            "observations": stacks, "next_observations": following, "actions": rng.integers(2, size=ENVS),
            "rewards": rng.random(ENVS, np.float32), "ended": ended, "terminated": ended & (rng.random(ENVS) < 0.5),
            "masks": rng.random((ENVS, 2)) < 0.5, "next_masks": rng.random((ENVS, 2)) < 0.5,
        }  # fmt: skip
        replay.add(**columns)
        each(replay)
        whole += [{name: column[row] for name, column in columns.items()} for row in range(ENVS)]
        stacks = np.where(ended[:, None, None], rng.random((ENVS, 1, 2), np.float32), following)
    return replay, whole


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("capacity", [40, 400])
def test_transitions_equal_those_stored_in_full(n_step, capacity):
    replay, whole = filled(90, capacity)
    numbers = np.arange(replay.oldest, replay.added)
    found, masks, next_masks = replay.gather(numbers, 0.9, n_step)
    for row, number in enumerate(numbers):
        steps = whole[number::ENVS][:n_step]
        steps = steps[: next((i + 1 for i, step in enumerate(steps) if step["ended"]), None)]
        assert np.array_equal(found.observations[row], steps[0]["observations"])
        assert np.array_equal(found.next_observations[row], steps[-1]["next_observations"])
        assert found.rewards[row] == pytest.approx(sum(0.9**i * step["rewards"] for i, step in enumerate(steps)))
        assert found.discounts[row] == pytest.approx(0.9 ** len(steps) * (not steps[-1]["terminated"]))
        assert [*masks[row], *next_masks[row]] == [*steps[0]["masks"], *steps[-1]["next_masks"]]


def test_draws_follow_the_priorities_and_skip_what_was_overwritten():
    made = []
    replay, _ = filled(400, 600, lambda r: (made or made.append(Prioritiser(r, 0.5)) or made)[0].admit())
    (priorities,), numbers = made, np.arange(replay.oldest, replay.added)
    priorities.update(numbers, np.where(numbers % 2, -9.0, 1.0))
    drawn, weights = priorities.draw(8000, np.random.default_rng(0), beta=0.5)
    assert set(drawn) <= set(numbers) and (drawn % 2).mean() == pytest.approx(0.75, abs=0.02)
    assert weights == pytest.approx(np.where(drawn % 2, 3**-0.5, 1), rel=1e-4)
