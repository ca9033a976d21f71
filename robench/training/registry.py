"""From a recipe file to a trained agent."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from robench import plugins, zoo
from robench.envs import profiler
from robench.errors import InputError, unknown
from robench.nn import compute
from robench.progress import warn
from robench.specs.base import overlay, read_toml, validate
from robench.specs.card import zoo_folders
from robench.specs.recipe import RECIPE, Recipe, builtin_recipes
from robench.storage import files
from robench.training import stored_recipes
from robench.training.ddpg import DDPG
from robench.training.dqn import DQN
from robench.training.loop import Session
from robench.training.ppo import PPO
from robench.training.trainer import Trainer
from robench.training.trpo import TRPO

TRAINERS: dict[str, Any] = {"sa-ddpg": DDPG, "sa-dqn": DQN, "trpo": TRPO, "ppo": PPO}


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


def _trainer_type(name: object, source: object) -> Any:
    """A built-in trainer by its name, or a user's own by `package.module:Class`."""
    if name is None:
        raise InputError(f"{source}: the key 'trainer' is missing; add it, as one of: {', '.join(sorted(TRAINERS))}")
    if not plugins.is_reference(str(name)):
        if str(name) not in TRAINERS:
            raise InputError(f"{source}: {unknown('trainer', name, TRAINERS)}, or give package.module:Class")
        return TRAINERS[str(name)]
    found = plugins.resolve(str(name))
    recipe_type = getattr(found, "recipe_type", None)
    if not (isinstance(recipe_type, type) and issubclass(recipe_type, Recipe)):
        raise InputError(f"{source}: {name} needs a recipe_type, which is robench.specs.recipe.Recipe or a subclass")
    methods = [method for method, member in vars(Trainer).items() if callable(member) and not method.startswith("_")]
    if missing := [method for method in methods if not hasattr(found, method)]:
        raise InputError(f"{source}: {name} lacks {', '.join(missing)}; see robench.training.trainer.Trainer")
    return found


def load_recipe(name: files.StrPath, changes: Mapping[str, Any]) -> tuple[Recipe, Path]:
    """A recipe and its file, from a path or a zoo name, with `changes` by dotted key laid over it."""
    path = _find_recipe(name)
    content = read_toml(path)
    stored_recipes.check(path, content, changes)
    for key, value in changes.items():
        content = overlay(content, _nested(key, value))
    source = f"{path} with --set" if changes else path
    return validate(_trainer_type(content.get("trainer"), source).recipe_type, content, source), path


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
            raise InputError(
                f"{path}: pretrained = {recipe.pretrained!r} is no agent; give its folder or zoo name, "
                "and put a checkpoint into a folder with `robench import`"
            )
        if folder.resolve() == out.resolve():
            raise InputError(f"{out}: holds the pretrained agent, which training would replace; choose another --out")
        pretrained = zoo.load(folder)
        recipe = recipe.model_copy(update={"pretrained": _seen_from(out, folder)})
    if getattr(recipe, "warmup_steps", 0) > recipe.steps:
        warn(f"{path}: the run ends within its warmup_steps, so nothing is learned")
    trainer_type = _trainer_type(recipe.trainer, path)
    with compute.one_thread():
        try:
            trainer = trainer_type(recipe, target, pretrained)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        with closing(trainer), files.exclusive(out), profiler.switched_off():
            Session(trainer, recipe, out, pretrained.fingerprint() if pretrained else "").run()
    return zoo.load(out)
