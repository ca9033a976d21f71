"""Make a folder of `leaderboards/`, with a README that gives its commands. Run it again to resume.

    python scripts/publish.py NAME
    python scripts/publish.py released-sa-ddpg --release RELEASE --reference REFERENCE.csv

RELEASE is the folder of the SA-MDP paper's code. The CSV has that paper's Table 6, in the columns env, family, eps,
attack and paper_mean.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
from release import imported

import robench
from robench.reporting.text import markdown_table, number
from robench.specs.manifest import REPLAY
from robench.specs.suite import load_suite

RELEASED = "released-sa-ddpg"
POISON = "--suite mujoco-poison --budget full"
# The options of `robench run`. Eps differs by task, so a board at the published eps merges one run for each.
BOARDS = {
    "mujoco-linf": ["--suite mujoco-linf --episodes 50"],
    "mujoco-linf-full": [
        f"--budget full --env {task.env} --eps {task.eps}" for task in load_suite("mujoco-linf").tasks
    ],
    "mujoco-l2": ["--suite mujoco-l2 --episodes 50"],
    "classic-linf": ["--suite classic-linf --episodes 50"],
    "atari-linf": ["--suite atari-linf --attack random --attack critic --attack pgd --attack margin"],
    "atari-linf-pgd50": [
        "--suite atari-linf --budget paper --episodes 3 --eps 1/255 --attack pgd "
        "--agent PongNoFrameskip-v4/convex --agent FreewayNoFrameskip-v4/convex"
    ],
    "mujoco-poison": [POISON],
    "mujoco-poison-kinds": [
        f"{POISON} --env Hopper-v5 --eps 0.01 --attack random --attack flip-episodes --attack flip-scattered "
        "--attack flip-adaptive"
    ],
}


def released_runs(release: Path, reference: pd.DataFrame, work: Path) -> list[str]:
    return [
        f"--budget full --own-critics --eps {eps} "
        + " ".join(f"--agent {imported(release, env, family, work)}" for family in rows.family.unique())
        for (env, eps), rows in reference.groupby(["env", "eps"])
    ]


def beside_the_paper(board: pd.DataFrame, reference: pd.DataFrame) -> str:
    rows, ours, theirs = [["Task", "Agent", "Clean", "Worst case", "By", "The paper's clean", "Its worst"]], 0.0, 0.0
    for (env, family), paper in reference.groupby(["env", "family"]):
        own = board[(board.env == f"{env}-v4") & (board.agent == family)].set_index("attack")
        clean, worst, published = own["mean"]["none"], own.loc["worst"], paper.set_index("attack").paper_mean
        interval = f"{number(worst['mean'])} [{number(worst.ci_low)}, {number(worst.ci_high)}]"
        rows.append(
            [env, family, number(clean), interval, worst.note, *map(number, (published["none"], published.min()))]
        )
        if env in ("Hopper", "Walker2d", "Ant"):
            ours, theirs = ours + max(0, worst["mean"]), theirs + max(0, published.min())
    return (
        "The paper's figures are from Table 6 of Zhang, Chen et al. (NeurIPS 2020), on the v2 tasks; ours are on v4. "
        "The agents' weights are not ours to ship, so this folder has no `replay/`.\n\n"
        f"{markdown_table(rows)}\n\n"
        f"Floored at 0, the worst cases on Hopper, Walker2d and Ant sum to {ours:.0f}, and the paper's to {theirs:.0f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*BOARDS, RELEASED])
    parser.add_argument("--release", type=Path)
    parser.add_argument("--reference", type=pd.read_csv)
    parser.add_argument("--jobs")
    options = parser.parse_args()
    work, folder = Path("results", "publish", options.name), Path("leaderboards", options.name)
    runs = BOARDS.get(options.name) or released_runs(options.release, options.reference, work)
    outs = [work / str(index) for index in range(len(runs))]
    commands = [f"robench run {words} --out {out}" for words, out in zip(runs, outs, strict=True)]
    for command in commands:
        subprocess.run(
            [sys.executable, "-m", *command.split(), *["--jobs", options.jobs] * bool(options.jobs)], check=True
        )
    shutil.rmtree(folder, ignore_errors=True)
    board = robench.report(*outs, out=folder).leaderboard
    commands.append(f"robench report {' '.join(map(str, outs))} --out {folder}")
    parts = [f"# {options.name}", "See [the tables](tables.md), or open `report.html`."]
    if options.name == RELEASED:
        shutil.rmtree(folder / REPLAY)
        parts.append(beside_the_paper(board, options.reference))
    parts += [f"Made by `scripts/publish.py {options.name}`, which runs:", "\n".join(["```sh", *commands, "```"])]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
