"""`load_agent`, `import_agent` and `train`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from robench import importers, zoo
from robench.api.setup import Files, many
from robench.errors import InputError
from robench.policies import Policy
from robench.progress import hidden_deprecations, warn
from robench.specs.base import read_toml
from robench.specs.card import CARD, Card
from robench.storage import files
from robench.storage.files import StrPath
from robench.training import registry


@hidden_deprecations()
def load_agent(path: StrPath, *, vecnormalize: StrPath | None = None) -> Policy:
    """The frozen policy of an agent's folder, a zoo name or a checkpoint. It takes raw observations."""
    return importers.open_policy(path, vecnormalize)


@hidden_deprecations()
def import_agent(
    file: StrPath,
    *,
    env: str,
    out: StrPath,
    env_args: Mapping[str, Any] | None = None,
    config: Files = None,
    vecnormalize: Files = None,
    name: str | None = None,
    method: str | None = None,
) -> Card:
    """Store a Stable-Baselines3 zip or an SA-DDPG checkpoint in `out`. `name` and `method` label its rows."""
    folder = Path(out)
    (context,) = importers.contexts([file], importers.Context(env, env_args or {}), many(config), many(vecnormalize))
    agent = importers.open_agent(file, context)
    if agent.card.policy is None:
        raise InputError(f"{file}: a module of your own cannot be stored without its code; give it as --agent instead")
    imported = (folder / CARD).exists() and read_toml(folder / CARD).get("source")
    if not imported and any((folder / name).exists() for name in (CARD, zoo.WEIGHTS, zoo.RELEASED_SARSA)):
        raise InputError(f"{folder}: holds an agent that was not imported, and would be lost; choose another --out")
    if imported:
        warn(f"{folder}: replacing the agent that was imported there before")
    card = agent.card.model_copy(update={"name": name or folder.resolve().name, "method": method or agent.card.method})
    with files.exclusive(folder):
        zoo.save(replace(agent, card=card), folder)
    return card


@hidden_deprecations()
def train(recipe: StrPath, *, out: StrPath, changes: Mapping[str, Any] | None = None, device: str = "cpu") -> Card:
    """Train an agent, or go on from the checkpoint in `out`. It returns the agent's card, as in `agent.toml`.

    Args:
        recipe: A name from `list_recipes`, or a TOML file.
        out: The agent's folder.
        changes: Settings that replace the recipe's, by dotted key, such as `{"robust.eps.steps": 50_000}`.
        device: The torch device to train on, such as `cuda`.
    """
    return registry.train(recipe, Path(out), changes or {}, device).card
