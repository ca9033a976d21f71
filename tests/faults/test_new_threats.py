"""A threat that is one file in the folder of faults, as docs/development.md describes it."""

import sys
from pathlib import Path

import numpy as np
import pytest

import robench
from robench.threats import faults
from robench.threats.faults import registry
from tests.attacks import toys

pytestmark = pytest.mark.usefixtures("no_plots")
SLOPE = "tests.attacks.toys:Slope"
SUITE = f"""
kind = "faults"
tasks = [{{ env = "{SLOPE}", eps = 1, scale.state = 1, span = [0, 10] }}]
[faults.delay]
[budgets.standard]
episodes = 2
sarsa = {{ steps = 100, updates = 4, boxes = [0.1], weights = [1], action_ratios = [0.5], trials = 1 }}
search = {{ steps = 100 }}
"""
UNSTEERED = """
class DCOffset(Fault):
    levels = (0.1, 0.4)
    affects = "motors"

    def act(self, action):
        return action + self.level * self.robot.reach
"""
STEERED = """
class HalfError(Chosen):
    levels = (0.2, 0.8)
    reaches = Reach.MOTORS

    def within_budget(self, move):
        return move.clip(-self.limits / 2, self.limits / 2)
"""
WRAPPING = """
class Taxed(Fault):
    levels = (0.5,)

    def configure(self, env):
        return gym.wrappers.TransformReward(env, lambda reward: reward * (1 - self.level))
"""


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    def add(source):
        imports = "import gymnasium as gym\nfrom robench.threats.faults import Chosen, Fault, Reach\n"
        (tmp_path / "new_threat.py").write_text(imports + source)
        monkeypatch.setattr(faults, "__path__", [*faults.__path__, str(tmp_path)])
        for name, kind in registry._built_in().items():
            monkeypatch.setitem(faults.FAULTS, name, kind)

    monkeypatch.setattr(toys.Slope, "STEPS", 10)
    Path("suite.toml").write_text(SUITE)
    yield add
    sys.modules.pop(f"{faults.__name__}.new_threat", None)


@pytest.mark.parametrize(
    ("source", "name", "loss"), [(UNSTEERED, "dc_offset", 1), (STEERED, "half_error", 0.5)], ids=["nobody", "search"]
)
def test_one_file_adds_a_threat_to_every_command(add_file, source, name, loss):
    """Each level costs `loss` times that share of the return."""
    add_file(source)
    levels = np.array(faults.FAULTS[name].levels)
    given = {"agent": toys.coin_policy(), "env": SLOPE, "jobs": 1}
    episodes = robench.run("suite.toml", attack=name, out="run", **given).episodes
    means = episodes[episodes.attack == name].groupby("eps")["return"].mean()
    assert means.tolist() == pytest.approx(toys.Slope.STEPS * (1 - loss * levels))
    assert robench.verify("run", agent=given["agent"])
    assert robench.check("run", agent=given["agent"], jobs=1)

    (explained,) = robench.explain("run", module=given["agent"], jobs=1).found
    assert explained.eps == levels[1]
    assert explained.loss == pytest.approx(toys.Slope.STEPS * loss * levels[1])

    (found,) = robench.tolerance(suite="suite.toml", attack=name, keep=0.5, max_episodes=2, out="run", **given).found
    assert 0.85 * 0.5 / loss <= found.tolerated <= 1.001 * 0.5 / loss


def test_a_new_threats_wrapper_is_not_lost_on_the_fast_stepper(add_file):
    add_file(WRAPPING)
    results = robench.run("mujoco-faults", agent="Reacher-v5/plain", attack="taxed", episodes=1, jobs=1, out="run")
    clean, taxed = results.episodes["return"]
    assert taxed == pytest.approx(clean / 2)


def test_a_new_threat_cannot_replace_another(add_file):
    with pytest.raises(robench.InputError, match="another fault is called Noise"):
        add_file(UNSTEERED.replace("DCOffset", "Noise"))


@pytest.mark.parametrize("answer", ["True", "move * float('nan')", "self.typo"])
def test_a_broken_budget_names_its_class(add_file, answer):
    add_file(STEERED.replace("move.clip(-self.limits / 2, self.limits / 2)", answer))
    with pytest.raises(robench.RunError, match="HalfError failed"):
        robench.run("suite.toml", agent=toys.coin_policy(), env=SLOPE, attack="half_error", jobs=1, out="run")
