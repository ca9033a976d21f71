"""How release 0.1.0 (commit 8f15e99) wrote this folder. Run it here, with that commit on the PYTHONPATH.

Never run it with a later robench: these files stand for what users have on their disks.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import robench
from robench.training.loop import Session


def train_until_the_first_checkpoint(trainer):
    write = Session._checkpoint

    def write_and_stop(session):
        write(session)
        raise KeyboardInterrupt

    with patch.object(Session, "_checkpoint", write_and_stop), suppress(KeyboardInterrupt):
        robench.train(f"{trainer}.toml", out=f"interrupted/{trainer}")


with tempfile.TemporaryDirectory() as cache:
    os.environ["ROBENCH_CACHE"] = cache
    for trainer in ("ddpg", "dqn", "trpo"):
        robench.train(f"{trainer}.toml", out=f"agents/{trainer}")
        train_until_the_first_checkpoint(trainer)
    robench.run("suite.toml", agent=["agents/ddpg", "agents/dqn"], jobs=1, out="run")
    robench.run("poison.toml", jobs=1, out="poison-run")

for pattern in ("*/.jobs", "*/*/tensorboard"):
    for folder in Path().glob(pattern):
        shutil.rmtree(folder)
for pattern in ("**/*.png", "*/report.html", "**/.lock", "agents/*/checkpoint.npz"):
    for path in Path().glob(pattern):
        path.unlink()
