"""The rollout's shortcuts give what the plain ways do."""

import numpy as np
import pytest
import torch
from torch import nn

from robench.certificates import states
from robench.nn import pullbacks
from robench.nn.networks import Normalise
from robench.policies import ContinuousPolicy
from robench.policies.unwrapped import unwrapped
from robench.rollout import Episode, record
from robench.rollout.recording import DivergedError
from robench.rollout.retracing import retrace
from robench.specs.card import zoo_folders
from robench.threats import Threat
from robench.zoo import load


def policy_of(*layers, squash="tanh"):
    torch.manual_seed(0)
    net = nn.Sequential(Normalise(torch.rand(3), torch.rand(3) + 1), nn.Linear(3, 8), *layers, nn.Linear(8, 2))
    return ContinuousPolicy(net, [3], torch.tensor([-1.0, 0.0]), torch.tensor([2.0, 0.3]), squash)


@pytest.mark.parametrize("squash", ["tanh", "clip"])
@pytest.mark.parametrize("layer", [nn.ReLU(), nn.Tanh(), nn.Hardtanh(-0.1, 0.2)])
def test_an_unwrapped_policy_gives_the_same_bits(layer, squash):
    policy = policy_of(layer, squash=squash)
    rows = torch.randn(7, 3)
    assert unwrapped(policy) is not policy
    assert torch.equal(unwrapped(policy)(rows), policy(rows))


def test_a_hook_or_an_unknown_layer_keeps_the_policy_as_it_is():
    hooked = policy_of(nn.ReLU())
    hooked.net[1].register_forward_hook(lambda *_: None)
    for policy in (hooked, policy_of(nn.Softplus())):
        assert unwrapped(policy) is policy


@pytest.mark.parametrize("rows", [2, 10, 40])
def test_a_dense_layer_is_right_in_each_of_its_layouts(rows):
    rng = np.random.default_rng(0)
    weight, x, gradient = (rng.standard_normal(shape, np.float32) for shape in [(400, 300), (rows, 400), (rows, 300)])
    outputs, pullback = pullbacks.dense(weight, np.ones(300, np.float32))(x)
    np.testing.assert_allclose(outputs, x.astype(float) @ weight + 1, atol=1e-3)
    np.testing.assert_allclose(pullback(gradient), gradient.astype(float) @ weight.T, atol=1e-3)


@pytest.fixture(scope="module")
def falling():
    """A Hopper that stands still, and its episodes, which differ in length."""
    agent = load(zoo_folders()["Hopper-v5/plain"])
    agent.policy.net[-1].weight.data *= 0.01
    agent.policy.net[-1].bias.data *= 0.01
    tracks, _ = record(agent.policy, agent.make_env, Threat(torch.ones(11)), None, [Episode(0), Episode(1), Episode(2)])
    assert len({len(track.actions) for track in tracks}) > 1
    return agent, tracks


@pytest.mark.parametrize("count", [16, 10_000])
def test_clean_tracks_hold_the_states_that_playing_visits(falling, count):
    agent, tracks = falling
    played = states.visited(agent, [0, 1, 2], count, stochastic=False)
    read = states.of_tracks(agent.policy, tracks, count)
    assert torch.equal(read.observations, played.observations)
    assert torch.equal(read.masks, played.masks)


def test_retracing_gives_the_true_observations_and_rewards(falling):
    agent, tracks = falling
    for track, (observations, rewards) in zip(tracks, retrace(agent.make_env, [0, 1, 2], tracks), strict=True):
        assert np.array_equal(observations, track.shown([11]))
        assert rewards.sum() == pytest.approx(track.total)


def test_retracing_refuses_an_episode_that_does_not_repeat(falling):
    agent, (track, *_) = falling
    for changed in (track._replace(total=track.total + 1e-9), track._replace(actions=track.actions[:-1])):
        with pytest.raises(DivergedError):
            retrace(agent.make_env, [0], [changed])
