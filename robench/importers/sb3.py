"""Stable-Baselines3 zips, of any release. No code from the file is run, and Stable-Baselines3 does not read it."""

import base64
import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from robench import envs, plugins, zoo
from robench.errors import InputError, describe
from robench.importers import pickles, rl_zoo, sb3_network, vecnormalize
from robench.importers.layers import OWN_CODE
from robench.nn import weights
from robench.nn.networks import Normalise
from robench.policies import Policy
from robench.progress import warn
from robench.specs.card import Card
from robench.specs.task import Task, Wrapper


def is_model(path: Path) -> bool:
    """Whether `path` is meant as a Stable-Baselines3 zip. Torch's own files are zips too, of other entries."""
    try:
        with zipfile.ZipFile(path) as archive:
            return path.suffix == ".zip" or "data" in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return path.suffix == ".zip"


class Model:
    """A zip with the settings and statistics that belong to it."""

    def __init__(self, path: Path, config: Path | None = None, statistics: Path | None = None) -> None:
        self.path = path
        self.data, tensors = _entries(path)
        self.settings = rl_zoo.find(path, config)
        self._refuse_other_kinds(tensors)
        self.fill: tuple[float, ...] | None = None
        try:
            self.layout = _layout(self.data)
            normaliser = self._normaliser(statistics or self.settings.statistics, sb3_network.is_on_policy(tensors))
            self.policy: Policy = sb3_network.build(tensors, self.layout, normaliser).eval().requires_grad_(False)
            if self.policy(torch.zeros(1, *self.layout.shape)).shape != (1, self.layout.actions):
                raise ValueError("its weights do not fit its action space")
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            cause = str(error) if type(error) is ValueError else describe(error)
            raise InputError(f"{path}: cannot rebuild this policy: {cause:.200}; {OWN_CODE}") from None

    def _refuse_other_kinds(self, tensors: weights.Tensors) -> None:
        kind = self.data.get("policy_class")
        module = str(kind.get("__module__", "")) if isinstance(kind, dict) else ""
        if "maskable" in module:
            raise InputError(f"{self.path}: a MaskablePPO policy, whose masks robench cannot rebuild; {OWN_CODE}")
        if module and not module.startswith(("stable_baselines3.", "sb3_contrib.")):
            raise InputError(f"{self.path}: its policy class is defined in {module:.60}, not in the zip; {OWN_CODE}")

    def _normaliser(self, statistics: Path | None, on_policy: bool) -> list[nn.Module]:
        if statistics is None:
            normalised = self.settings.normalised
            was_wrapped = on_policy and self.data.get("_last_original_obs") is not None
            if normalised or (was_wrapped and not self.settings.rewards_only):
                raise InputError(
                    f"{self.path}: trained under VecNormalize, and its statistics are missing; "
                    "give --vecnormalize FILE, the file that VecNormalize.save wrote"
                )
            if normalised is None and not on_policy:
                warn(
                    f"{self.path}: this kind of zip does not tell if VecNormalize was used; if so, give --vecnormalize"
                )
            return []
        if (layers := vecnormalize.read(statistics)) is None:
            return []
        (normalise, clip), shape, frames = layers, self.layout.shape, self.settings.frames
        if frames > 1 and len(shape) == 1 and (len(normalise.mean) * frames,) == shape:
            # The Zoo stacks frames after normalising them, so its empty frames are zero in normalised units.
            self.fill = tuple(normalise.mean.tolist())
            normalise = Normalise(normalise.mean.repeat(frames), normalise.std.repeat(frames))
        if normalise.mean.shape != shape:
            raise InputError(
                f"{statistics}: statistics of shape {tuple(normalise.mean.shape)} for an agent with observations "
                f"of shape {shape}; {vecnormalize.FIX}"
            )
        return [normalise, clip]

    def agent(self, task: Task, name: str, factory: envs.EnvFactory | None = None) -> zoo.Agent:
        """The agent on `task`, under the wrappers that it was trained with."""
        card = Card(
            name=name,
            method=self._algorithm(),
            task=self._wrapped(task, factory),
            policy=zoo.architecture(self.policy),
            source={"format": "stable-baselines3", "file": self.path.name},
        )
        return zoo.Agent(card, self.policy, str(self.path), env_factory=factory)

    def _wrapped(self, task: Task, factory: envs.EnvFactory | None) -> Task:
        settings, own_env = self.settings, factory is not None or plugins.is_reference(task.env)
        if settings.foreign and not own_env:
            raise InputError(
                f"{settings.source}: trained under {settings.foreign[0]:.120}, which robench cannot rebuild; "
                "give --env package.module:factory, a function that makes the task with all its wrappers"
            )
        if not own_env:
            task = Task(env=task.env, args=settings.env_args | task.args)
        with envs.make(task, factory) as env:
            shape = env.observation_space.shape or ()
        if shape == self.layout.shape and (own_env or not settings.wrappers):
            return task
        wrappers, frames = list(settings.wrappers), settings.frames
        if envs.is_atari(task.env) and settings.source is None and self.layout.shape[1:] == (84, 84):
            wrappers, frames = [Wrapper(kind="sb3_atari")], self.layout.shape[0]  # as make_atari_env does it
        if len(shape) == 3 and shape[2] < shape[0]:
            wrappers.append(Wrapper(kind="channels_first"))
        if frames > 1:
            wrappers.append(Wrapper(kind="frame_stack", frames=frames, fill=self.fill))
        return task.model_copy(update={"wrappers": tuple(wrappers)})

    def _algorithm(self) -> str:
        """The zip does not name its algorithm, but each has a setting of its own."""
        signs = {
            "cg_damping": "trpo",
            "_last_lstm_states": "recurrentppo",
            "clip_range": "ppo",
            "n_steps": "a2c" if "gae_lambda" in self.data else "",
            "top_quantiles_to_drop_per_net": "tqc",
            "target_entropy": "sac",
            "policy_delay": "ddpg" if self.data.get("target_noise_clip") == 0 else "td3",
            "exploration_fraction": "qrdqn" if "qrdqn" in str(self.data.get("policy_class")) else "dqn",
        }
        return next((name for key, name in signs.items() if name and key in self.data), "sb3")


def _entries(path: Path) -> tuple[dict[str, Any], weights.Tensors]:
    weights.check_plausible(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if missing := [name for name in ("data", "policy.pth") if name not in archive.namelist()]:
                raise InputError(f"{path}: a zip without the entry {missing[0]!r}; give the zip that model.save wrote")
            if sum(archive.getinfo(name).file_size for name in ("data", "policy.pth")) > weights.MAX_BYTES:
                raise InputError(f"{path}: unpacks to more than the limit of {weights.MAX_BYTES >> 30} GB")
            data, content = json.loads(archive.read("data")), archive.read("policy.pth")
        if not isinstance(data, dict):
            raise ValueError("its data entry is no JSON object")
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
        raise InputError(
            f"{path}: truncated, or not a zip ({describe(error):.100}); save or download it again"
        ) from None
    tensors = pickles.state_dict(content, f"{path}: policy.pth")
    weights.check_finite(tensors, path)
    return data, tensors


def _space(data: dict[str, Any], key: str) -> tuple[str, dict[str, Any]]:
    """A space's class name and attributes: exact from its pickle, or else from the text beside that."""
    entry = data[key]
    kind, attributes = re.sub(r".*\.|'>", "", entry[":type:"]), dict(entry)
    try:
        state = pickles.read(base64.b64decode(entry[":serialized:"]), key, "").state
        attributes |= {name: pickles.array(value) for name, value in state.items()}
    except (InputError, AttributeError, KeyError, TypeError, ValueError):
        for name in attributes.keys() & {"low", "high"}:
            words = re.findall(r"[^\s\[\],]+", str(attributes[name]))
            attributes[name] = np.array([word for word in words if word != "..."], dtype=float)
    return kind, attributes | {"shape": attributes.get("_shape", attributes.get("shape"))}


def _layout(data: dict[str, Any]) -> sb3_network.Layout:
    (states, seen), (actions, done) = _space(data, "observation_space"), _space(data, "action_space")
    if states != "Box" or actions not in ("Box", "Discrete"):
        raise ValueError(f"it has {states} observations and {actions} actions, not Box and Box or Discrete")
    shape = tuple(map(int, seen["shape"]))
    pixels = len(shape) == 3 and data["observation_space"]["dtype"] == "uint8"
    pixels = pixels and bool(np.all(seen["low"] == 0) and np.all(seen["high"] == 255))
    options = data.get("policy_kwargs") or {}
    if actions == "Discrete":
        return sb3_network.Layout(shape, pixels, None, int(done["n"]), options)
    low, high = (torch.tensor(np.asarray(done[side], np.float32)) for side in ("low", "high"))
    return sb3_network.Layout(shape, pixels, (low, high), len(low), options)
