"""Whether a run may write into a folder: it replaces only the files that an earlier training run left there."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import safetensors

from robench import zoo
from robench.errors import InputError
from robench.specs.base import read_toml, validate
from robench.specs.card import CARD, Training, read_card
from robench.specs.recipe import RECIPE, Recipe

METRICS, CURVE, TENSORBOARD = "metrics.csv", "learning_curve.png", "tensorboard"


def require_same_recipe(recipe: Recipe, stored: Mapping[str, object], source: Path) -> None:
    old, new = validate(type(recipe), stored, source).plain(), recipe.plain()
    if changed := sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
        raise InputError(
            f"{source}: belongs to a run with other settings ({', '.join(changed)}); repeat them to resume, "
            "or choose another --out (`pretrained` goes on from this run's agent)"
        )


def require_free_for(recipe: Recipe, folder: Path) -> None:
    """Refuse to begin in a folder that holds another recipe, or an agent without one."""
    if (folder / RECIPE).exists():
        require_same_recipe(recipe, read_toml(folder / RECIPE), folder / RECIPE)
    elif (folder / CARD).exists() or (folder / zoo.WEIGHTS).exists():
        raise InputError(f"{folder}: holds another agent; choose another --out")


def require_no_foreign_files(recipe: Recipe, folder: Path) -> None:
    """Refuse a folder in which a file has the name of one of the run's own, but another origin.

    A recipe in the folder proves nothing, since users train into the folder that holds theirs.
    """
    training = _training_of(folder)
    ours = {
        CARD: training is not None,
        zoo.WEIGHTS: training is not None or _has_format_version(folder / zoo.WEIGHTS),
        METRICS: _starts_with(folder / METRICS, b"step,seconds,return,"),
        CURVE: holds_finished_agent(recipe, folder),  # it is drawn when a run ends
        TENSORBOARD: (folder / TENSORBOARD).is_dir(),  # a run only adds files to it
    }
    for name, is_ours in ours.items():
        if not is_ours and (folder / name).exists():
            raise foreign(folder / name)


def holds_finished_agent(recipe: Recipe, folder: Path) -> bool:
    training = _training_of(folder)
    return training is not None and training.steps >= recipe.steps


def foreign(path: Path) -> InputError:
    return InputError(f"{path}: no training run wrote this file; move it away, or choose another --out")


def set_aside(path: Path) -> Path:
    """Rename a damaged file, to a name that is free."""
    names = (path.with_name(f"{path.stem}.damaged-{number}{path.suffix}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _training_of(folder: Path) -> Training | None:
    try:
        return read_card(folder).training
    except InputError:
        return None


def _has_format_version(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, framework="pt") as stream:
            return "format_version" in (stream.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def _starts_with(path: Path, start: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(start)) == start
