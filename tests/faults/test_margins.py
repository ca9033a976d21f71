"""A robot's margins, their page and their gate, on the G1 in episodes of under a second."""

import json
from pathlib import Path

import cv2
import pandas as pd
import pytest
from PIL import Image

import robench
from robench.attacks.search import first_fall
from robench.specs.faults import FaultRecord
from robench.storage.tolerances import Tolerance, Trial
from robench.studies import margins, worst_margins

SHORT = {"episode_seconds": 0.4, "command": [0, 0, 0], "fall": {"height": 0.9}}
G1 = {"agent": "g1", "env_args": SHORT, "jobs": 1}
SUITE = """
kind = "faults"
budgets.standard = { episodes = 2, search.steps = 10 }
faults.error = { levels = [60] }
faults.weak_motors = { levels = [0.8] }
"""


class Seizing(robench.Fault):
    """The knees fold from the level 0.37 on, but only in the second of two ways."""

    levels = (0.5,)
    variants = ("harmless", "folding")

    def seizes(self):
        return self.variant == "folding" and self.level >= 0.37

    def act(self, action):
        return action + 40 * self.seizes()


class Resonant(Seizing):
    """The knees also fold in a window well below that level."""

    variants = ("folding",)

    def seizes(self):
        return self.level >= 0.37 or 0.11 <= self.level <= 0.17


class Rare(Seizing):
    """The knees fold in that share of the episodes."""

    variants = ("",)

    def begin(self):
        self.draw = self.rng.random()

    def seizes(self):
        return self.draw < self.level


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    monkeypatch.setattr(worst_margins, "RUNGS", 4)
    monkeypatch.setattr(worst_margins, "REPLAYS", 3)
    monkeypatch.setattr(margins, "CONFIRMING", 3)
    monkeypatch.setattr(first_fall, "BEAM_WIDTH", 6)
    monkeypatch.setattr(first_fall, "GUIDED_WIDTH", 4)
    monkeypatch.setattr(first_fall, "TRIES", 8)
    monkeypatch.setattr("robench.planning.walking.EPISODES", 1)
    monkeypatch.setattr("robench.attacks.gradient.masking.VISITED_STEPS", 32)


def test_a_margin_ends_at_the_first_fall_in_any_way_and_at_any_lower_level():
    seizing, resonant = robench.tolerance(attack=[Seizing, Resonant], max_episodes=17, **G1).found
    assert (seizing.keep, seizing.tolerated, seizing.broken, seizing.note) == (None, 0.35, 0.38, "folding")
    assert resonant.tolerated < 0.11 <= resonant.broken < 0.13
    assert (seizing.at_tolerated.episodes, seizing.at_tolerated.crashes) == (17, 0)


def test_the_gate_rules_out_frequent_falls_and_does_not_pass_in_doubt():
    def finding(level, **options):
        (found,) = robench.check(min_tolerance={f"{__name__}:Rare": level}, **G1, **options).findings
        return found.passed, found.decided, found.seeds

    assert finding(1e-6) == (True, True, 58)  # the first n with (0.975 / 0.9) ** n >= 100
    assert finding(1e-6, max_episodes=10) == (False, False, 10)
    assert finding(0.5)[:2] == (False, True)


def test_a_lower_coefficient_of_friction_is_worse():
    fault = FaultRecord(parts=(), levels=(0.1, 0.5), unit="", meaning="", nominal=1, trained=(0.1, 1.25))
    ladder = margins.ladder(fault)
    assert ladder == sorted(ladder, reverse=True) and ladder[0] < 1

    trials = [Trial(level=level, episodes=1, kept=1, held=level > 0.15) for level in (0.05, 0.1, 0.2, 0.5)]
    found = Tolerance(env="", agent="", attack="slip", trials=trials, fault=fault, weights_sha256="")
    assert (found.tolerated, found.broken, found.trained) == (0.2, 0.1, 0.1)
    assert found.reaches(0.3) and not found.reaches(0.15)
    assert found.model_copy(update={"trials": trials[:2]}).tolerated == 1  # no level held, so only that of no fault


def test_margins_have_a_page_and_falls_that_verify_and_serve_as_a_baseline(no_plots):
    Path("suite.toml").write_text(SUITE)
    error, motors = robench.tolerance(suite="suite.toml", max_episodes=17, out="out", **G1).found
    assert [sensor.name for sensor in error.sensors] == ["gyro", "gravity", "joint_angles", "joint_velocities"]
    assert [sensor.size for sensor in error.sensors] == [0.2, 0.05, 0.01, 1.5]
    row = pd.read_csv("out/tolerance.csv").set_index("attack").loc["error"]
    assert row.still_falls_with_noise == pytest.approx(error.fall.fragility.with_noise / 3)
    page = Path("out/g1/margins.html").read_text()
    assert "data:image/gif" in page and "Which sensors matter" in page and f"{motors.tolerated:.0%}" in page
    with Image.open("out/g1/fall.gif") as film:
        assert film.n_frames > error.fall.steps // 2
    assert cv2.VideoCapture(str(robench.replay("out", out="film.mp4"))).read()[0]

    verified = robench.verify("out")
    assert verified and len(verified.checked) == 3 + sum(bool(sensor.fall) for sensor in error.sensors)
    Path("out/g1/falls", error.fall.witness.file).write_bytes(b"other")
    assert len(robench.verify("out").failures) == 1

    def check(**changes):
        return robench.check("out", suite="suite.toml", **G1 | {"env_args": SHORT | changes})

    assert check()
    with pytest.raises(robench.NotComparableError, match="differ in fall"):
        check(fall={"height": 0.5})
    stored = json.loads(Path("out/tolerance.json").read_text())
    stored["tolerances"] = [
        stored["tolerances"][1] | {"trials": [{"level": 1, "episodes": 1, "kept": 1, "held": True, "clean_return": 15}]}
    ]
    Path("out/tolerance.json").write_text(json.dumps(stored))
    faster = check(control_seconds=0.01)
    assert "stays up at 90% of weak_motors" in [finding.check for finding in faster.failures]
    assert faster.findings[0].baseline == pytest.approx(2 * 15)  # twice the steps


@pytest.mark.parametrize("on_returns", [{}, {"min_clean": 1}])
def test_a_robots_floor_is_in_the_unit_of_its_margins(on_returns, no_plots):
    short = {"agent": "g1", "env_args": {"episode_seconds": 1}, "budget": "quick", "max_episodes": 2, "jobs": 1}
    verdict = robench.check(min_tolerance={"delay": 40}, **short, **on_returns)
    assert "stays up at 40 ms of delay" in [finding.check for finding in verdict.findings]
