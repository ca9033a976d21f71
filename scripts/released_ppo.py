"""Measure the released agents of the PPO defences, and write leaderboards/released-ppo. Run it again to resume.

    python scripts/released_ppo.py CLONES

CLONES holds a clone of each repository that released_ppo.toml names. Only their checkpoints are read, at the stated
commits, and none of their code is run. A file that the board already holds is not measured again.
"""

import argparse
import sys
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomli_w
from released_ppo_agents import BOARD, TABLE, TASKS, UNITS, WORK, Released, read_agents
from released_ppo_board import is_on_board, publish

import robench
from robench.specs.suite import load_suite
from robench.storage import files

EPISODES = 20
# The standard deviation of each input over 20 clean episodes of the plain PPO agent, since mujoco-linf lacks this task.
HALF_CHEETAH_SCALE = [
    0.04971, 0.1284, 0.4291, 0.2712, 0.4171, 0.5688, 0.2925, 0.2927, 1.51,
    0.7632, 2.86, 9.366, 6.264, 9.547, 13.05, 8.087, 6.906,
]  # fmt: skip
ANT_STATE, WORLD_FORCES = 27, 6  # Ant-v4 has six more inputs than v5 after its state, which are always zero


def common_scale(task: str) -> dict[str, Any]:
    """That of mujoco-linf, so that these agents face the threat that the zoo's do."""
    listed = next((each for each in load_suite("mujoco-linf").tasks if each.env == f"{task}-v5"), None)
    if listed is None:
        return {"scale": {"state": HALF_CHEETAH_SCALE}}
    state = list(listed.scale.state)
    if task == "Ant":
        state[ANT_STATE:ANT_STATE] = [0.0] * WORLD_FORCES
    return {"scale": {"state": state, "action": listed.scale.action}, "span": listed.span}


def suite_for(agent: Released, units: str) -> str:
    """The published figures are in each agent's own units, so only those runs stand beside them."""
    task = {"env": agent.env, "args": agent.env_args, "eps": TASKS[agent.task][1], **common_scale(agent.task)}
    if agent.published and units == "agent":
        figures = dict(zip(("clean", "worst"), agent.published, strict=True))
        task["published"] = {agent.name: figures | {"source": f"the README of {agent.source.partition('@')[0]}"}}
    suite = {
        "name": BOARD.name,
        "attacks": load_suite("mujoco-linf").attacks,
        "bounds": ["crown"],
        "eps_multiples": [1],
    }
    return tomli_w.dumps(suite | {"tasks": [task], "budgets": {"standard": {"episodes": EPISODES}}})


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
    print(robench.run(suite, agent=stored, units=units, jobs=jobs, out=out), flush=True)
    if not (verification := robench.verify(out)):
        sys.exit(str(verification))
    files.write(out / "verified", f"{len(verification.checked)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path)
    parser.add_argument("--only", default="*", help="measure only these, as in task/Hopper-v4/wocar or agent/*")
    parser.add_argument("--work", type=Path, default=WORK, help="the folder for the runs")
    parser.add_argument("--no-publish", action="store_true", help="leave the board as it is")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    agents = read_agents(tomllib.loads(TABLE.read_text(encoding="utf-8")), options.clones)
    for agent in agents:
        for units in UNITS:
            done = (agent.run_folder(options.work, units) / "verified").exists() or is_on_board(agent, units)
            if not done and fnmatchcase(f"{units}/{agent.env}/{agent.name}", options.only):
                measure(agent, units, options.work, options.jobs)
    if not options.no_publish:
        publish(agents, options.work)


if __name__ == "__main__":
    main()
