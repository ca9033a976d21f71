from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import robench
from robench import zoo
from robench.specs.task import Task
from tests.support import Track, save_tracker


class Shown(Track):
    """Its picture is darker the further the last action was off."""

    def __init__(self, render_mode=None):
        super().__init__()
        self.paid = 1

    def step(self, action):
        self.paid = (result := super().step(action))[1]
        return result

    def render(self):
        return np.full((40, 40, 3), 250 * self.paid - self.steps, np.uint8)


def test_the_attacked_episode_is_shown_beside_the_clean_one(suite, command):
    agent = zoo.load(save_tracker(Path("agent")))
    zoo.save(
        zoo.Agent(agent.card.model_copy(update={"task": Task(env="tests.test_film:Shown")}), agent.policy, ""),
        Path("agent"),
    )
    robench.run(suite, agent="agent", attack="action", eps=[0.5, 1], jobs=1, out="run")
    assert command("replay", "run", "--out", "film.gif").code == 0
    with Image.open("film.gif") as film:
        film.seek(10)
        clean, attacked = (film.convert("L").getpixel((left, 30)) for left in (10, 310))
    assert clean == 240 and attacked < 190

    assert command("replay", "run", "--out", "film.mp4").code == 0
    video = cv2.VideoCapture("film.mp4")
    assert Path("film.mp4").read_bytes()[4:8] == b"ftyp" and video.get(cv2.CAP_PROP_FRAME_COUNT) == 11
    assert abs(int(video.read()[1][30, 10, 0]) - 250) < 8
    assert command("replay", "run", "--out", "film.avi").code == 2

    first, second, again = (robench.replay("run", eps=eps) for eps in (0.5, 1, 0.5))
    assert first == again != second and first.read_bytes() != second.read_bytes()


def test_a_task_that_cannot_be_rendered_loses_only_the_film(suite, command):
    robench.run(suite, agent=save_tracker(Path("agent")), attack="random", jobs=1, out="run")
    result = command("replay", "run")
    assert result.code == 3 and "cannot render" in result.err and "OpenGL" in result.err
    assert command("replay", "run", "--attack", "sarsa").code == 2
