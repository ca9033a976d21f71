"""Ways in which a user's own module or task could slip past the gate or the cache."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from torch import nn

import robench
from robench import importers
from robench.attacks import Attack, Stage
from robench.attacks.gradient import pullbacks
from tests.support import TRACK, Track, linear, tracker

pytestmark = pytest.mark.usefixtures("no_plots")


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
    verdict = robench.check("old", agent=Guarded(view=lambda x: x.round(decimals=3)), jobs=1, strict=False)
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
    assert "would destroy it" in refused("import", "Hopper-v5/plain", "--env", "Hopper-v5", "--out", "mine")
    assert "another agent" in refused("train", "Hopper-v5/plain", "--out", "mine")


class Steep(nn.Module):
    def forward(self, x):
        return (200 * x[:, :1]).tanh() / 2


def test_a_saturated_policy_is_flagged_and_still_attacked(run):
    """Flipping its action costs 1/2 + |x| a step, which is 3/4 on average."""
    worst = run(Steep(), attack="sarsa_action", episodes=20)
    assert "hides its gradients" in worst.note
    assert run(Steep(), episodes=20)["mean"] == pytest.approx(2.5, abs=0.4)


def test_a_registration_on_a_stock_class_is_no_stock_task(run, monkeypatch):
    def register(steps):
        spec = replace(gym.spec("Pendulum-v1"), max_episode_steps=steps)
        monkeypatch.setitem(gym.registry, "Pendulum-v1", spec)
        run(linear(0, 1, 0), env="Pendulum-v1", attack="random")
        return set(robench.report("old").episodes.length)

    assert (register(200), register(30), register(40)) == ({200}, {30}, {40})


def test_a_time_limit_in_a_factory_is_part_of_the_task(run):
    limited = lambda steps: gym.wrappers.TimeLimit(gym.make("Pendulum-v1").unwrapped, steps)  # noqa: E731
    run(linear(0, 1, 0), env=partial(limited, 50), attack="random")
    run(nn.Sequential(linear(0, 1, 1)), env=partial(limited, 60), attack="random", out="new")
    for compare in (robench.check, robench.report):
        with pytest.raises(robench.NotComparableError, match="other observations or rewards"):
            compare("old", "new")


def test_a_hook_on_the_policy_itself_is_attacked_and_not_certified(suite):
    policy = robench.ContinuousPolicy(tracker(), [2], torch.tensor([-2.0]), torch.tensor([2.0]), "clip")
    policy.register_forward_hook(lambda _, inputs, outputs: outputs + 2 * (inputs[0][:, 1:] - 1).relu())
    results = robench.run(suite, agent=policy, env=TRACK, attack="action", jobs=1)
    assert results.certificates.l2.isna().all() and not pullbacks.is_flat_network(policy)


def test_a_floor_counts_attacks_that_the_baseline_never_met(run):
    run(tracker(), attack="random")
    run(tracker(), attack=["random", "action"], out="new")
    assert robench.check("old", "old", min_worst=2, strict=False).passed
    assert not robench.check("old", "new", min_worst=2, strict=False).passed


def test_files_and_tasks_are_never_shared_or_dropped_by_accident(run, refused):
    two = "run", "--agent", "a.zip", "--agent", "b.zip", "--env", "Hopper-v5"
    assert "once for each" in refused(*two, "--vecnormalize", "a.pkl")
    assert "leave it out" in refused("run", "--agent", "tests.support:tracker", "--env", TRACK, "--vecnormalize", "a")
    assert "no --agent is on Ant-v5" in refused("run", "--agent", "Hopper-v5/plain", *two[-2:], "--env", "Ant-v5")
    assert "cannot take a step" in refused("run", "--agent", "Hopper-v5/plain", "--env-arg", "ctrl_cost_weight=high")
    assert "Hopper-v4" in refused("run", "--agent", "Hopper-v5/plain", "--env", "Hopper-v3")
    assert "leave out .py" in refused("run", "--agent", "mine.py:policy", "--env", TRACK)
    with pytest.raises(robench.InputError, match="both called"):
        run([tracker(), tracker()], env=[partial(Track, 1.0), partial(Track, 2.0)])
    sources = ["a.zip", "Hopper-v5/plain", "b.zip"]
    found = importers.contexts(sources, importers.Context(), [], ["a.pkl", "b.pkl"])
    assert [context.vecnormalize for context in found] == ["a.pkl", None, "b.pkl"]


def test_a_check_that_cannot_be_made_says_so_in_its_summaries(run, refused):
    run(tracker(), attack=Prepared)
    run(linear(1, 1), out="new")
    words = "check", "--baseline", "old", "--agent", "tests.support:tracker"
    assert "would be lost" in refused(*words, "--out", "new")
    shutil.rmtree("old/replay")
    assert "whole folder" in refused(*words)
    assert "whole folder" in Path("results/check/summary.md").read_text()
    assert 'failures="1"' in Path("results/check/junit.xml").read_text()


def test_namesakes_are_merged_under_their_runs_names(run):
    run(tracker())
    run(linear(1, 1), out="new")
    assert set(robench.report("old", "new").leaderboard.agent) == {"old/Sequential", "new/Sequential"}
    with pytest.raises(robench.InputError, match="both hold"):
        robench.report("old", "old")
