"""The metadata that mjlab puts into the ONNX file of a walking policy."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mujoco

from robench.envs.robots import model as models
from robench.errors import InputError, describe, require_extra
from robench.importers.robots import mjcf
from robench.importers.robots.source import Source, reading_of, robot_name
from robench.nn import weights
from robench.specs.robot import Reading
from robench.storage import files

NEEDED = ("joint_names", "joint_stiffness", "joint_damping", "default_joint_pos", "observation_names", "action_scale")
UNSTATED = {"control_seconds": "0.02", "command": "[0.5,0,0]"}  # each with an example
READINGS: dict[str, Reading] = {
    "base_lin_vel": "base_velocity",
    "base_ang_vel": "gyro",
    "projected_gravity": "gravity",
    "joint_pos": "joint_angles",
    "joint_vel": "joint_velocities",
    "actions": "last_action",
    "command": "command",
}
NO_LIMIT = 1e9


def read(path: Path, model_file: Path, given: Mapping[str, Any]) -> Source:
    """Read it for an MJCF. `given` holds the keys that the user states, since the metadata lacks some."""
    metadata = _metadata(path)
    if missing := [key for key in NEEDED if key not in metadata]:
        raise InputError(
            f"{path}: has no {missing[0]} in its metadata, as mjlab writes it; give a robot's file as --env"
        )
    if unstated := [f"--env-arg '{key}={example}'" for key, example in UNSTATED.items() if key not in given]:
        raise InputError(f"{path}: its metadata leaves out a fact; add your value, as in {' '.join(unstated)}")
    packed = models.packed(mjcf.self_contained(model_file))
    model = models.compiled(packed)
    if not model.nu:
        raise InputError(
            f"{model_file}: has no actuators, so it lacks the torque limits and armature that mjlab adds in Python; "
            "give the model that was trained on, as the scene's spec.to_xml() writes it"
        )
    joints = metadata["joint_names"].split(",")
    if metadata.get("action_target_names", metadata["joint_names"]) != metadata["joint_names"]:
        raise InputError(f"{path}: its actions are not its joints, in their order; describe it in a robot's file")
    in_model = {model.joint(joint).name.rpartition("/")[2]: model.joint(joint).name for joint in range(model.njnt)}
    joints = [in_model.get(name, name) for name in joints]  # a scene calls them robot/NAME
    try:
        keys = {
            "model": packed,
            "joints": joints,
            "default_angles": _numbers(metadata["default_joint_pos"]),
            "control": "position",
            "stiffness": _numbers(metadata["joint_stiffness"]),
            "damping": _numbers(metadata["joint_damping"]),
            "action_scale": _numbers(metadata["action_scale"]),
            "action_offset": _numbers(metadata["action_offset"]) if "action_offset" in metadata else None,
            "target_limits": _target_limits(model, joints),
            "physics_seconds": model.opt.timestep,
            "observation": _terms(metadata, path),
        }
    except ValueError as error:
        raise InputError(f"{path}: its metadata is damaged ({error!s:.200}); export it again") from None
    return Source(robot_name(model_file), path.stem, path, keys)


def _target_limits(model: Any, joints: Sequence[str]) -> list[list[float]] | None:
    """Give the ranges to which the model's position actuators cut their targets, as they did in training."""
    limits = {}
    for motor in map(model.actuator, range(model.nu)):
        if motor.trntype == mujoco.mjtTrn.mjTRN_JOINT.value and motor.biastype and motor.ctrllimited:
            limits[model.joint(motor.trnid[0]).name] = motor.ctrlrange.tolist()
    return [limits.get(joint, [-NO_LIMIT, NO_LIMIT]) for joint in joints] if limits else None


def _metadata(path: Path) -> dict[str, str]:
    require_extra("onnx", f"{path}: an ONNX file")
    import onnx

    content = files.read_bytes(path, weights.MAX_BYTES)
    try:
        return {entry.key: entry.value for entry in onnx.load_model_from_string(content).metadata_props}
    except Exception as error:  # protobuf has errors of its own
        raise InputError(
            f"{path}: is no ONNX file of mjlab ({describe(error):.100}); give a robot's file as --env, and no MJCF"
        ) from None


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.split("[,;]", text)]


def _terms(metadata: Mapping[str, str], path: Path) -> list[dict[str, Any]]:
    """Only later versions state each term's scale, clip and history. A list within a list is joined by semicolons."""
    names = metadata["observation_names"].split(",")

    def column(key: str, default: str) -> list[list[float]]:
        entries = metadata.get(f"observation_terms_{key}", ",".join([default] * len(names)))
        return [_numbers(entry) for entry in entries.split(",")]

    terms = []
    columns = column("scale", "1"), column("clip", "-inf;inf"), column("history_length", "0")
    for name, gain, clip, (history,) in zip(names, *columns, strict=True):
        limits = None if all(map(math.isinf, clip)) else [min(max(end, -NO_LIMIT), NO_LIMIT) for end in clip]
        reads = reading_of(name, READINGS, path)
        terms.append({"reads": reads, "gain": gain, "clip": limits, "history": history or 1})
    return terms
