"""How often the default gate passes an equally good agent, and how often one that crashes on a fifth of the seeds.

Each family holds agents of one recipe: trained here from several seeds, trained so for the zoo, or a zoo agent and a
copy whose weights are nudged by 1e-7. Every agent plays real episodes, clean and under noise: on its
actions, or on its sensors where the actions are discrete.

Half of the seeds are held out, and only say which pairs are equally good: in every cell, the two means lie within 5%
of each other, and the two failure rates within 2.5 points. Both are half of what the gate tolerates.
Acrobot's returns have a long tail, so some such pairs are further apart on the other half, and rightly fail there.
A nudged copy is equally good by construction. Its pool differs by chance alone, so a coin says on each seed which of
the two stands as the baseline.

A trial draws seeds from the other half with replacement, makes a baseline of the first 10, and runs the real gate,
which draws more as it needs them. A crashing agent is the new agent of such a pair, but for a random fifth of the
seeds, on which it has the episodes of a copy with the signs of its outputs reversed.
"""

import argparse
import copy
import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import TypeAdapter

import robench
from robench import gate, zoo
from robench.gate.more_seeds import Played, Request
from robench.nn import compute
from robench.runner import Workspace
from robench.runner.execution.workers import Resources
from robench.specs.faults import FAULT_SUITE
from robench.specs.manifest import AgentRecord, Manifest, RunSettings
from robench.storage.records import CLEAN, EpisodeRow, Run, judge_of
from robench.studies.agent_request import AgentRequest
from robench.studies.benchmark import play_episodes
from robench.studies.request import RunOptions, open_suite, plans_of

LEVEL = 0.05
EQUAL_MEANS = 0.05
EQUAL_FAILURES = 0.025
CRASHES = 0.2
CRASHED_EPISODES = 20


class Family(NamedTuple):
    """With `steps`, the agents are trained here from the recipe of `names[0]`. A zoo agent alone is nudged."""

    names: tuple[str, ...]
    episodes: int
    steps: int = 0
    fault: str = "action_noise"


FAMILIES = {
    "Reacher, retrained": Family(("Reacher-v5/plain",) * 4, episodes=1000, steps=40_000),
    "Acrobot, retrained": Family(("Acrobot-v1/plain",) * 4, episodes=600, steps=100_000, fault="noise"),
    "Walker2d SA-PPO, retrained": Family(("Walker2d-v5/sa-ppo-1", "Walker2d-v5/sa-ppo-2"), episodes=200),
    "Walker2d, nudged": Family(("Walker2d-v5/plain",), episodes=300),
    "Reacher, nudged": Family(("Reacher-v5/convex",), episodes=1000),
}


class Pool(NamedTuple):
    """One agent's real episodes, by threat, in the order of their seeds."""

    settings: RunSettings
    record: AgentRecord
    episodes: dict[str, list[EpisodeRow]]


def nudged(agent: zoo.Agent) -> zoo.Agent:
    policy = copy.deepcopy(agent.policy)
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.net.parameters():
        parameter.data += 1e-7 * torch.randn(parameter.shape, generator=generator)
    return replace(agent, policy=policy, folder=None)


def reversed_outputs(agent: zoo.Agent) -> zoo.Agent:
    policy = copy.deepcopy(agent.policy)
    last = [layer for layer in policy.net.modules() if isinstance(layer, torch.nn.Linear)][-1]
    for parameter in last.parameters():
        parameter.data *= -1
    return replace(agent, policy=policy, folder=None)


def agents_of(family: Family, folder: Path) -> list[zoo.Agent]:
    sources = list(family.names)
    if family.steps:
        for seed, name in enumerate(family.names):
            sources[seed] = str(folder / f"{name.replace('/', '-')}-{seed}")
            robench.train(name, out=sources[seed], changes={"seed": seed, "steps": family.steps})
    suite = open_suite(FAULT_SUITE)
    agents = [AgentRequest(source).open(suite)[0] for source in sources]
    return agents if len(agents) > 1 else [agents[0], nudged(agents[0])]


def play_pool(agent: zoo.Agent, fault: str, episodes: int) -> Pool:
    suite = open_suite(FAULT_SUITE)
    settings = RunOptions().settings(suite)
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(settings, Path(scratch), Resources(1))
        (plan,) = plans_of([agent], suite, workspace, [LEVEL], [fault])
        (rows,) = play_episodes([plan.moved(fault, [LEVEL], range(episodes))])
    threat: dict[str, Any] = plan.threat.model_dump() | {"attacks": (fault,), "task_facts": plan.task_facts}
    record = AgentRecord(**threat, agent="agent", method="", task=agent.card.task, deterministic=True)
    by_threat = {name: [row for row in rows if row.attack == name] for name in (CLEAN, fault)}
    return Pool(settings, record, by_threat)


def pools_of(name: str, folder: Path) -> list[Pool]:
    """The pool of each agent of a family, and last that of the crashed one."""
    kept = folder / f"{name}.json"
    stored = TypeAdapter(list[Pool])
    if not kept.exists():
        family = FAMILIES[name]
        agents = agents_of(family, folder)
        pools = [play_pool(agent, family.fault, family.episodes) for agent in agents]
        pools.append(play_pool(reversed_outputs(agents[0]), family.fault, CRASHED_EPISODES))
        kept.write_bytes(stored.dump_json(pools))
    return stored.validate_json(kept.read_bytes())


def run_of(pool: Pool, rows: Sequence[EpisodeRow], threats: Sequence[str], weights: str) -> Run:
    changes: dict[str, object] = {"weights_sha256": weights}
    if len(threats) == 1:  # the clean episodes alone
        changes |= {"attacks": (), "faults": {}}
    manifest = Manifest(protocol=pool.settings, agents=(pool.record.model_copy(update=changes),), versions={})
    return Run(manifest, rows, [], Path(weights))


def held_out(pool: Pool, threat: str, first: int = 1) -> tuple[float, float]:
    """The mean return and the failure rate on the odd seeds, which no trial draws, or from 0 on the even."""
    judge = judge_of(pool.record.task_facts, pool.episodes[CLEAN])
    rows = pool.episodes[threat][first::2]
    return fmean(row.total_reward for row in rows), fmean(bool(judge.failed(row)) for row in rows)


def equally_good(old: Pool, new: Pool, threat: str, first: int = 1) -> bool:
    old_mean, old_failures = held_out(old, threat, first)
    new_mean, new_failures = held_out(new, threat, first)
    same_mean = abs(new_mean - old_mean) <= EQUAL_MEANS * abs(old_mean)
    return same_mean and abs(new_failures - old_failures) <= EQUAL_FAILURES


class Case(NamedTuple):
    """A baseline of `threats`, and a new agent that has the episodes of `crashed` under `crashes_under`."""

    old: Pool
    new: Pool
    threats: tuple[str, ...]
    crashed: Pool
    nudged: bool
    crashes_under: tuple[str, ...] = ()


class Draw(NamedTuple):
    """What stands for one seed of a trial."""

    place: int  # in the pools
    swapped: bool  # whether the two agents change sides
    crashes: bool


@dataclass
class PoolPlayer:
    """Answers the gate with episodes from the even seeds of the pools."""

    case: Case
    rng: np.random.Generator
    drawn: dict[int, Draw] = field(default_factory=dict)

    def cross(self, thorough: bool) -> Sequence[EpisodeRow]:
        return []

    def play(self, requests: Sequence[Request]) -> Played:
        old_rows = []
        new_rows = []
        for request in requests:
            for seed, threat in itertools.product(request.seeds, {CLEAN, request.threat}):
                old, new = self._episodes(seed, threat)
                old_rows.append(old._replace(agent="agent", seed=seed))
                new_rows.append(new._replace(agent="agent", seed=seed))
        return Played(old_rows, new_rows)

    def _episodes(self, seed: int, threat: str) -> tuple[EpisodeRow, EpisodeRow]:
        case = self.case
        if seed not in self.drawn:
            place = 2 * int(self.rng.integers(len(case.old.episodes[CLEAN]) // 2))
            swapped = case.nudged and self.rng.random() < 0.5
            self.drawn[seed] = Draw(place, swapped, crashes=self.rng.random() < CRASHES)
        draw = self.drawn[seed]
        old, new = (case.new, case.old) if draw.swapped else (case.old, case.new)
        if draw.crashes and threat in case.crashes_under:
            return old.episodes[threat][draw.place], case.crashed.episodes[threat][draw.place % CRASHED_EPISODES]
        return old.episodes[threat][draw.place], new.episodes[threat][draw.place]


def trial(case: Case, rng: np.random.Generator) -> gate.Verdict:
    player = PoolPlayer(case, rng)
    first = player.play([Request(case.threats[-1], (LEVEL,), case.old.settings.seeds)])
    baseline = run_of(case.old, first.old, case.threats, "old")
    run = run_of(case.new, first.new, case.threats, "new")
    pairs = [(baseline.manifest.agents[0], run.manifest.agents[0])]
    return gate.compare(baseline, run, pairs, gate.Tolerances(), {case.old.record.label: player})


def report(name: str, cases: Sequence[Case], trials: int) -> None:
    """Print one row. The trials take the cases in turn."""
    if not cases:
        print(f"  {name:34} no pair")
        return
    rng = np.random.default_rng(0)
    verdicts = [trial(case, rng) for case in itertools.islice(itertools.cycle(cases), trials)]
    passed = sum(verdict.passed for verdict in verdicts)
    seeds = [max(finding.seeds or 0 for finding in verdict.findings) for verdict in verdicts]
    costs = f"seeds: median {np.median(seeds):.0f}, most {max(seeds)}"
    print(f"  {name:34} {len(cases):2} pairs, passed {passed:3} of {trials}; {costs}", flush=True)


@compute.one_thread()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", action="append", choices=list(FAMILIES), help="by default all")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("results/gate-benchmark"), help="keeps agents and pools")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.family or FAMILIES:
        fault = FAMILIES[name].fault
        *pools, crashed = pools_of(name, options.out)
        print(name)
        for threat in (CLEAN, fault):
            figures = ["{:.4g} ({:.0%} fail)".format(*held_out(pool, threat)) for pool in (*pools, crashed)]
            print(f"  held-out means, {threat}: {', '.join(figures[:-1])}; crashed: {figures[-1]}")
        copied = len(FAMILIES[name].names) == 1
        pairs = [pair for pair in itertools.permutations(pools, 2) if copied or equally_good(*pair, CLEAN)]
        clean = [Case(*pair, (CLEAN,), crashed, copied) for pair in pairs]
        both = [Case(*pair, (CLEAN, fault), crashed, copied) for pair in pairs if copied or equally_good(*pair, fault)]
        report("equally good, clean", clean, options.trials)
        report("equally good, also under the fault", both, options.trials)
        if not copied:  # the two halves differ by chance, so a pair may be unequal on the seeds that the gate sees
            for title, cases in (("clean", clean), ("fault", both)):
                equal = [case for case in cases if all(equally_good(*case[:2], each, 0) for each in case.threats)]
                report(f"equal on both halves, {title}", equal, options.trials)
        report("crashes, clean", [case._replace(crashes_under=(CLEAN,)) for case in clean], options.trials)
        report(
            "crashes under the fault alone", [case._replace(crashes_under=(fault,)) for case in both], options.trials
        )


if __name__ == "__main__":
    main()
