import struct
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageSequence

import robench
from robench import zoo
from robench.api import cameras
from robench.envs import TaskFactory
from robench.specs.task import Task
from tests.support import Track, save_tracker


class Shown(Track):
    """Its picture is darker the further the last action was off."""

    step_seconds = 0.0125

    def __init__(self, render_mode=None):
        super().__init__()
        self.paid = 1

    def step(self, action):
        self.paid = (result := super().step(action))[1]
        return result

    def render(self):
        return np.full((40, 40, 3), 250 * self.paid - self.steps, np.uint8)


@pytest.fixture(scope="module")
def run(suite, tmp_path_factory):
    root = tmp_path_factory.mktemp("film")
    agent = zoo.load(save_tracker(root / "agent"))
    card = agent.card.model_copy(update={"task": Task(env="tests.test_film:Shown")})
    zoo.save(zoo.Agent(card, agent.policy, ""), root / "agent")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("robench.reporting.plots.figures", lambda *_: {})
        return robench.run(suite, agent=root / "agent", attack="action", eps=[0.5, 1], jobs=1, out=root / "run").folder


def test_a_gif_shows_the_attacked_episode_beside_the_clean_one_in_real_time(run, command):
    assert command("replay", run, "--out", "film.gif", "--stride", 2, "--size", 101).code == 0
    with Image.open("film.gif") as film:
        frames = [(frame.convert("L"), frame.info["duration"]) for frame in ImageSequence.Iterator(film)]
    assert [picture.getpixel((50, 50)) for picture, _ in frames] == pytest.approx(range(250, 239, -2), abs=1)
    last, _ = frames[-1]
    assert last.width == 204 and last.getpixel((150, 50)) < 190
    assert sum(milliseconds for _, milliseconds in frames) == pytest.approx(6 * 2 * 12.5)

    first, second, again = (robench.replay(run, eps=eps) for eps in (0.5, 1, 0.5))
    assert first == again != second and first.read_bytes() != second.read_bytes()


@pytest.mark.parametrize(("stride", "frames"), [(1, 11), (4, 4)])
def test_an_mp4_is_h264_and_lasts_as_long_as_the_episode(run, stride, frames):
    content = robench.replay(run, out="film.mp4", stride=stride, size=101).read_bytes()
    assert content[4:8] == b"ftyp" and b"avcC" in content
    ticks_a_second, ticks = struct.unpack_from(">II", content, content.rindex(b"mdhd") + 16)
    assert ticks / ticks_a_second == pytest.approx(frames * stride * Shown.step_seconds)
    video = cv2.VideoCapture("film.mp4")
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == frames
    assert abs(int(video.read()[1][50, 50, 0]) - 250) < 8


def test_a_film_that_cannot_be_made_is_refused(run, command, refused, monkeypatch):
    assert ".gif or .mp4" in refused("replay", "no-run", "--out", "film.avi")
    assert "--size" in refused("replay", run, "--size", 0) and "--stride" in refused("replay", run, "--stride", 0)
    too_fast = command("replay", run, "--stride", 1)
    assert too_fast.code == 2 and "give 2 or more" in too_fast.err
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install" in refused("replay", run, "--out", "film.mp4")


def test_mujoco_is_filmed_by_the_camera_that_follows_the_body():
    with cameras.rendering(TaskFactory(Task(env="Hopper-v5")), 120) as camera:
        core = camera.env.unwrapped
        assert core.mujoco_renderer.camera_id == core.model.camera("track").id
        assert core.mujoco_renderer.width == 120


@pytest.mark.usefixtures("no_plots")
def test_a_task_that_cannot_be_rendered_loses_only_the_film(suite, command):
    robench.run(suite, agent=save_tracker(Path("agent")), attack="random", jobs=1, out="run")
    result = command("replay", "run")
    assert result.code == 3 and "cannot render" in result.err and "OpenGL" in result.err
    assert command("replay", "run", "--attack", "sarsa").code == 2
