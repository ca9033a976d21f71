"""`make bench`: whole pieces of work with each hand-written backpropagation and with autograd, in CPU time.

The other tests check that both ways give the same numbers.
"""

import statistics
import time
from functools import partial

import pytest
import torch

from robench import attacks, zoo
from robench.attacks.gradient import pullbacks
from robench.learning.ppo_networks import FeedForward, TanhLayers
from robench.nn import convolution
from robench.nn.flat import FlatNetwork
from robench.nn.pullbacks import through_autograd
from robench.rollout import Episode, play
from robench.specs.card import zoo_folders
from robench.training.registry import TRAINERS, load_recipe
from tests.support import target_of

TURNS = 7  # the two ways take turns, so that the machine's load affects both alike


def training(name, rounds, **changes):
    """Some rounds of a shipped recipe, with collecting, at a step where any regulariser is at work."""
    recipe, _ = load_recipe(name, changes)
    trainer = TRAINERS[recipe.trainer](recipe, torch.device("cpu"), None)
    while trainer.step <= changes.get("warmup_steps", 0):
        trainer.advance()
    trainer.step = max(trainer.step, int(0.9 * recipe.final_eps_step))
    return lambda: [trainer.advance() for _ in range(rounds)]


def attacked_episodes(name, attack):
    agent = zoo.load(zoo_folders()[name])
    target = target_of(agent.policy, agent.card.task.env)
    episodes = [Episode(seed, 0.1) for seed in range(10)]
    return lambda: play(agent.policy, agent.make_env, episodes, (attacks.find(attack)(target, {}), target.threat))


def without_pullbacks(patch):
    patch.setattr(pullbacks, "of_module", through_autograd)


def without_flat(patch):
    def forward(network, x):
        x = x.detach().requires_grad_()
        outputs = network.module(x)
        return [x, outputs, outputs.detach().clone()]

    def backward(network, trace, gradient):
        network.module.zero_grad(set_to_none=False)
        trace[1].backward(gradient, inputs=list(network.module.parameters()))

    patch.setattr(FlatNetwork, "forward", forward)
    patch.setattr(FlatNetwork, "backward", backward)
    patch.setattr(FlatNetwork, "input_gradient", lambda _, trace, g: torch.autograd.grad(trace[1], trace[0], g)[0])


def without_natural(patch):
    patch.setattr(TanhLayers, "forward", FeedForward.forward)


def without_convolution(patch):
    patch.setattr(convolution, "_tiles", lambda *_: False)


def attacked_frames(name):
    """A PGD attack of ten steps on one frame of each of eight games."""
    policy = zoo.load(zoo_folders()[name]).policy
    frames = torch.rand(8, *policy.observation_shape, requires_grad=True)
    return lambda: [torch.autograd.grad(policy.net(frames)[:, 0].sum(), frames) for _ in range(10)]


SHORT = {"warmup_steps": 320, "buffer_size": 5000}
CASES = {
    "pullbacks, episodes under action": (partial(attacked_episodes, "Reacher-v5/plain", "action"), without_pullbacks),
    "flat, the zoo's DDPG": (partial(training, "Hopper-v5/plain", 20, **SHORT), without_flat),
    "flat, the paper's DDPG": (partial(training, "Hopper-v5/paper-plain", 30, **SHORT), without_flat),
    "natural, the paper's PPO": (partial(training, "Hopper-v5/ppo", 1, envs=8), without_natural),
    "convolution, training": (partial(training, "PongNoFrameskip-v4/plain", 10, **SHORT), without_convolution),
    "convolution, PGD": (partial(attacked_frames, "PongNoFrameskip-v4/plain"), without_convolution),
}


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


@pytest.mark.parametrize("case", CASES)
def test_the_hand_written_way_is_the_faster(case, capsys):
    make_work, use_autograd = CASES[case]
    work = make_work()
    ratios = []
    for _ in range(TURNS):
        by_hand = cpu_seconds(work)
        with pytest.MonkeyPatch.context() as patch:
            use_autograd(patch)
            ratios.append(cpu_seconds(work) / by_hand)
    low, median, high = statistics.quantiles(ratios)
    with capsys.disabled():
        print(f"\n{case}: {median:.2f} times as fast as autograd (quartiles {low:.2f} and {high:.2f})", end=" ")
    assert median > 1
