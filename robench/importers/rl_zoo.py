"""The settings and statistics that the RL Baselines3 Zoo saves with an agent.

An experiment is `<Env>_1/<Env>.zip`, with them in `<Env>_1/<Env>/`. On Hugging Face they lie beside the zip.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from robench.errors import InputError, describe
from robench.importers.trained import Trained
from robench.specs.task import MAX_FRAMES, Wrapper
from robench.storage import files

CONFIG, ARGUMENTS, STATISTICS = "config.yml", "args.yml", "vecnormalize.pkl"
HUB_ARGUMENTS, HUB_STATISTICS = "env_kwargs.yml", "vec_normalize.pkl"
MAX_ALIASES = 16  # each can double the size of what a YAML file stands for
WRAPPERS = {"TimeFeatureWrapper": Wrapper(kind="time_feature"), "AtariWrapper": Wrapper(kind="sb3_atari")}
# The wrappers' options at the values that robench rebuilds. Rewards are never clipped, and lives never end an episode.
_USUAL_OPTIONS = {
    "test_mode": False,
    "noop_max": 30,
    "frame_skip": 4,
    "screen_size": 84,
    "action_repeat_probability": 0,
}
_ANY_VALUE = ("clip_reward", "terminal_on_life_loss")


@dataclass(frozen=True)
class Settings(Trained):
    """`normalised` says whether observations were, and is None when nothing tells."""

    normalised: bool | None = None
    rewards_only: bool = False
    statistics: Path | None = None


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
        text = files.read_text(path, limit=1 << 20)
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > MAX_ALIASES:
            raise InputError(f"{path}: has more than the limit of {MAX_ALIASES} aliases; write their values out")
        content = yaml.load(text, _DataLoader)
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML ({describe(error):.160}); restore the file") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected the settings that the RL Zoo saved with the agent; restore the file")
    return content


def model_in(folder: Path) -> Path | None:
    """The final model of an experiment's folder, or the one of a Hugging Face repository."""
    zips = [path for path in sorted(folder.glob("*.zip")) if path.name != "train_eval_metrics.zip"]
    models = [path for path in zips if path.with_suffix("").is_dir()] or (zips if (folder / CONFIG).is_file() else [])
    return models[0] if len(models) == 1 else None


def _settings_folder(model: Path) -> Path | None:
    experiment = model.resolve().parent
    names = (
        model.stem,
        re.sub(r"_\d+(_[\w-]+)?$", "", experiment.name),
        *(final.stem for final in [model_in(experiment)] if final),
    )
    for folder in (model.parent / name for name in names):
        if (folder / CONFIG).is_file() or (folder / STATISTICS).is_file():
            return folder
    # Any project may have a config.yml, so one beside the zip counts only with another of the Zoo's files.
    others = (ARGUMENTS, HUB_ARGUMENTS, HUB_STATISTICS)
    on_hub = (model.parent / CONFIG).is_file() and any((model.parent / name).is_file() for name in others)
    return model.parent if on_hub else None


def _statistics_of(model: Path, folder: Path | None) -> Path | None:
    """A checkpoint from the middle of training may have its own, which CheckpointCallback saves beside it."""
    paths = [folder / name for name in (STATISTICS, HUB_STATISTICS)] if folder else []
    if checkpoint := re.fullmatch(r"(.*)_(\d+_steps)", model.stem):
        paths.insert(0, model.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl"))
    return next((path for path in paths if path.is_file()), None)


def find(model: Path, config: Path | None) -> Settings:
    """The settings in `config`, or else in the folder that belongs to `model`."""
    folder = config.parent if config else _settings_folder(model)
    statistics = _statistics_of(model, folder)
    if folder is None or not (config or (folder / CONFIG).exists()):
        return Settings(statistics=statistics)
    content = _read(config := config or folder / CONFIG)
    if any(isinstance(value, dict) and value.keys() & {"policy", "n_timesteps"} for value in content.values()):
        raise InputError(f"{config}: lists settings for each task; give the {CONFIG} that was saved with the agent")
    normalize = content.get("normalize", False)  # true, a table, or a table's Python source as text
    rewards_only = bool(re.search(r"norm_obs\W+False", str(normalize)))
    normalised = bool(normalize) and not rewards_only
    listed = [_wrapper(entry) for key in ("env_wrapper", "vec_env_wrapper") for entry in _as_list(content.get(key))]
    frames = content.get("frame_stack") or 1
    if not isinstance(frames, int) or not 1 <= frames <= MAX_FRAMES:
        raise InputError(f"{config}: frame_stack is {frames!r}; it must be a whole number from 1 to {MAX_FRAMES}")
    arguments, on_hub = (_read(path) if path.is_file() else {} for path in (folder / ARGUMENTS, folder / HUB_ARGUMENTS))
    env = arguments.get("env") or (folder.name if re.fullmatch(r"[A-Z]\w*-v\d+", folder.name) else None)
    return Settings(
        source=config,
        env=env if isinstance(env, str) else None,
        env_args=task_arguments(on_hub)
        | task_arguments(content.get("env_kwargs"))
        | task_arguments(arguments.get("env_kwargs")),
        wrappers=tuple(wrapper for wrapper in listed if isinstance(wrapper, Wrapper)),
        foreign=tuple(wrapper for wrapper in listed if isinstance(wrapper, str)),
        frames=frames,
        normalised=normalised,
        rewards_only=rewards_only,
        statistics=statistics if normalised else None,
    )


def task_arguments(stored: Any) -> dict[str, Any]:
    """Those that matter to the task: how it is drawn does not."""
    return {key: value for key, value in stored.items() if key != "render_mode"} if isinstance(stored, dict) else {}


def _wrapper(entry: Any) -> Wrapper | str:
    """A config's entry is a class's path, or a table from that to its options. One that is not known stays text."""
    path, options = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, None)
    known, options = WRAPPERS.get(str(path).rpartition(".")[2]), options or {}
    if known is None or not isinstance(options, dict):
        return str(path)
    if any(key not in _ANY_VALUE and _USUAL_OPTIONS.get(key) != value for key, value in options.items()):
        return str(path)
    return known if options.get("terminal_on_life_loss", True) else known.model_copy(update={"ignores_lives": True})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
