"""How commit c6bc08c wrote this folder. Run it here, with that commit on the PYTHONPATH. `examples/` is its own.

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
from docstring_parser import google

import robench
from robench.cli.app import app
from robench.training.loop import Session
from scripts import api_reference

# What its pages and examples show beside the entries of docs/api.md.
ONLY_NAMED = ["robench.ascent.Objective", "robench.attacks.ATTACKS", "robench.envs.snapshots.restore"]
TRAINING = [f"robench.training.ppo.{name}" for name in ("Adversary", "Minibatch", "Regulariser", "View")]
TRAINING += ["robench.training.trainer.Trainer"]


def write_arguments(thing):
    return str(inspect.Signature([each.replace(default=each.empty) for each in api_reference._arguments(thing)]))


def write_entry(thing):
    """Note the arguments, attributes and members that the reference shows of a function or a class."""
    entry = {}
    if inspect.isfunction(thing) or "Args:" in (thing.__doc__ or ""):
        entry["arguments"] = write_arguments(thing)
    if inspect.isclass(thing):
        explained = google.parse(thing.__doc__ or "").params
        attributes = [each.arg_name for each in explained if each.args[0] == "attribute"]
        entry["attributes"] = " ".join(attributes if explained else inspect.get_annotations(thing))
        entry["members"] = {name: write_arguments(member) for name, member in api_reference._members(thing)}
    return entry


def write_surface():
    names = " ".join(api_reference.SECTIONS.values()).split() + TRAINING
    entries = {name: write_entry(pkgutil.resolve_name(name)) for name in names}
    commands = {}
    for name, command in typer.main.get_command(app).commands.items():
        flags = [option.opts[0] for option in command.params if not option.hidden]
        commands[name] = " ".join(flag for flag in flags if flag.startswith("-"))
    surface = {"names": entries | {name: {} for name in ONLY_NAMED}, "commands": commands}
    Path("surface.json").write_text(json.dumps(surface, indent=1) + "\n")


def train_until_the_first_checkpoint():
    write = Session._checkpoint

    def write_and_stop(session):
        write(session)
        raise KeyboardInterrupt

    with patch.object(Session, "_checkpoint", write_and_stop), suppress(KeyboardInterrupt):
        robench.train("ppo.toml", out="interrupted")


write_surface()
with tempfile.TemporaryDirectory() as cache:
    os.environ["ROBENCH_CACHE"] = cache
    robench.train("ppo.toml", out="ppo")
    train_until_the_first_checkpoint()
    robench.run("suite.toml", agent="ppo", jobs=1, out="run")
    robench.explain("run", jobs=1)
    robench.run("faults.toml", agent="ppo", jobs=1, out="fault-run")
    robench.tolerance("ppo", suite="faults.toml", attack=["delay", "noise"], max_episodes=8, jobs=1, out="fault-run")

for pattern in ("**/.jobs", "*/tensorboard", "*/.tolerance", "*/explain/.work"):
    for folder in Path().glob(pattern):
        shutil.rmtree(folder)
for pattern in ("**/*.png", "**/*.pdf", "**/*.html", "**/.*lock", "**/.gitignore", "ppo/checkpoint.npz"):
    for path in Path().glob(pattern):
        path.unlink()
