"""What a task's inputs and actions are called, and their physical units, as far as its simulator tells."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from robench.envs.dicts import observation_keys
from robench.envs.snapshots import is_mujoco
from robench.envs.stepper import Array
from robench.envs.wrappers import Env

RESETS, STEPS = 3, 3  # from which it is seen which inputs repeat a part of MuJoCo's state
MAX_NAMED_INPUTS = 4096
SLIDE, HINGE, FREE = 2, 3, 0  # MuJoCo's kinds of joint
_CLASSIC: dict[str, dict[str, str | None]] = {
    "CartPoleEnv": {"cart.position": "m", "cart.velocity": "m/s", "pole.angle": "rad", "pole.velocity": "rad/s"},
    "PendulumEnv": {"pole.cos": None, "pole.sin": None, "pole.velocity": "rad/s"},
    "AcrobotEnv": dict.fromkeys(["shoulder.cos", "shoulder.sin", "elbow.cos", "elbow.sin"])
    | {"shoulder.velocity": "rad/s", "elbow.velocity": "rad/s"},
}


class Part(NamedTuple):
    """A sensor or a motor: some `places` of the flat observation or action. One `unit` is `size` of their values."""

    name: str
    places: tuple[int, ...]
    unit: str | None = None
    size: float = 1.0


def step_seconds(env: Env) -> float | None:
    """How long a step lasts, if the task says so."""
    core: Any = env.unwrapped
    seconds = getattr(core, "dt", getattr(core, "tau", None))
    return float(seconds) if isinstance(seconds, float) and seconds > 0 else None


def sensors_of(env: Env) -> list[Part]:
    """Parts that cover all inputs. Those that nothing names are called input_0, input_1 and so on."""
    inputs, core = int(np.prod(env.observation_space.shape or ())), env.unwrapped
    if keys := observation_keys(env):
        ends = np.cumsum([key.size for key in keys]).tolist()
        return [Part(key.name, tuple(range(end - key.size, end))) for key, end in zip(keys, ends, strict=True)]
    if inputs > MAX_NAMED_INPUTS or len(env.observation_space.shape or ()) > 1:
        return [Part("observation", tuple(range(inputs)))]
    names: dict[int, tuple[str, str | None]] = {}
    if is_mujoco(core):
        names = _read_from_state(env)
    elif type(core).__module__.startswith("gymnasium.") and len(_CLASSIC.get(type(core).__name__, ())) == inputs:
        names = dict(enumerate(_CLASSIC[type(core).__name__].items()))
    if type(core).__name__ == "AntEnv" and len(names) == 27:
        names |= dict.fromkeys(range(27, inputs), ("contact_forces", None))
    places: dict[tuple[str, str | None], list[int]] = {}
    for index in range(inputs):
        places.setdefault(names.get(index, (f"input_{index}", None)), []).append(index)
    return [Part(name, tuple(own), unit) for (name, unit), own in places.items()]


def _read_from_state(env: Env) -> dict[int, tuple[str, str | None]]:
    """The name and unit of each input that equals a joint's coordinate in all of a few states."""
    core: Any = env.unwrapped
    assert isinstance(env.action_space, gym.spaces.Box | gym.spaces.Discrete)
    observations, states = [], []
    for seed in range(RESETS):
        env.reset(seed=seed), env.action_space.seed(seed)
        for _ in range(STEPS):
            action = env.action_space.sample()
            gentle = 0.05 * action if isinstance(env.action_space, gym.spaces.Box) else action  # nothing is clipped
            observation, _, terminated, truncated, _ = env.step(gentle)
            observations.append(np.array(observation).ravel())
            states.append(dict(_coordinates(core.model, core.data)))
            if terminated or truncated:
                break
    labels, values = list(states[0]), np.array([list(state.values()) for state in states])
    names = {}
    for index, column in enumerate(np.array(observations).T):
        matches = np.flatnonzero(np.isclose(values, column[:, None], rtol=1e-6, atol=0).all(0))
        if len(matches) and np.ptp(column) > 0:
            names[index] = labels[matches[0]]
    return names


def _joint_name(model: Any, joint: int) -> str:
    return str(model.joint(joint).name or f"joint_{joint}")


def _coordinates(model: Any, data: Any) -> Iterator[tuple[tuple[str, str | None], float]]:
    for joint in range(model.njnt):
        name, kind = _joint_name(model, joint), model.jnt_type[joint]
        position, velocity = data.joint(joint).qpos, data.joint(joint).qvel
        if kind == SLIDE:
            yield (f"{name}.position", "m"), position[0]
            yield (f"{name}.velocity", "m/s"), velocity[0]
        elif kind == HINGE:
            yield (f"{name}.angle", "rad"), position[0]
            yield (f"{name}.velocity", "rad/s"), velocity[0]
            yield (f"{name}.cos", None), np.cos(position[0])
            yield (f"{name}.sin", None), np.sin(position[0])
        else:  # a free joint moves and turns, and a ball only turns
            for index, axis in enumerate("xyz" if kind == FREE else ""):
                yield (f"{name}.position.{axis}", "m"), position[index]
                yield (f"{name}.velocity.{axis}", "m/s"), velocity[index]
            for axis, value in zip("wxyz", position[-4:], strict=True):
                yield (f"{name}.quaternion.{axis}", None), value
            for axis, value in zip("xyz", velocity[-3:], strict=True):
                yield (f"{name}.spin.{axis}", "rad/s"), value


def motors_of(env: Env) -> list[Part]:
    """One part for each continuous action. A MuJoCo motor on a joint has the unit of its torque or force."""
    core: Any = env.unwrapped
    space = env.action_space
    if not isinstance(space, gym.spaces.Box):
        return []
    if not (is_mujoco(core) and space.shape == (core.model.nu,)):
        return [Part(f"action_{index}", (index,)) for index in range(space.shape[0])]
    model, motors = core.model, []
    sends_controls = np.allclose(np.column_stack([space.low, space.high]), model.actuator_ctrlrange)
    for index in range(model.nu):
        on_joint, joint = model.actuator_trntype[index] == 0, int(model.actuator_trnid[index, 0])
        name = model.actuator(index).name or (_joint_name(model, joint) if on_joint else f"action_{index}")
        gain = abs(float(model.actuator_gear[index, 0] * model.actuator_gainprm[index, 0]))
        direct = not (model.actuator_biastype[index] or model.actuator_dyntype[index] or model.actuator_gaintype[index])
        if on_joint and direct and sends_controls and gain:
            motors.append(Part(name, (index,), "N" if model.jnt_type[joint] == SLIDE else "N m", 1 / gain))
        else:
            motors.append(Part(name, (index,)))
    return motors


def level_movements(env: Env) -> Array:
    """How MuJoCo's velocities change when the root body gains 1 m/s, for each level direction in which it can move.

    The root body is the first one below the world that has a joint. The result has a row for each direction.
    """
    core: Any = env.unwrapped
    if not is_mujoco(core) or not core.model.njnt:
        return np.zeros((0, 0))
    import mujoco

    model, data, freedoms = core.model, mujoco.MjData(core.model), list[int]()
    mujoco.mj_kinematics(model, data)
    for joint in np.flatnonzero(model.jnt_bodyid == model.jnt_bodyid[0]):
        first = int(model.jnt_dofadr[joint])
        if model.jnt_type[joint] == FREE:
            freedoms += [first, first + 1]
        elif model.jnt_type[joint] == SLIDE and abs(data.xaxis[joint, 2]) < 1e-3:
            freedoms.append(first)
    return np.eye(model.nv)[freedoms]
