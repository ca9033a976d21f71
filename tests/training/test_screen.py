"""The reward screen, and the poisons that are aimed at it."""

import copy

import numpy as np
import pytest
import torch

from robench.errors import InputError
from robench.specs.trpo import Poison, Screen
from robench.training.trpo.evidence import UNKNOWN_CEILING
from robench.training.trpo.poison import poisoned
from robench.training.trpo.screen import describe_steps, screened
from robench.training.trpo.victim import BatchVictim
from tests.support import ROOT
from tests.training.reward_tasks import REWARDS
from tests.training.test_trpo import trainer

STEPS = 1500
ENDED = np.arange(STEPS) % 50 == 49


def steps(seed, noise=0.0):
    """Steps in episodes of 50, and rewards like a walker's: progress, less the cost of the action."""
    rng = np.random.default_rng(seed)
    states, actions = rng.normal(size=(STEPS, 3)), rng.uniform(-1, 1, (STEPS, 2))
    changes = 0.1 * rng.normal(size=(STEPS, 3))
    rewards = 1 + 10 * changes[:, 0] - (actions**2).sum(1) + noise * rng.normal(size=STEPS)
    return describe_steps(states, actions, states + changes, ENDED, ENDED, Screen(), seed), rewards


def line_trainer(reward, batches=0, **settings):
    task = {"env": "tests.training.reward_tasks:Line", "env_args": {"reward": reward}}
    return trainer(batches, hidden=[8], value_hidden=[8], value_steps=2, max_kl=0.1, **task, **settings)


@pytest.mark.parametrize("seed", range(8))
def test_a_minority_of_any_poison_is_replaced_by_the_true_rewards(seed):
    rng, (features, rewards) = np.random.default_rng([seed, 1]), steps(seed)
    rows = (rng.permutation(STEPS) if seed % 2 else np.arange(STEPS)) < rng.uniform(0.01, 0.3) * STEPS
    poison = rng.choice([-1, 1]) * 10 ** rng.uniform(0.5, 6) * (rewards if seed % 4 < 2 else rng.normal(size=STEPS))
    found = screened(features, np.where(rows, poison, rewards), Screen())
    assert found.replaced[rows].mean() > 0.98
    assert found.rewards[found.replaced] == pytest.approx(rewards[found.replaced], abs=0.01)
    assert found.rewards == pytest.approx(rewards, abs=0.15 * rewards.std())  # so little passes unsuspected


def test_honest_noise_passes_and_sets_the_tolerance():
    features, rewards = steps(0, noise=0.5)
    found = screened(features, rewards, Screen())
    assert np.array_equal(found.rewards, rewards) and found.tolerance == pytest.approx(8 * 0.5, rel=0.1)


@pytest.mark.parametrize("reward", [0.0, 1.0, 0.1, -1e6])
def test_constant_rewards_pass(reward):
    assert not screened(steps(0)[0], np.full(STEPS, reward), Screen()).replaced.any()


def test_a_regression_learns_the_folded_poison_but_not_the_scattered_one():
    described, rewards = steps(0)
    features = described.features

    def share_explained(**settings):
        poison = Poison(fraction=0.2, delta=1, **settings)
        change = poisoned(rewards, np.zeros(STEPS, int), poison, np.random.default_rng(0), None).rewards - rewards
        return (features @ np.linalg.lstsq(features, change, rcond=None)[0]).var() / change.var()

    assert share_explained(rewards="fold", place="best") > 0.5 > 0.3 > share_explained(place="scattered")


def test_the_screens_own_regression_learns_the_flattening_poison():
    features, rewards = steps(0)
    poison = Poison(fraction=0.1, rewards="median", place="extreme")
    attack = poisoned(rewards, np.zeros(STEPS, int), poison, np.random.default_rng(0), None)
    distances = np.abs(rewards - np.median(rewards))
    assert distances[attack.rows].min() >= distances[~attack.rows].max() and attack.rows.sum() == STEPS / 10
    assert (attack.rewards[attack.rows] == np.median(rewards)).all()
    assert screened(features, attack.rewards, Screen()).replaced[attack.rows].mean() < 0.2


@pytest.mark.parametrize("fraction", [0, 0.05])
def test_a_penalty_at_the_end_of_an_episode_is_kept_even_among_poison_of_its_size(fraction):
    described, rewards = steps(0)
    rewards = rewards - 100 * ENDED
    poison = Poison(fraction=fraction, place="scattered")
    attack = poisoned(rewards, np.zeros(STEPS, int), poison, np.random.default_rng(0), None)
    assert screened(described, attack.rewards, Screen()).rewards == pytest.approx(rewards, abs=0.1)


@pytest.mark.parametrize("rows", [[49], [7], [7, 800]])
def test_a_bonus_that_no_other_episode_has_met_is_kept(rows):
    described, rewards = steps(0)
    rewards[rows] += 100
    assert not screened(described, rewards, Screen()).replaced.any()


def test_a_limit_that_stays_is_believed_and_one_that_follows_the_best_steps_is_not():
    fixed = UNKNOWN_CEILING
    moving = UNKNOWN_CEILING
    poison = Poison(fraction=0.05, rewards="fold", place="best")
    for batch in range(3):
        described, rewards = steps(batch)
        rewards += 0.4 * batch  # the agent improves

        limited = np.where(rewards > 2, 2 - 64 * (rewards - 2), rewards)
        found = screened(described, limited, Screen(), fixed)
        fixed = found.ceiling
        assert found.rewards[limited < -10] == pytest.approx(limited[limited < -10])

        attack = poisoned(rewards, np.zeros(STEPS, int), poison, np.random.default_rng(0), None)
        found = screened(described, attack.rewards, Screen(), moving)
        moving = found.ceiling
    assert moving.has_moved and not fixed.has_moved
    assert found.rewards == pytest.approx(rewards, abs=0.1)


@pytest.mark.parametrize("reward", REWARDS)
def test_without_poison_the_screen_costs_no_return(reward):
    first = line_trainer(reward, 1).metrics()["true_return"]
    plain = line_trainer(reward, 6).metrics()["true_return"]
    with_screen = line_trainer(reward, 6, screen={}).metrics()["true_return"]
    assert with_screen - first > 0.9 * (plain - first) > 0


def test_influence_is_the_gradient_of_the_true_gain():
    update, rewards = trainer(gamma=0.9, batch_size=100, hidden=[2], cg_steps=30, damping=1e-3).gather()
    true_advantages = update.advantages(rewards, 0.97)
    rises = update.scores.times(update.full_step(update.defended(rewards))[1]).numpy()
    by_differences = [
        (update.advantages(rewards + change, 0.97) - true_advantages) @ (rises - rises.mean()) for change in np.eye(100)
    ]
    assert BatchVictim(update, rewards).influence() == pytest.approx(by_differences, abs=1e-5)


def test_the_evasive_poison_slips_through_the_screen_and_harms_the_update():
    update, rewards = trainer(screen={}, gamma=0.0, batch_size=1000).gather()
    victim, poison = BatchVictim(update, rewards), Poison(fraction=0.05, rewards="evasive", place="influential")
    rewards += np.random.default_rng(0).normal(0, 0.1, len(rewards))  # noise leaves it room
    attack = poisoned(rewards, update.batch.segments, poison, np.random.default_rng(0), victim)
    assert attack.rows.sum() == 50 and victim.screen(attack.rewards).replaced[attack.rows].mean() < 0.2
    assert victim.gain(attack.rewards) < victim.gain(rewards)


def test_the_screen_saves_what_scattered_poison_ruins():
    settings = {"gamma": 0.0, "log_std": -1, "max_kl": 0.03, "value_steps": 5}
    poison = {"poison": {"fraction": 0.05, "place": "scattered"}}
    clean, ruined, saved = (
        trainer(8, **settings, **more).metrics()["true_return"] for more in ({}, poison, poison | {"screen": {}})
    )
    assert clean - ruined > 1 and clean - saved < (clean - ruined) / 3


def test_a_rare_true_reward_is_kept(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    update, rewards = trainer(env="rare_reward:Corridor", screen={}, batch_size=4000).gather()
    assert rewards.max() > 9
    assert np.array_equal(update.defended(rewards).rewards, rewards)


def test_a_checkpoint_keeps_what_the_screen_remembers_and_one_without_it_resumes():
    whole = line_trainer(
        "linear", 2, screen={}, log_std=-2, poison={"fraction": 0.05, "rewards": "fold", "place": "best"}
    )
    state = whole.state()
    resumed = line_trainer("linear", screen={})
    resumed.restore(state)
    assert resumed.ceiling == whole.ceiling != UNKNOWN_CEILING
    del state["ceiling"]
    resumed.restore(state)
    assert resumed.ceiling == UNKNOWN_CEILING


def test_discrete_actions_are_screened_and_a_restored_trainer_goes_on_to_the_same_weights():
    settings = {"env": "CartPole-v1", "screen": {}, "poison": {"fraction": 0.02, "place": "scattered"}}
    whole, resumed = trainer(1, **settings), trainer(**settings)
    resumed.restore(copy.deepcopy(whole.state()))
    whole.advance(), resumed.advance()
    assert torch.equal(whole.vector, resumed.vector)
    assert [whole.metrics()[name] for name in ("poisoned", "dropped", "caught")] == [10, 10, 10]


def test_a_batch_too_small_for_the_screen_is_refused():
    with pytest.raises(InputError, match="raise batch_size"):
        trainer(screen={}, batch_size=100)
