"""Sum up leaderboards/mujoco-faults for docs/results.md.

It prints the share of the clean return that plain DDPG and SA-DDPG keep under each fault. Then it plays the random
counterparts of the searched faults on Hopper and Walker2d, and compares the two.
"""

import argparse
from pathlib import Path
from statistics import fmean

import pandas as pd

import robench
from robench.reporting import tolerances
from robench.reporting.text import markdown_table, number
from robench.storage import records

COUNTERPARTS = {"action_attack": "action_noise", "push": "random_push", "sparse": "random_sparse"}
TASKS = ["Hopper-v5", "Walker2d-v5"]
CLEARLY = 0.8  # of the random fault's return


def shares_kept(folder: Path) -> str:
    """Each is a mean over the fault's levels. A loss of more than was at stake counts as keeping nothing."""
    run = records.load(folder)

    def share(env: str, agent: str, fault: str) -> str:
        record = next(record for record in run.manifest.agents if record.key == (env, agent))
        trials = tolerances.on_grid(run, record, fault).trials
        return f"{100 * fmean(max(trial.kept, 0) for trial in trials):z.0f}"

    envs = [*TASKS, "Ant-v5"]
    rows = [
        [f"`{fault}`", *(" / ".join(share(env, agent, fault) for agent in ("plain", "convex", "sgld")) for env in envs)]
        for fault in run.manifest.agents[0].faults
    ]
    return markdown_table([["Fault", *envs], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--board", type=Path, default=Path("leaderboards/mujoco-faults"))
    parser.add_argument("--out", type=Path, default=Path("results/fault-counterparts"))
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    print(shares_kept(options.board), end="\n\n")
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
