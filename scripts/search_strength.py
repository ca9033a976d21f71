"""Measure how strong the worst case is, for the figures of docs/results.md. Run it again to resume.

    python scripts/search_strength.py slowed CLONES [--budget full] [--attack-seed 1] [--only 'Ant-v4/*']
    python scripts/search_strength.py felled [--first-seed 100]

`slowed` plays released HalfCheetahs and Ants in their own units, from clones as for released_ppo.py. `felled` plays the
zoo's Hoppers and Walker2ds at the published eps. Each agent gets one core, and `robench verify` checks its witnesses.
"""

import argparse
import json
import os
import sys
import time
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
from released_ppo_agents import TABLE, TASKS, list_agents

import robench
from robench.specs.suite import load_suite
from robench.storage import files

SLOWED = ("HalfCheetah", "Ant")
ATLA = ("ppo", "sa-ppo", "atla-sa-lstm")
FELLED = {
    "Hopper-v5": ("plain", "adv", "sgld", "convex", "trpo"),
    "Walker2d-v5": ("plain", "sgld", "convex", "trpo"),
}


class Case(NamedTuple):
    name: str
    options: dict[str, Any]  # for `robench.run`
    published: float | None = None


def slowed(options: argparse.Namespace) -> Iterator[Case]:
    """List ATLA's three agents on each task, and with `--all` the others that have a published worst case."""
    table = tomllib.loads(TABLE.read_text(encoding="utf-8"))
    for agent in list_agents(table):
        if agent.task in SLOWED and agent.published and (options.all or agent.name in ATLA):
            checkpoint = options.work / "checkpoints" / f"{agent.name}-{agent.task}.model"
            files.write(checkpoint, agent.read(options.clones).content)
            given = {"agent": checkpoint, "env": agent.env, "env_args": agent.env_args, "eps": TASKS[agent.task][1]}
            yield Case(f"{agent.env}/{agent.name}", given | {"units": "agent"}, agent.published[1])


def felled(_: argparse.Namespace) -> Iterator[Case]:
    for task in load_suite("mujoco-linf").tasks:
        for name in FELLED.get(task.env, ()):
            yield Case(f"{task.env}/{name}", {"agent": f"{task.env}/{name}", "eps": task.eps})


def suite_file(options: argparse.Namespace, folder: Path) -> Path:
    """Write mujoco-linf with the attack's seed."""
    suite = tomllib.loads((files.data_folder("threat_models") / "mujoco-linf.toml").read_text(encoding="utf-8"))
    for budget in suite["budgets"].values():
        for part in budget.keys() & {"battery", "search"}:
            budget[part]["seed"] = options.attack_seed
    files.write(folder / "suite.toml", tomli_w.dumps(suite))
    return folder / "suite.toml"


def measure(case: Case, options: argparse.Namespace, out: Path) -> dict[str, float]:
    given = {"budget": options.budget, "episodes": options.episodes, "seed": options.first_seed, "jobs": 1}
    if options.brief:
        given |= {"attack": ["director", "search"], "bounds": "ibp"}
    start = time.process_time()
    results = robench.run(suite_file(options, out.parent), out=out, **given, **case.options)
    seconds = time.process_time() - start
    if not (verification := robench.verify(out)):
        sys.exit(str(verification))
    means = results.leaderboard.set_index("attack")["mean"]
    return {row: float(means[row]) for row in ("none", "director", "combined")} | {"CPU seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", choices=["slowed", "felled"])
    parser.add_argument("clones", type=Path, nargs="?", default=Path())
    parser.add_argument("--all", action="store_true", help="also PA-ATLA's and WocaR's agents")
    parser.add_argument("--only", default="*", help="measure only these, as in Ant-v4/ppo")
    parser.add_argument("--brief", action="store_true", help="leave out the published attacks, which saves time")
    parser.add_argument("--budget", default="standard")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0, help="of the episodes")
    parser.add_argument("--attack-seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path("results", "search-strength"))
    options = parser.parse_args()
    os.environ["ROBENCH_CACHE"] = str(options.work / "cache")  # so that the times include all training
    setting = f"{options.budget}-{options.episodes}-from-{options.first_seed}-attack-{options.attack_seed}"
    setting += "-brief" * options.brief
    total = 0.0
    for case in {"slowed": slowed, "felled": felled}[options.agents](options):
        if not fnmatchcase(case.name, options.only):
            continue
        out = options.work / setting / case.name
        result = out.with_suffix(".json")
        if not result.exists():
            files.write(result, json.dumps(measure(case, options, out)))
        figures = json.loads(result.read_text(encoding="utf-8"))
        total += figures["combined"]
        published = [] if case.published is None else [f"published {case.published}"]
        print(case.name, *(f"{name} {value:.0f}" for name, value in figures.items()), *published, sep=", ", flush=True)
    print(f"{setting}: the worst cases sum to {total:.0f}")


if __name__ == "__main__":
    main()
