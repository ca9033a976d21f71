"""Compare the searched faults of leaderboards/mujoco-faults with their random counterparts, on Hopper and Walker2d.

It prints each agent's mean returns over the three levels, and how many cells the search leaves lower.
"""

import argparse
from pathlib import Path

import pandas as pd

import robench
from robench.reporting.text import markdown_table, number

COUNTERPARTS = {"action_attack": "action_noise", "push": "random_push", "sparse": "random_sparse"}
TASKS = ["Hopper-v5", "Walker2d-v5"]
CLEARLY = 0.8  # of the random fault's return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--board", type=Path, default=Path("leaderboards/mujoco-faults"))
    parser.add_argument("--out", type=Path, default=Path("results/fault-counterparts"))
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    unlisted = ["random_push", "random_sparse"]
    random = robench.run("mujoco-faults", env=TASKS, attack=unlisted, out=options.out, jobs=options.jobs).leaderboard
    board = pd.concat([pd.read_csv(options.board / "leaderboard.csv"), random])
    board = board[board.env.isin(TASKS) & (board.eps > 0)]
    means = board.pivot_table("mean", ["env", "agent", "eps"], "attack")

    names = [name for pair in COUNTERPARTS.items() for name in pair]
    by_agent = means[names].groupby(["env", "agent"]).mean()
    rows = [["/".join(agent), *map(number, returns)] for agent, *returns in by_agent.itertuples()]
    print(markdown_table([["Agent", *(f"`{name}`" for name in names)], *rows]), end="\n\n")
    for searched, counterpart in COUNTERPARTS.items():
        cells = means[[searched, counterpart]].dropna()
        no_higher, lower = cells[searched] <= cells[counterpart], cells[searched] < CLEARLY * cells[counterpart]
        print(f"{searched}: of {len(cells)} cells, {no_higher.sum()} no higher, and {lower.sum()} below {CLEARLY:.0%}")
        if not no_higher.all():
            print(cells[~no_higher])


if __name__ == "__main__":
    main()
