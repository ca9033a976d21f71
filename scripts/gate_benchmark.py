"""How often the gate raises a false alarm, how often it catches a worse agent, and at what cost.

A zoo agent and a copy whose weights are nudged by 1e-7 each have their attacks prepared at the standard budget. Both
play a pool of real episodes: clean, and under every attack and the search with both preparations. A trial draws seeds
from that pool with replacement, makes a baseline of the first 10, and runs the real gate at its defaults, which draws
more as it needs them. Certificates are left out.

The two agents are equally good, but their means over a small pool differ by chance. So each draw also tosses a coin
for which of them stands as the baseline on that seed. One case tosses it only once a trial, which leaves the
pool's chance difference in. Worse agents are made by lowering the new side's returns.

Time is CPU time on one core: the episodes that a trial played, at what they cost in the pool. Preparing the new
agent's attacks and certifying it come on top, and cost the same however many seeds are played.
"""

import argparse
import copy
import pickle
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from robench import gate, zoo
from robench.api import setup
from robench.api.both_sides import BothSides
from robench.gate.more_seeds import Played
from robench.gate.pairs import FROM_BASELINE, FROM_NEW
from robench.nn import compute
from robench.runner import Plan, Workspace, preparing
from robench.runner.execution.schedule import complete
from robench.runner.execution.workers import Resources, Workers
from robench.specs.manifest import AgentRecord, Manifest, RunSettings
from robench.specs.suite import DEFAULT_SUITE
from robench.storage.records import BORROWED, CLEAN, SEARCH, EpisodeRow, Run

AGENTS = ("Hopper-v5/convex", "Walker2d-v5/plain")
Returns = dict[tuple[str, float], float]  # of one agent on one seed, by attack and eps
Damage = Callable[[Returns, np.random.Generator], Returns]


class Pool(NamedTuple):
    """For each seed, both agents' returns. A prepared attack is there twice, as sarsa@baseline and sarsa@new."""

    settings: RunSettings
    record: AgentRecord
    seeds: list[tuple[Returns, Returns]]
    seconds: dict[str, float]  # of one episode, by attack


class Case(NamedTuple):
    damage: Damage
    coin_per_seed: bool = True


def lowered(share: float, clean_too: bool = True) -> Damage:
    def damage(returns: Returns, _: np.random.Generator) -> Returns:
        return {cell: value - share * abs(value) * (clean_too or cell[0] != CLEAN) for cell, value in returns.items()}

    return damage


def crashing(otherwise: Damage) -> Damage:
    """On a fifth of the seeds, at random, no episode earns more than some part of the first third of a clean one."""

    def damage(returns: Returns, rng: np.random.Generator) -> Returns:
        if rng.random() >= 0.2:
            return otherwise(returns, rng)
        earned = rng.uniform(0, 1 / 3) * returns[CLEAN, 0.0]
        return {cell: min(value, earned) for cell, value in returns.items()}

    return damage


CASES = {
    "nudged": Case(lowered(0)),
    "nudged, one coin a trial": Case(lowered(0), coin_per_seed=False),
    "20% lower": Case(lowered(0.2)),
    "20% lower under attack only": Case(lowered(0.2, clean_too=False)),
    "crashes on a fifth": Case(crashing(otherwise=lowered(0))),
    "crashes, else 20% higher": Case(crashing(otherwise=lowered(-0.2))),
}


def nudged(agent: zoo.Agent) -> zoo.Agent:
    policy, generator = copy.deepcopy(agent.policy), torch.Generator().manual_seed(0)
    for parameter in policy.net.parameters():
        parameter.add_(1e-7 * torch.randn(parameter.shape, generator=generator))
    return replace(agent, policy=policy, folder=None)


def with_preparations(plan: Plan) -> Plan:
    chains = [preparing.prepare(plan, plan.attacks[name]) for name in plan.playable]
    done = complete(chains, Workers(plan.workspace.resources, ()), "preparing")
    prepared = {name: found.tensors for name, found in zip(plan.playable, done, strict=True) if found.tensors}
    return replace(plan, prepared=prepared)


def play_pool(name: str, size: int, searching: bool, scratch: Path) -> Pool:
    suite = setup.open_suite(DEFAULT_SUITE)
    settings = setup.protocol_of(suite, "standard", None, seed=0, stochastic=False).model_copy(update={"bounds": ()})
    agents = setup.open_agents([name], [], suite)
    (plan,) = setup.plans_of(agents, suite, Workspace(settings, scratch, Resources(1)), [], [])
    plan = replace(plan, attacks={name: kind for name, kind in plan.attacks.items() if searching or name != SEARCH})
    plans = with_preparations(plan), with_preparations(replace(plan, agent=nudged(plan.agent)))

    # Each round adds one attack, and finds the jobs of the earlier ones done. So its time is that attack's.
    seconds, count = {}, 0
    for added, attack in enumerate([CLEAN, *plan.playable]):
        kinds = {name: plan.attacks[name] for name in plan.playable[:added]}
        old, new = (replace(each, attacks=kinds) for each in plans)
        began = time.process_time()
        played = BothSides(old, new).play(plan.threat.eps, range(size))
        seconds[attack] = (time.process_time() - began) / (2 * (len(played.old) - count))
        count = len(played.old)

    prepared: dict[str, tuple[str, ...]] = dict.fromkeys([*plans[0].prepared, SEARCH], ())

    def by_seed(rows: Sequence[EpisodeRow], seed: int, own: str) -> Returns:
        label = {attack: attack + own for attack in prepared}
        return {(label.get(row.attack, row.attack), row.eps): row.total_reward for row in rows if row.seed == seed}

    card = plan.agent.card
    threat = plan.threat.model_copy(update={"attacks": tuple(plan.playable)}).model_dump()
    return Pool(
        settings,
        AgentRecord(
            **threat, agent=card.name, method=card.method, task=card.task, deterministic=True, prepared=prepared
        ),
        [(by_seed(played.old, seed, FROM_BASELINE), by_seed(played.new, seed, FROM_NEW)) for seed in range(size)],
        seconds,
    )


@dataclass
class PoolPlayer:
    """Answers the gate with episodes from the pool, and notes which it asked for."""

    pool: Pool
    case: Case
    rng: np.random.Generator
    coin: int
    drawn: dict[int, tuple[Returns, Returns]] = field(default_factory=dict)
    played: set[tuple[str, EpisodeRow]] = field(default_factory=set)

    def rows(self, side: str, eps: Sequence[float], seeds: Sequence[int]) -> list[EpisodeRow]:
        """`side` is the suffix of the attacks that are that side's own, which lose it."""
        rows = []
        for seed in seeds:
            if seed not in self.drawn:
                both = self.pool.seeds[self.rng.integers(len(self.pool.seeds))]
                coin = self.rng.integers(2) if self.case.coin_per_seed else self.coin
                self.drawn[seed] = both[coin], self.case.damage(both[1 - coin], self.rng)
            for (attack, size), value in self.drawn[seed][side == FROM_NEW].items():
                if size == 0 or size in eps:
                    rows.append(
                        EpisodeRow(*self.pool.record.key, None, attack.removesuffix(side), size, seed, value, 1)
                    )
        return rows

    def first_run(self, side: str, borrows: bool) -> Run:
        rows = self.rows(side, self.pool.record.eps, self.pool.settings.seeds)
        rows = [row for row in rows if borrows or not row.attack.endswith((FROM_BASELINE, FROM_NEW))]
        attacks = tuple(dict.fromkeys(row.attack for row in rows if row.attack != CLEAN))
        prepared = dict.fromkeys(self.pool.record.prepared, (side[1:],))
        record = self.pool.record.model_copy(update={"attacks": attacks, "prepared": prepared, "weights_sha256": side})
        return Run(Manifest(protocol=self.pool.settings, agents=(record,), versions={}), rows, [], Path(side))

    def count(self, side: str, rows: Sequence[EpisodeRow]) -> Sequence[EpisodeRow]:
        self.played.update((side, row) for row in rows)
        return rows

    def cross(self, thorough: bool) -> Sequence[EpisodeRow]:
        rows = self.rows(FROM_BASELINE, self.pool.record.eps, self.pool.settings.seeds)
        rows = [row for row in rows if row.attack.endswith(FROM_NEW) and (thorough or row.attack != SEARCH + FROM_NEW)]
        return self.count(FROM_BASELINE, rows)

    def play_fault(self, name: str, levels: Sequence[float], seeds: range) -> Played:
        raise NotImplementedError("the pool holds no faults")

    def play(self, eps: Sequence[float], seeds: range) -> Played:
        return Played(*(self.count(side, self.rows(side, eps, seeds)) for side in (FROM_BASELINE, FROM_NEW)))


class Trial(NamedTuple):
    failed: bool
    undecided: bool
    clean_seeds: int
    attacked_seeds: int
    episodes: int
    seconds: float


def trial(pool: Pool, case: Case, rng: np.random.Generator, stored_runs: bool = False) -> Trial:
    player = PoolPlayer(pool, case, rng, coin=int(rng.integers(2)))
    baseline, run = player.first_run(FROM_BASELINE, borrows=False), player.first_run(FROM_NEW, borrows=not stored_runs)
    player.count(FROM_NEW, run.episodes)
    pairs = [(baseline.manifest.agents[0], run.manifest.agents[0])]
    verdict = gate.compare(
        baseline, run, pairs, gate.Tolerances(), None if stored_runs else {pool.record.label: player}
    )
    clean_seeds, *attacked_seeds = (finding.seeds or 0 for finding in verdict.findings)
    seconds = sum(pool.seconds[row.attack.partition(BORROWED)[0]] for _, row in player.played)
    undecided = verdict.passed and bool(verdict.undecided)
    return Trial(not verdict.passed, undecided, clean_seeds, max(attacked_seeds), len(player.played), seconds)


def report(pool: Pool, trials: int, stored_runs: bool) -> None:
    print(f"\n{pool.record.label}: {trials} trials of each case, from a pool of {len(pool.seeds)} seeds")
    for eps in (0.0, *pool.record.eps):
        lowest = [[min(v for (_, size), v in side.items() if size <= eps) for side in both] for both in pool.seeds]
        agent, copied = np.mean(lowest, axis=0)
        print(f"  eps {eps:g}: means {agent:.0f} and {copied:.0f}, standard deviation {np.std(lowest):.0f}")
    print(f"  {'':28}  fails  undecided  median seeds (clean, attacked), episodes, seconds; 90th percentile of seconds")
    for name, case in CASES.items():
        rng = np.random.default_rng(0)
        results = np.array([trial(pool, case, rng, stored_runs) for _ in range(trials)])
        failed, undecided = results[:, :2].mean(axis=0)
        costs = [*np.median(results[:, 2:], axis=0), np.quantile(results[:, -1], 0.9)]
        print(f"  {name:28} {failed:6.1%} {undecided:10.1%}  " + " ".join(f"{cost:6.0f}" for cost in costs))


@compute.one_thread()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agent", action="append", help=f"a zoo agent; by default {' and '.join(AGENTS)}")
    parser.add_argument("--pool", type=int, default=20, help="seeds in the pool")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--stored-runs", action="store_true", help="compare two finished runs, playing nothing more")
    parser.add_argument("--no-search", action="store_true", help="as for a baseline that was made without the search")
    parser.add_argument("--out", type=Path, default=Path("results/gate-benchmark"), help="keeps the pools for reuse")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.agent or AGENTS:
        kept = options.out / f"{name.replace('/', '-')}-{options.pool}{'-no-search' * options.no_search}.pickle"
        if not kept.exists():
            with tempfile.TemporaryDirectory() as scratch:
                pool = play_pool(name, options.pool, not options.no_search, Path(scratch))
            kept.write_bytes(pickle.dumps(tuple(pool)))
        report(Pool(*pickle.loads(kept.read_bytes())), options.trials, options.stored_runs)


if __name__ == "__main__":
    main()
