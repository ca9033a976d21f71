"""Check robench's attacks against reference returns of the agents released with the SA-MDP paper.

    python scripts/released_agents.py RELEASE REFERENCE.csv

RELEASE is that code's folder, with `config/` and `models/`. The CSV has the columns env, family, eps, attack,
v4_mean and v4_std, from 50 episodes on the v4 tasks.
"""

import argparse
import math
from pathlib import Path

import pandas as pd
from release import imported

import robench

EPISODES = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--out", type=Path, default=Path("results/released"))
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    reference, matches = pd.read_csv(options.reference), 0
    for (env, family, eps), rows in reference.groupby(["env", "family", "eps"]):
        agent = imported(options.release, env, family, options.out)
        run = robench.run(
            agent=agent,
            attack=sorted(set(rows.attack) - {"none"}),
            eps=eps,
            episodes=EPISODES,
            jobs=options.jobs,
            out=options.out / env / family,
        )
        board = run.leaderboard.set_index("attack")
        for row in rows.itertuples():
            mean, std = board["mean"][row.attack], board["std"][row.attack]
            matches += (close := abs(mean - row.v4_mean) <= 3 * math.hypot(std, row.v4_std) / math.sqrt(EPISODES))
            print(
                f"{env} {family} {row.attack}: {mean:.5g}, reference {row.v4_mean:g}{'' if close else ' MISS'}",
                flush=True,
            )
    print(f"{matches} of {len(reference)} cells lie within three standard errors of the difference")

    agent = options.out / "agents/Hopper/vanilla"
    print("Vanilla Hopper under `sarsa`, with a critic that robench trained:")
    print(
        robench.run(
            agent=agent,
            eps=0.075,
            attack="sarsa",
            own_critics=True,
            episodes=EPISODES,
            jobs=options.jobs,
            out=options.out / "own",
        )
    )


if __name__ == "__main__":
    main()
