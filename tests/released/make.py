"""How release 0.1.0 (commit 8f15e99) wrote this folder. Run it here, with that commit on the PYTHONPATH.

Never run it with a later robench: these files stand for what users have on their disks.
"""

import inspect
import json
import os
import pkgutil
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import typer

import robench
from robench import attacks, cli, networks, threats
from robench.training.loop import Session, Trainer


def train_until_the_first_checkpoint(trainer):
    write = Session._checkpoint

    def write_and_stop(session):
        write(session)
        raise KeyboardInterrupt

    with patch.object(Session, "_checkpoint", write_and_stop), suppress(KeyboardInterrupt):
        robench.train(f"{trainer}.toml", out=f"interrupted/{trainer}")


def surface():
    """The public modules, functions with their arguments, classes with their members, and commands with their flags."""
    exported = {
        f"{module.__name__}:{name}": getattr(module, name) for module in (robench, attacks) for name in module.__all__
    }
    exported |= {"robench.networks:Normalise": networks.Normalise, "robench.threats:Box": threats.Box}
    exported |= {"robench.training.loop:Trainer": Trainer}
    return {
        "modules": [module.name for module in pkgutil.walk_packages(robench.__path__, "robench.")],
        "names": {name: {"arguments": arguments(thing), "members": members(thing)} for name, thing in exported.items()},
        "commands": {
            name: [flag for option in command.params for flag in option.opts if flag.startswith("-")]
            for name, command in typer.main.get_command(cli.app).commands.items()
        },
    }


def arguments(thing):
    try:
        return {name: given.kind.name for name, given in inspect.signature(thing).parameters.items()}
    except (TypeError, ValueError):
        return {}


def members(thing):
    own = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("robench")]
    names = {name for base in own for name in (*vars(base), *vars(base).get("__annotations__", ()))}
    return {name: list(arguments(getattr(thing, name, None))) for name in sorted(names) if not name.startswith("_")}


Path("surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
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
