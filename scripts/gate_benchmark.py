"""How often the gate raises a false alarm, and how often it catches a damaged agent, at its default settings.

Three agents take part: a zoo agent, a copy whose weights are nudged by 1e-7, and a damaged copy whose normalised
inputs are multiplied by a factor. Each has its attacks prepared several times, and plays a pool of real episodes under
its own preparations and the other side's. A trial draws a preparation for each side and the budget's number of seeds,
and applies the gate's own rule to those episodes. Certificates are left out.

Real damage lowers the clean return too. So a third case, "scaled", takes the nudged agent's episodes and lowers only
the attacked returns, by exactly 30%.
"""

import argparse
import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from robench import zoo
from robench.api import setup
from robench.envs.stepper import Array
from robench.gate import Tolerances
from robench.gate.compare import Cell, judge
from robench.nn import compute
from robench.runner import Plan, Workspace, playing, preparing
from robench.runner.execution.jobs import Chain
from robench.runner.execution.schedule import complete
from robench.runner.execution.workers import Resources, Workers
from robench.specs.suite import DEFAULT_SUITE
from robench.storage.records import CLEAN, EpisodeRow

LEARNED, FIXED = ("sarsa", "sarsa_action"), ("random", "critic", "action")
# The agent that plays, the attack, and the agent and seed that the attack was prepared with.
Pool = tuple[str, str, str, int]


def nudged(agent: zoo.Agent) -> zoo.Agent:
    policy, generator = copy.deepcopy(agent.policy), torch.Generator().manual_seed(0)
    for parameter in policy.net.parameters():
        parameter.add_(1e-7 * torch.randn(parameter.shape, generator=generator))
    return replace(agent, policy=policy)


def damaged(agent: zoo.Agent, factor: float) -> zoo.Agent:
    policy = copy.deepcopy(agent.policy)
    policy.net.get_buffer("0.std").div_(factor)
    return replace(agent, policy=policy)


def _episodes(player: Plan, preparer: Plan, attack: str) -> Chain[list[EpisodeRow]]:
    if attack == CLEAN:
        return (yield from playing.play_cells(player, attack, None, {})).rows
    kind = player.attacks[attack]
    preparation = yield from preparing.prepare(preparer, kind)
    return (yield from playing.play_cells(player, attack, kind, preparation.tensors)).rows


def play_pools(options: argparse.Namespace) -> tuple[dict[Pool, Array], int]:
    """Returns of shape (eps values, seeds) for each pool, and the number of episodes that a check uses."""
    suite = setup.open_suite(DEFAULT_SUITE)
    protocol = setup.protocol_of(suite, "standard", options.pool, seed=0, stochastic=False)
    workspace = Workspace(protocol, options.out, Resources(options.jobs))
    (subject,) = setup.plans_of(setup.open_agents([options.agent], [], suite), suite, workspace, [], [])
    agents = {"old": subject.agent, "nudged": nudged(subject.agent), "damaged": damaged(subject.agent, options.damage)}
    plans: dict[tuple[str, int], Plan] = {}
    for seed in range(options.preparations):
        budget = protocol.attack_budget.model_copy(
            update={"sarsa": protocol.attack_budget.sarsa.model_copy(update={"seed": seed})}
        )
        seeded = protocol.model_copy(update={"budget": budget})
        plans |= {
            (name, seed): replace(subject, agent=agent, workspace=replace(workspace, settings=seeded))
            for name, agent in agents.items()
        }
    pools: list[Pool] = [(name, attack, name, 0) for name in agents for attack in (CLEAN, *FIXED)]
    meetings = [(a, b) for a in agents for b in agents if a == b or "old" in (a, b)]
    pools += [(a, attack, b, seed) for a, b in meetings for attack in LEARNED for seed in range(options.preparations)]
    chains = [_episodes(plans[player, 0], plans[preparer, seed], attack) for player, attack, preparer, seed in pools]
    played = complete(chains, Workers(Resources(options.jobs), ()), "playing")
    returns = [np.reshape([row.total_reward for row in rows], (-1, options.pool)) for rows in played]
    return dict(zip(pools, returns, strict=True)), suite.budget("standard").episodes


def cells(pools: dict[Pool, Array], new: str, draws: tuple[int, int], seeds: Array, crossed: bool) -> list[Cell]:
    def worst(player: str, preparations: list[tuple[str, int]]) -> list[Array]:
        faced = [pools[player, attack, player, 0] for attack in FIXED]
        faced += [pools[player, attack, *preparation] for attack in LEARNED for preparation in preparations]
        by_eps = np.stack(faced, axis=1)[:, :, seeds]
        return [pools[player, CLEAN, player, 0][0, seeds], *(rows[rows.mean(1).argmin()] for rows in by_eps)]

    both = [("old", draws[0]), (new, draws[1])]
    pairs = zip(worst("old", both if crossed else both[:1]), worst(new, both), strict=True)
    return [Cell(new, "", before.tolist(), after.tolist()) for before, after in pairs]


@compute.one_thread()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", default="Hopper-v5/convex")
    parser.add_argument("--damage", type=float, default=0.9)
    parser.add_argument("--preparations", type=int, default=5)
    parser.add_argument("--pool", type=int, default=20, help="episodes in each pool")
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--out", type=Path, default=Path("results/gate-benchmark"))
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    (pools, episodes), rng = play_pools(options), np.random.default_rng(0)
    scaled = {key: rows * (0.7 if key[0] == "nudged" and key[1] != CLEAN else 1) for key, rows in pools.items()}
    for case, new, source in (("nudged", "nudged", pools), ("damaged", "damaged", pools), ("scaled", "nudged", scaled)):
        every = [(a, b) for a in range(options.preparations) for b in range(options.preparations)]
        whole = [cells(source, new, draws, np.arange(options.pool), crossed=True) for draws in every]
        old_means, new_means = np.mean([[(cell.old, cell.new) for cell in row] for row in whole], axis=(0, 3)).T
        print(f"{case}: clean and worst-case returns {new_means.round()}, against {old_means.round()}")
        print(f"  mean worst case over eps: {new_means[1:].mean() / old_means[1:].mean() - 1:+.1%}")
        failed = np.zeros((options.trials, 3), bool)
        for trial in failed:
            seeds = rng.choice(options.pool, episodes, replace=False)
            drawn = partial(cells, source, new, every[rng.integers(len(every))], seeds)
            first, second = ([not f.passed for f in judge(drawn(crossed), Tolerances())] for crossed in (False, True))
            final = second if any(first[1:]) else first  # the baseline meets the new attacks if the worst case fell
            trial[:] = any(final), any(final[1:]), any(first)
        gate, worst_alone, uncrossed = failed.mean(0)
        print(f"  the gate fails {gate:.1%} of {options.trials} trials, {worst_alone:.1%} on the worst case alone")
        print(f"  if the baseline never met the new attacks: {uncrossed:.1%}")


if __name__ == "__main__":
    main()
