"""From a recipe file to a trained agent."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from robench import zoo
from robench.errors import InputError, unknown
from robench.nn import compute
from robench.progress import warn
from robench.specs.base import overlay, read_toml, validate
from robench.specs.card import zoo_folders
from robench.specs.recipe import RECIPE, Recipe, builtin_recipes
from robench.storage import files
from robench.training.ddpg import DDPG
from robench.training.dqn import DQN
from robench.training.loop import Session
from robench.training.trpo import TRPO

TRAINERS: dict[str, Any] = {"sa-ddpg": DDPG, "sa-dqn": DQN, "trpo": TRPO}


def _find_recipe(name: files.StrPath) -> Path:
    path = Path(name) / RECIPE if Path(name).is_dir() else Path(name)
    if path.is_file():
        return path
    if builtin := builtin_recipes().get(str(name)):
        return builtin
    raise InputError(f"unknown recipe {str(name)!r}; give a TOML file, or a name from `robench list recipes`")


def _nested(dotted_key: str, value: Any) -> dict[str, Any]:
    """`a.b = 1` as `{"a": {"b": 1}}`."""
    key, dot, rest = dotted_key.partition(".")
    return {key: _nested(rest, value) if dot else value}


def load_recipe(name: files.StrPath, changes: Mapping[str, Any]) -> tuple[Recipe, Path]:
    """A recipe and its file, from a path or a zoo name, with `changes` by dotted key laid over it."""
    path = _find_recipe(name)
    content = read_toml(path)
    for key, value in changes.items():
        content = overlay(content, _nested(key, value))
    if str(content.get("trainer")) not in TRAINERS:
        raise InputError(f"{path}: {unknown('trainer', content.get('trainer'), TRAINERS)}")
    source = f"{path} with --set" if changes else path
    return validate(TRAINERS[content["trainer"]].recipe_type, content, source), path


def _seen_from(out: Path, agent: Path) -> str:
    """How a recipe in `out` names `agent`, so that the stored recipe can be run again."""
    out, agent = out.resolve(), agent.resolve()
    shipped = {folder.resolve(): name for name, folder in zoo_folders().items()}
    if agent in shipped and agent.parent != out.parent:
        return shipped[agent]
    return Path(os.path.relpath(agent, out)).as_posix()


def train(name: files.StrPath, out: Path, changes: Mapping[str, Any], device: str) -> zoo.Agent:
    """Train into `out`, or go on from the checkpoint there."""
    recipe, path = load_recipe(name, changes)
    target, pretrained = compute.find_device(device), None
    if recipe.pretrained:
        folder = zoo.locate(recipe.pretrained, Path() if "pretrained" in changes else path.parent)
        if folder is None:
            raise InputError(f"{path}: pretrained = {recipe.pretrained!r} is no agent; give its folder or zoo name")
        if folder.resolve() == out.resolve():
            raise InputError(f"{out}: holds the pretrained agent, which training would replace; choose another --out")
        pretrained = zoo.load(folder)
        recipe = recipe.model_copy(update={"pretrained": _seen_from(out, folder)})
    if getattr(recipe, "warmup_steps", 0) > recipe.steps:
        warn(f"{path}: the run ends within its warmup_steps, so nothing is learned")
    with compute.one_thread():
        try:
            trainer = TRAINERS[recipe.trainer](recipe, target, pretrained)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        with closing(trainer), files.exclusive(out):
            Session(trainer, recipe, out, pretrained.fingerprint() if pretrained else "").run()
    return zoo.load(out)
