"""How tight and how sound `split` is, on the agents released with the SA-MDP paper.

    python scripts/released_distances.py RELEASE

RELEASE is that code's folder, with `config/` and `models/`. A ratio is `l2` over `attained_l2`, as
`robench certify --method split --states 24` gives them at the paper's eps. A second search, which uses no gradients,
then tries to get past each state's bound. The exit code is 1 if it does.
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from release import FAMILIES, checkpoint, imported
from torch import Tensor

from robench import certificates, zoo
from robench.certificates.action_metrics import Certifier, attained
from robench.nn import compute
from robench.policies import Policy
from robench.runner.certification import CERTIFIED_EPISODES
from robench.threats import Box, Threat

TASKS = ("Ant", "Hopper", "InvertedPendulum", "Reacher", "Walker2d")
POPULATION = 500
ROUNDING = 1e-5  # of running the network in single precision


def random_search(policy: Policy, box: Box, rounds: int) -> Tensor:
    """The largest distance in one state. Each round moves some coordinates of the best points, mostly to a limit."""
    clean, points = policy.action(policy(box.centre)), box.centre.expand(POPULATION, -1)
    largest = torch.zeros(())
    for number in range(rounds):
        moved = torch.rand_like(points) < (1 if number == 0 else torch.rand(POPULATION, 1) ** 3)
        points = torch.where(moved, box.sample(2 * torch.randn_like(points)), points)
        best = (policy.action(policy(points)) - clean).norm(dim=1).topk(POPULATION // 10)
        points, largest = points[best.indices].repeat(10, 1), largest.maximum(best.values[0])
    return largest


@compute.one_thread()
@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("--states", type=int, default=24)
    parser.add_argument("--tries", type=float, default=1e7, help="of the second search, over all agents and states")
    parser.add_argument("--only", default="", help="a part of the agents' names, such as Hopper/")
    options = parser.parse_args()
    names = [(env, family) for env in TASKS for family in FAMILIES if options.only in f"{env}/{family}"]
    names = [name for name in names if checkpoint(options.release, *name).exists()]
    rounds, ratios, past = math.ceil(options.tries / (len(names) * options.states * POPULATION)), [], 0
    torch.manual_seed(0)
    for env, family in names:
        with tempfile.TemporaryDirectory() as scratch:
            agent = zoo.load(imported(options.release, env, family, Path(scratch)))
        policy, card = agent.policy, agent.card
        assert card.scale is not None and card.eps is not None
        states = certificates.visited(agent, range(CERTIFIED_EPISODES), options.states, stochastic=False)
        box = Threat.of(card.scale.state, policy.observation_shape, None).around(states.observations, card.eps)
        began, found = time.process_time(), Certifier(policy).metrics(box, None, "split")
        seconds = (time.process_time() - began) / options.states
        reached = found["attained_l2"].maximum(attained(policy, box, None)["attained_l2"])
        second = torch.stack([random_search(policy, box[row : row + 1], rounds) for row in range(options.states)])
        past += int((reached.maximum(second) > found["l2"] + ROUNDING).sum())
        ratios.append(float(found["l2"].mean() / reached.mean()))
        crown = Certifier(policy).metrics(box, None, "crown")["l2"].mean() / reached.mean()
        print(
            f"{env}/{family} at eps {card.eps:g}: l2 {found['l2'].mean():.4f}, attained {reached.mean():.4f}, "
            f"second search {second.mean():.4f}; split {ratios[-1]:.3f}, crown {crown:.3f}; {seconds:.2f} s a state",
            flush=True,
        )
    print(f"mean ratio of {len(names)} agents: {statistics.fmean(ratios):.3f}")
    print(f"{past} bounds were passed in {len(names) * options.states * rounds * POPULATION} tries")
    return int(past > 0)


if __name__ == "__main__":
    sys.exit(main())
