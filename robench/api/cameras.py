"""Two ways to take pictures of a task: it renders itself, or robench sketches its robot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from robench.envs import Env, TaskFactory
from robench.errors import RunError, describe
from robench.reporting import sketch


class Camera(NamedTuple):
    env: Env
    picture: Callable[[], Image.Image]  # of `env` as it is now


@contextmanager
def rendering(make_env: TaskFactory, size: int) -> Iterator[Camera]:
    """Let the task render itself, with `size` pixels on the longer edge."""
    task = make_env.task
    drawn = task.model_copy(update={"args": task.args | {"render_mode": "rgb_array"}})

    @contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RunError(
                f"cannot render {task.env} ({describe(error):.160}); MuJoCo needs OpenGL (without a display, set "
                "MUJOCO_GL to egl or osmesa), and the classic tasks need pygame"
            ) from None

    @explained()
    def picture() -> Image.Image:
        if renderer and renderer.viewer:  # two tasks may be filmed in turn, each with its own OpenGL context
            renderer.viewer.make_context_current()
        return ImageOps.contain(Image.fromarray(np.array(env.render())), (size, size))

    with explained():
        env = replace(make_env, task=drawn)()
    with env:
        if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
            _set_up(renderer, size)
        yield Camera(env, picture)


def _set_up(renderer: Any, size: int) -> None:
    """Make Gymnasium's MuJoCo renderer follow the body, and leave out what is slow without a graphics card."""
    import mujoco

    model = renderer.model
    if renderer.camera_id == -1:  # the free camera stays behind when the body walks off
        renderer.camera_id = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
    shrink = size / max(renderer.width, renderer.height)
    renderer.width = model.vis.global_.offwidth = round(shrink * renderer.width)
    renderer.height = model.vis.global_.offheight = round(shrink * renderer.height)
    model.vis.quality.shadowsize = 0
    model.vis.quality.offsamples = 0
    model.mat_reflectance[:] = 0


@contextmanager
def sketching(make_env: TaskFactory, size: int, colour: sketch.Colour) -> Iterator[Camera]:
    """Draw a robot, which needs neither meshes nor OpenGL. Its first pose sets the scale."""
    import mujoco

    extent = 0.0

    def picture() -> Image.Image:
        nonlocal extent
        core: Any = env.unwrapped
        mujoco.mj_kinematics(core.model, core.data)
        pose = sketch.Pose.of(core.model, core.data)
        extent = extent or pose.size
        return sketch.draw(pose, extent, size, colour)

    with make_env() as env:
        yield Camera(env, picture)
