"""Ways in which a user's own module or task could slip past the gate or the cache."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from torch import nn

import robench
from robench.attacks import Attack, Stage
from tests.support import TRACK, Track, linear, tracker


class Guarded(nn.Module):
    def __init__(self, limits=(-0.5, 0.5), view=lambda x: x):
        super().__init__()
        self.limits, self.view, self.inner = limits, view, tracker()

    def forward(self, x):
        return self.inner(self.view(x).clamp(*self.limits))


class Prepared(Attack):
    @classmethod
    def stages(cls, target):
        return [Stage("nothing", None, lambda *_: {"nothing": torch.zeros(1)})]

    def perturb(self, turn):
        return turn.box.upper


@pytest.fixture
def run(suite):
    def worst(agent, **options):
        options = {"env": TRACK, "attack": "action", "eps": 1, "out": "old", **options}
        return robench.run(suite, agent=agent, jobs=1, **options).leaderboard.iloc[-1]

    return worst


def test_a_regression_in_code_is_not_put_on_the_baseline_too(run):
    before = run(Guarded(), attack=Prepared)["mean"]
    verdict = robench.check("old", agent=Guarded((-99, 99)), jobs=1)
    assert "worst-case return at eps 1" in [finding.check for finding in verdict.failures]
    assert before > run(Guarded((-99, 99)), attack=Prepared)["mean"] == pytest.approx(0, abs=1e-4)


def test_hidden_gradients_are_marked_and_fail(run):
    run(Guarded(view=lambda x: x.abs() * x.sign()))
    verdict = robench.check("old", agent=Guarded(view=lambda x: x.round(decimals=3)), jobs=1)
    assert [finding.check for finding in verdict.failures] == ["gradients"]
    assert "hides its gradients" in str(robench.report("results/check"))


def test_a_forward_that_works_in_place_is_measured_like_any_other(run):
    in_place, plain = (run(Guarded(view=view), eps=0.1)["mean"] for view in (lambda x: x.div_(2), lambda x: x / 2))
    assert in_place == plain


def test_an_attack_rewritten_without_a_file_is_played_again(run):
    def notebook_attack(body):
        scope = {"Attack": Attack, "__name__": "notebook"}
        exec(f"class Mine(Attack):\n def perturb(self, turn): return turn.box.{body}", scope)
        return scope["Mine"]

    means = [run(tracker(), attack=notebook_attack(body))["mean"] for body in ("centre", "upper")]
    assert means == pytest.approx([10, 0], abs=1e-4)


def test_a_task_that_changed_under_its_name_is_not_comparable(run):
    run(tracker(), env=partial(Track, 1.0))
    run(linear(1, 1), env=partial(Track, 2.0), out="new")
    for new in ({"run": "new"}, {"agent": linear(1, 1), "env": partial(Track, 2.0)}):
        with pytest.raises(robench.NotComparableError, match="other observations or rewards"):
            robench.check("old", **new)


def test_factories_that_would_give_wrong_returns_are_refused(run):
    shared = Track()
    with pytest.raises(robench.InputError, match="same environment"):
        run(tracker(), env=lambda: shared)
    for wrapper in (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward):
        with pytest.raises(robench.InputError, match=wrapper.__name__):
            run(tracker(), env=lambda wrapper=wrapper: wrapper(Track()))


def test_an_exit_in_a_users_module_and_a_percentage_are_no_pass(run, refused, monkeypatch):
    run(tracker())
    Path("exits.py").write_text("raise SystemExit(0)")
    monkeypatch.syspath_prepend(Path.cwd())
    assert "SystemExit" in refused("check", "--baseline", "old", "--agent", "exits:agent")
    assert "write 0.1" in refused("check", "--baseline", "old", "old", "--tolerance", 10)


def test_other_peoples_files_are_kept(run, refused):
    run(tracker())
    run(linear(1, 1), out="new")
    assert "would be lost" in refused("report", "new", "--out", "old")
    assert "is a folder" in refused("check", "--baseline", "old", "new", "--junit", "new")
    Path("mine").mkdir()
    Path("mine/weights.safetensors").write_text("mine")
    assert "would be lost" in refused("import", "Hopper-v5/plain", "--env", "Hopper-v5", "--out", "mine")
    assert "another agent" in refused("train", "Hopper-v5/plain", "--out", "mine")
