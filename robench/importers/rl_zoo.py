"""The RL Baselines3 Zoo's layout: `<Env>_1/<Env>.zip`, with its settings and statistics in `<Env>_1/<Env>/`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from robench.errors import InputError, describe
from robench.specs.task import Wrapper
from robench.storage import files

CONFIG, ARGUMENTS, STATISTICS = "config.yml", "args.yml", "vecnormalize.pkl"
WRAPPERS = {"TimeFeatureWrapper": Wrapper(kind="time_feature"), "AtariWrapper": Wrapper(kind="sb3_atari")}


@dataclass(frozen=True)
class Settings:
    """`normalised` is None when nothing tells. `foreign` names the wrappers that robench cannot rebuild."""

    source: Path | None = None
    normalised: bool | None = None
    rewards_only: bool = False
    statistics: Path | None = None
    wrappers: tuple[Wrapper, ...] = ()
    foreign: tuple[str, ...] = ()
    frames: int = 1
    env_args: dict[str, Any] = field(default_factory=dict)


class _DataLoader(yaml.SafeLoader):
    """Reads Python's tags as the plain data under them."""


def _untagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if not isinstance(node, yaml.SequenceNode):
        return tag.removeprefix("name:")
    items = loader.construct_sequence(node, deep=True)
    return dict(*items) if tag.endswith("collections.OrderedDict") else items


_DataLoader.add_multi_constructor("tag:yaml.org,2002:python/", _untagged)


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(files.read_text(path, limit=1 << 20), _DataLoader)
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML ({describe(error):.160}); restore the file") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected the settings that the RL Zoo saved with the agent; restore the file")
    return content


def model_in(folder: Path) -> Path | None:
    """The final model of an experiment's folder."""
    models = [path for path in sorted(folder.glob("*.zip")) if path.with_suffix("").is_dir()]
    return models[0] if len(models) == 1 else None


def _settings_folder(model: Path) -> Path | None:
    experiment = model.resolve().parent
    names = (
        model.stem,
        re.sub(r"_\d+(_[\w-]+)?$", "", experiment.name),
        *(p.stem for p in [model_in(experiment)] if p),
    )
    folders = (model.parent / name for name in names)
    return next((f for f in folders if (f / CONFIG).is_file() or (f / STATISTICS).is_file()), None)


def find(model: Path, config: Path | None) -> Settings:
    """The settings in `config`, or else in the folder that belongs to `model`."""
    folder = config.parent if config else _settings_folder(model)
    if folder is None:
        return Settings()
    config = config or folder / CONFIG
    statistics = folder / STATISTICS if (folder / STATISTICS).is_file() else None
    if statistics and not config.exists():
        return Settings(statistics=statistics)
    content = _read(config)
    normalize = content.get("normalize", False)  # true, a table, or a table's Python source as text
    rewards_only = bool(re.search(r"norm_obs\W+False", str(normalize)))
    normalised = bool(normalize) and not rewards_only
    listed = [w for key in ("env_wrapper", "vec_env_wrapper") for w in _as_list(content.get(key))]
    known = [WRAPPERS.get(w.rpartition(".")[2]) if isinstance(w, str) else None for w in listed]
    frames = content.get("frame_stack") or 1
    if not isinstance(frames, int) or not 1 <= frames <= 64:
        raise InputError(f"{config}: frame_stack is {frames!r}; it must be a whole number from 1 to 64")
    arguments = _read(folder / ARGUMENTS) if (folder / ARGUMENTS).is_file() else {}
    env_args = arguments.get("env_kwargs") or content.get("env_kwargs")
    return Settings(
        source=config,
        normalised=normalised,
        rewards_only=rewards_only,
        statistics=statistics if normalised else None,
        wrappers=tuple(wrapper for wrapper in known if wrapper),
        foreign=tuple(str(w) for w, wrapper in zip(listed, known, strict=True) if wrapper is None),
        frames=frames,
        env_args=env_args if isinstance(env_args, dict) else {},
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
