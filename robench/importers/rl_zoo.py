"""The settings and statistics that the RL Baselines3 Zoo saves with an agent.

An experiment is `<Env>_1/<Env>.zip`, with them in `<Env>_1/<Env>/`. On Hugging Face they lie beside the zip.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from robench.errors import InputError, describe
from robench.importers.trained import Foreign, Trained
from robench.specs.base import validate
from robench.specs.task import MAX_FRAMES, Wrapper
from robench.storage import files

CONFIG, ARGUMENTS, STATISTICS = "config.yml", "args.yml", "vecnormalize.pkl"
HUB_ARGUMENTS, HUB_STATISTICS = "env_kwargs.yml", "vec_normalize.pkl"
MAX_ALIASES = 16  # each can double the size of what a YAML file stands for
ATARI_DEFAULTS = {"frame_skip": 4, "noop_max": 30, "screen_size": 84}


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
    entries = [_entry(entry) for key in ("env_wrapper", "vec_env_wrapper") for entry in _as_list(content.get(key))]
    limits = []
    while entries and (limit := _time_limit(entries[0])):  # one around another wrapper may count other steps
        limits.append(limit)
        del entries[0]
    listed = [rebuilt(entry, config) for entry in entries]
    frames = content.get("frame_stack") or 1
    if not isinstance(frames, int) or not 1 <= frames <= MAX_FRAMES:
        raise InputError(f"{config}: frame_stack is {frames!r}; it must be a whole number from 1 to {MAX_FRAMES}")
    arguments, on_hub = (_read(path) if path.is_file() else {} for path in (folder / ARGUMENTS, folder / HUB_ARGUMENTS))
    env = arguments.get("env") or (folder.name if re.fullmatch(r"[A-Z]\w*-v\d+", folder.name) else None)
    env_args: dict[str, Any] = {}
    for stored in (on_hub, content.get("env_kwargs") or {}, arguments.get("env_kwargs") or {}):
        if not isinstance(stored, dict):
            raise InputError(f"{config}: env_kwargs is {stored!r:.80}; write it as a table of the task's arguments")
        env_args |= task_arguments(stored)
    if len(limits) > 1 and Wrapper(kind="time_feature") in listed:  # which reads the nearest, not the shortest
        listed.append(Foreign("TimeLimit", {"max_episode_steps": min(limits)}))
    return Settings(
        source=config,
        env=env if isinstance(env, str) else None,
        env_args=env_args,
        wrappers=tuple(wrapper for wrapper in listed if isinstance(wrapper, Wrapper)),
        foreign=tuple(wrapper for wrapper in listed if isinstance(wrapper, Foreign)),
        time_limit=min(limits, default=None),
        frames=frames,
        normalised=normalised,
        rewards_only=rewards_only,
        statistics=statistics if normalised else None,
    )


def task_arguments(stored: dict[str, Any]) -> dict[str, Any]:
    """Those that matter to the task: how it is drawn does not."""
    return {key: value for key, value in stored.items() if key != "render_mode"}


def _entry(entry: Any) -> Foreign:
    """Read a config's entry: a class's path, or a table from that to its options."""
    if isinstance(entry, dict) and len(entry) == 1:
        ((path, options),) = entry.items()
        if isinstance(options or {}, dict):
            return Foreign(str(path), options or {})
    return Foreign(str(entry), {})


def _time_limit(entry: Foreign) -> int | None:
    steps = entry.options.get("max_episode_steps")
    is_limit = re.fullmatch(r"gym(nasium)?\.wrappers\.(\w+\.)?TimeLimit", entry.name)
    return steps if is_limit and isinstance(steps, int) and steps > 0 else None


def rebuilt(entry: Foreign, origin: object) -> Wrapper | Foreign:
    """Find robench's wrapper for a class with these options. One that it does not have is returned as it is."""
    kind = entry.name.rpartition(".")[2]
    options = dict(entry.options)
    if kind == "TimeFeatureWrapper" and not options.pop("test_mode", False) and not options:
        return Wrapper(kind="time_feature")
    if kind != "AtariWrapper" or options.pop("action_repeat_probability", 0):
        return entry
    options.pop("clip_reward", None)  # rewards are never clipped, and lives never end an episode
    ignores_lives = not options.pop("terminal_on_life_loss", True)
    if options.keys() - ATARI_DEFAULTS.keys():
        return entry
    unusual = {key: value for key, value in options.items() if value != ATARI_DEFAULTS[key]}
    return validate(Wrapper, {"kind": "sb3_atari", "ignores_lives": ignores_lives or None, **unusual}, origin)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
