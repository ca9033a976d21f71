"""How much CPU a run takes, beside the MuJoCo physics in it.

    python scripts/physics_ratio.py [--out DIR] [--suite NAME] [--agent NAME ...] [--attack NAME ...] [--eps X ...]

For a robot's search: --suite robots --agent g1 --attack error --eps 1

It runs the main job, or a part of it, in this process, and times every call of MuJoCo's stepping functions. Both
times come from the one run, so the ratio holds on a busy machine too. The timer's own cost is taken off both. Finished
jobs in --out are not done again.
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import mujoco

import robench
from robench.reporting.text import columns
from robench.runner.execution.jobs import Job
from robench.runner.execution.workers import Workers

ALL = "the whole run"
cpu, physics = Counter[str](), Counter[str]()  # in nanoseconds
calls = Counter[str]()


def as_physics(function: Callable[..., None]) -> Callable[..., None]:
    def timed(*arguments: Any, **options: Any) -> None:
        began = time.thread_time_ns()
        function(*arguments, **options)
        physics[ALL] += time.thread_time_ns() - began
        calls[ALL] += 1

    return timed


def cost_of_the_timer(repeats: int = 200_000) -> tuple[float, float]:
    """Time calls that do nothing. Give the CPU of one, and the part of it that counts as physics."""
    nothing = as_physics(lambda: None)
    began = time.process_time_ns()
    for _ in range(repeats):
        nothing()
    return (time.process_time_ns() - began) / calls.pop(ALL), physics.pop(ALL) / repeats


def by_kind_of_job(start: Callable[[Workers, Job], None]) -> Callable[[Workers, Job], None]:
    def timed(workers: Workers, job: Job) -> None:
        kind = re.split(r"[, ]+", job.title)[1]
        began, physics_before, calls_before = time.process_time_ns(), physics[ALL], calls[ALL]
        start(workers, job)
        cpu[kind] += time.process_time_ns() - began
        physics[kind] += physics[ALL] - physics_before
        calls[kind] += calls[ALL] - calls_before

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out")
    parser.add_argument("--suite", default="mujoco-linf")
    parser.add_argument("--budget", default="standard")
    parser.add_argument("--attack", action="append")
    parser.add_argument("--agent", action="append")
    parser.add_argument("--eps", action="append")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    timer_cpu, timer_physics = cost_of_the_timer()
    mujoco.mj_step, mujoco.mj_rnePostConstraint = map(as_physics, (mujoco.mj_step, mujoco.mj_rnePostConstraint))
    Workers.start = by_kind_of_job(Workers.start)  # type: ignore[method-assign, assignment]
    with tempfile.TemporaryDirectory() as scratch:
        options.out = options.out or scratch
        print(robench.run(**vars(options), jobs=1))
    cpu[ALL] = time.process_time_ns()
    for kind, count in calls.items():
        cpu[kind] -= round(count * timer_cpu)
        physics[kind] -= round(count * timer_physics)
    rows = [
        [kind, f"{spent / 1e9:.0f}", f"{physics[kind] / 1e9:.0f}", f"{spent / physics[kind]:.2f}"]
        for kind, spent in cpu.most_common()
        if physics[kind]
    ]
    print("\n" + columns([["work", "CPU seconds", "of which physics", "ratio"], *rows]))


if __name__ == "__main__":
    main()
