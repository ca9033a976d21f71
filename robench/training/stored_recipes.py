"""Whether a recipe that came in an agent's folder may be followed. It can name a task, a trainer and their parts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robench.envs import stored_tasks
from robench.specs.card import CARD
from robench.specs.task import Task
from robench.storage import stored_names
from robench.storage.stored_names import Kind
from robench.training.ppo.parts import Adversary, Regulariser

TRAINER = Kind("a class", object)
PARTS = {
    "regulariser": Kind("a subclass of robench.training.ppo.Regulariser", Regulariser),
    "adversary": Kind("a subclass of robench.training.ppo.Adversary", Adversary),
}


def check(path: Path, content: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Refuse what the recipe at `path` names, unless it is the user's own code or one of their `changes`."""
    folder = path.parent
    if not (folder / CARD).is_file():  # the recipe is the user's choice
        return
    if "trainer" not in changes:
        stored_names.check(str(content.get("trainer")), TRAINER, folder, "--set trainer=NAME")
    for table in ("env_args", "training_env_args"):
        task = Task(env=str(content.get("env")), args=_table(content, table))
        given = {key: value for key, value in task.args.items() if table in changes or f"{table}.{key}" in changes}
        stored_tasks.check(task, folder, "env" in changes, given, flag="--set env=")
    for part, kind in PARTS.items():
        key = f"robust.{part}.name"
        if key not in changes and f"robust.{part}" not in changes:
            name = _table(_table(content, "robust"), part).get("name")
            stored_names.check(str(name), kind, folder, f"--set {key}=NAME")


def _table(content: Mapping[str, Any], key: str) -> dict[str, Any]:
    """A value of another type is refused later, when the recipe is validated."""
    value = content.get(key)
    return value if isinstance(value, dict) else {}
