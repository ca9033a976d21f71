"""A Stable-Baselines3 model that is already loaded. It is read as its zip, and its environment tells the rest."""

import io
from dataclasses import replace
from typing import Any

import gymnasium as gym

from robench import envs
from robench.envs.snapshots import layers
from robench.errors import InputError, describe
from robench.importers import rl_zoo, sb3
from robench.importers.context import StatisticsLike
from robench.importers.sb3_zip import Zip
from robench.importers.trained import Imported
from robench.specs.task import Wrapper

# Wrappers that change nothing which the agent sees or does, or whose effect robench finds by itself.
_WITHOUT_EFFECT = {
    "ActionMasker", "ClipAction", "Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics",
    "RecordVideo", "RescaleAction", "TimeLimit", "VecCheckNan", "VecMonitor", "VecNormalize", "VecTransposeImage",
    "VecVideoRecorder", "FlattenObservation",
}  # fmt: skip
_INSIDE_ATARI_WRAPPER = {
    "NoopResetEnv",
    "MaxAndSkipEnv",
    "EpisodicLifeEnv",
    "FireResetEnv",
    "WarpFrame",
    "ClipRewardEnv",
}


def is_model(source: object) -> bool:
    return hasattr(type(source), "get_vec_normalize_env")


def read(model: Any, origin: str, given: StatisticsLike | None) -> Imported:
    """`given` statistics replace those of the model's own environment."""
    stream = io.BytesIO()
    try:
        model.save(stream)
    except Exception as error:
        raise InputError(f"{origin}: cannot be saved ({describe(error):.160}); give the path of its zip") from None
    statistics = model.get_vec_normalize_env() if given is None else given
    settings = rl_zoo.Settings()
    if model.get_env() is not None:
        settings = replace(_settings(model.get_env(), origin), normalised=False if statistics is None else None)
    return sb3.read(Zip(stream, origin), settings, statistics)


def _settings(vector: Any, origin: str) -> rl_zoo.Settings:
    outer = []
    while "venv" in vars(vector):
        outer.append(vector)
        vector = vector.venv
    frames, wrappers, foreign = 1, [], []
    first = vars(vector).get("envs", [None])[0]  # those in other processes cannot be seen
    inner = [layer for layer in layers(first) if isinstance(layer, gym.Wrapper)] if first else []
    names = {type(layer).__name__ for layer in inner}
    for layer in reversed([*outer, *inner]):
        kind = type(layer).__name__
        if kind == "VecFrameStack":
            frames *= layer.stacked_obs.n_stack
        elif kind == "TimeFeatureWrapper" and not layer._test_mode:
            wrappers.append(rl_zoo.WRAPPERS[kind])
        elif kind == "AtariWrapper":
            wrappers.append(Wrapper(kind="sb3_atari", ignores_lives="EpisodicLifeEnv" not in names or None))
        elif (kind == "MaxAndSkipEnv" and layer._skip != 4) or (
            kind not in _WITHOUT_EFFECT and not ("AtariWrapper" in names and kind in _INSIDE_ATARI_WRAPPER)
        ):
            foreign.append(kind)
    spec = first.unwrapped.spec if first else None
    registered = envs.find_spec(spec.id) if spec else None
    args = {}
    if spec and registered:
        defaults = registered.kwargs  # compared as text, which works for arrays too
        args = {key: value for key, value in spec.kwargs.items() if repr(value) != repr(defaults.get(key))}
        if first.spec and first.spec.max_episode_steps not in (None, registered.max_episode_steps):
            args["max_episode_steps"] = first.spec.max_episode_steps
    return rl_zoo.Settings(
        source=origin if first else None,
        env=spec.id if spec else None,
        env_args=rl_zoo.task_arguments(args),
        wrappers=tuple(wrappers),
        foreign=tuple(foreign),
        frames=frames,
    )
