"""Peak memory of the largest jobs, each in a process of its own."""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import robench
from robench.training.loop import Session
from robench.training.registry import TRAINERS, load_recipe


def full_buffer(name: str, step: int, folder: Path) -> None:
    """Some training with a full buffer, through a checkpoint and a resume."""
    recipe, _ = load_recipe(name, {"steps": step + 100, "eval_episodes": 1, "card_episodes": 1})
    for _ in ("train", "resume"):
        trainer = TRAINERS[recipe.trainer](recipe, torch.device("cpu"), None)
        for key, column in trainer.replay.columns.items():  # every page is touched, as it would be by then
            column.fill({"ended": 0, "ages": 100}.get(key, 1))
        trainer.step = trainer.replay.added = step
        Session(trainer, recipe, folder, "").run()
        del trainer, column


CASES: dict[str, Callable[[Path], object]] = {
    "SA-DDPG on Ant, a million-step buffer": partial(full_buffer, "Ant-v5/paper-convex", 1_500_000),
    "DQN on Pong, a 200,000-step buffer": partial(full_buffer, "PongNoFrameskip-v4/paper-plain", 200_000),
    "certifying 10,000 Pong frames": lambda _: robench.certify(
        "PongNoFrameskip-v4/convex", "1/255", suite="atari-linf", budget="paper", states=10_000
    ),
    "TRPO with Sever on Ant, a batch of 25,000": lambda folder: robench.train(
        "Hopper-v5/paper-sever",
        out=folder,
        changes={"env": "Ant-v5", "steps": 25_000, "eval_episodes": 1, "card_episodes": 1},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", type=int, choices=range(len(CASES)))
    if (index := parser.parse_args().case) is None:
        for index in range(len(CASES)):
            subprocess.run([sys.executable, __file__, str(index)], check=True)
        return
    title, case = list(CASES.items())[index]
    with tempfile.TemporaryDirectory() as folder:
        case(Path(folder))
    print(f"{title}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
