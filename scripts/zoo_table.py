"""The zoo at each task's published eps over 50 episodes, as the Markdown table of docs/results.md."""

import argparse
from pathlib import Path

import robench
from robench.reporting import tables, text
from robench.specs.suite import DEFAULT_SUITE, load_suite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("results/zoo-table"))
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    print("| Task, eps | Agent | Clean | Worst case | By | Certified l2 | Attained l2 |\n" + "|---" * 7 + "|")
    for task in load_suite(DEFAULT_SUITE).tasks:
        if options.envs and task.env not in options.envs:
            continue
        run = robench.run(env=task.env, eps=task.eps, episodes=50, jobs=options.jobs, out=options.out / task.env).run
        for agent in tables.standings(run)[task.env]:
            clean, worst = agent.curve.values()
            certificate = tables.tightest(run, agent.entry, task.eps)
            assert certificate is not None
            cells = [f"{task.env}, {task.eps}", agent.entry.agent, *map(text.with_interval, (clean, worst)), worst.note]
            cells += map(text.number, (certificate.l2, certificate.attained_l2))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
