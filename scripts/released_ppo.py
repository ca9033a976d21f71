"""Measure the released agents of the PPO defences, and write leaderboards/released-ppo. Run it again to resume.

    python scripts/released_ppo.py CLONES [--part quick]

CLONES holds a clone of each repository that released_ppo.toml names for that part. Only their checkpoints are read, at
the stated commits, and none of their code is run. A file that the board already holds is not measured again,
so delete the board to measure all of them.
"""

import argparse
import sys
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomli_w
from released_ppo_agents import BOARD, PARTS, TABLE, TASKS, WORK, Released, list_agents
from released_ppo_board import is_on_board, publish, write_readme

import robench
from robench.specs.suite import find_listed, load_suite
from robench.specs.task import Task
from robench.storage import files


def common_scale(agent: Released) -> dict[str, Any]:
    """That of mujoco-linf, so that these agents face the threat that the zoo's do."""
    newest = find_listed(Task(env=f"{agent.task}-v5"))
    carried_over = find_listed(Task(env=agent.env, args=agent.env_args))
    assert newest is not None and carried_over is not None
    return {"scale": carried_over.scale.plain()} | ({"span": newest.span} if newest.span else {})


def suite_for(agent: Released, units: str) -> str:
    """The published figures are in each agent's own units, so only those runs stand beside them."""
    task = {"env": agent.env, "args": agent.env_args, "eps": TASKS[agent.task][1], **common_scale(agent)}
    if agent.published and units == "agent":
        figures = dict(zip(("clean", "worst"), agent.published, strict=True))
        task["published"] = {agent.name: figures | {"source": f"the README of {agent.repository}"}}
    suite = {
        "name": BOARD.name,
        "attacks": load_suite("mujoco-linf").attacks,
        "bounds": ["crown"],
        "eps_multiples": [1],
    }
    return tomli_w.dumps(suite | {"tasks": [task], "budgets": {agent.part.budget: {"episodes": agent.part.episodes}}})


def measure(agent: Released, units: str, work: Path, jobs: int | None) -> None:
    """The file `verified` marks a run that is finished, and whose witnesses all hold."""
    out = agent.run_folder(work, units)
    checkpoint, stored, suite = (
        out / "source" / "checkpoint.model",
        out / "source" / "agent",
        out / "source" / "suite.toml",
    )
    files.write(checkpoint, agent.content)
    files.write(suite, suite_for(agent, units))
    robench.import_agent(
        checkpoint, env=agent.env, env_args=agent.env_args, out=stored, name=agent.name, method=agent.method
    )
    results = robench.run(
        suite, agent=stored, budget=agent.part.budget, units=units, jobs=jobs, out=out, **agent.smoothing
    )
    print(results, flush=True)
    if not (verification := robench.verify(out)):
        sys.exit(str(verification))
    files.write(out / "verified", f"{len(verification.checked)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("--part", choices=PARTS, default="standard", help="the part of the board to measure")
    parser.add_argument("--only", default="*", help="measure only these, as in task/Hopper-v4/wocar or agent/*")
    parser.add_argument("--work", type=Path, default=WORK, help="the folder for the runs")
    parser.add_argument("--no-publish", action="store_true", help="leave the board as it is")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    part = PARTS[options.part]
    listed = list_agents(tomllib.loads(TABLE.read_text(encoding="utf-8")))
    agents = [agent.read(options.clones) for agent in listed if agent.part == part]
    for agent in agents:
        for units in agent.units:
            done = (agent.run_folder(options.work, units) / "verified").exists() or is_on_board(agent, units)
            if not done and fnmatchcase(f"{units}/{agent.env}/{agent.name}", options.only):
                measure(agent, units, options.work, options.jobs)
    if not options.no_publish:
        publish(part, agents, options.work)
        write_readme(listed)


if __name__ == "__main__":
    main()
