"""Peak memory of training with a full million-step buffer on the widest task, through a checkpoint and a resume."""

import resource
import tempfile
from pathlib import Path

import torch

from robench.training.ddpg import DDPG
from robench.training.loop import Session
from robench.training.registry import load_recipe


def main() -> None:
    recipe, _ = load_recipe("Ant-v5/paper-convex", {"steps": 1_500_100, "eval_episodes": 1})
    with tempfile.TemporaryDirectory() as folder:
        for _ in ("train", "resume"):
            trainer = DDPG(recipe, torch.device("cpu"), None)  # type: ignore[arg-type]
            for column in trainer.replay.columns.values():
                column.fill(0.5)  # every page is touched, as it would be after a million steps
            trainer.step = trainer.replay.added = 1_500_000
            Session(trainer, recipe, Path(folder), "").run()
            del trainer, column
    print(f"peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
