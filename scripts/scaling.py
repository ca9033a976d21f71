"""How the command's time and memory scale with its jobs and episodes. Run it on a quiet machine."""

import os
import subprocess
import sys
import tempfile
import time


def measured(*words: object) -> tuple[float, float]:
    """Seconds, and the peak resident GB of the largest process."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "robench", *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return time.perf_counter() - began, usage.ru_maxrss / 2**20


def run(*words: object) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        return measured("run", "--out", out, *words)


def main() -> None:
    print(f"--help: {min(measured('--help')[0] for _ in range(5)):.2f} s")
    attacks = [f"--attack={name}" for name in ("critic", "action", "sarsa", "sarsa_action")]
    one, two = (run("--env", "Hopper-v5", "--episodes", 20, *attacks, "--jobs", jobs)[0] for jobs in (1, 2))
    print(f"the Hopper zoo under four attacks: {one:.0f} s with one job, and {one / two:.2f} times as fast with two")
    cell = "--agent", "Hopper-v5/plain", "--attack", "critic", "--eps", 0.075, "--jobs", 1
    few, many = (run(*cell, "--episodes", episodes) for episodes in (50, 500))
    print(f"500 episodes against 50: {many[0] / few[0]:.1f} times the time, {many[1] / few[1]:.2f} times the memory")
    print(f"the largest process took {many[1]:.2f} GB")


if __name__ == "__main__":
    main()
