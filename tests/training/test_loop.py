import csv
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import robench
from robench.specs.recipe import builtin_recipes
from robench.training.ddpg import DDPG
from robench.training.registry import load_recipe
from tests.support import TRACK

RECIPE = f"""
trainer = "sa-ddpg"
env = "{TRACK}"
steps = 3000
warmup_steps = 200
eval_every = 500
checkpoint_every = 500
actor_hidden = [16]
critic_hidden = [32, 32]
actor_lr = 3e-3
critic_lr = 1e-2
gamma = 0.0
envs = 4
updates_per_round = 1
"""
ROBUST = """
twin_critics = true
target_noise = 0.1
[robust]
strategies = ["actor_l2_reg", "adv_training"]
solver = "sgld"
sgld_steps = 1
adv_steps = 1
actor_weight = 1000
scale_by = "none"
eps = { end = 0.3, start_step = 1500, steps = 1000 }
"""


def recipe(text=RECIPE):
    Path("recipe.toml").write_text(text)
    return "recipe.toml"


def test_a_toy_task_is_learned_and_logged_and_can_be_fine_tuned():
    card = robench.train(recipe(), out="agent")
    assert card.training.clean_return > 9.3  # of 10; acting 0 gets 7.5
    with Path("agent/metrics.csv").open() as stream:
        assert [int(row["step"]) for row in csv.DictReader(stream)] == list(range(500, 3001, 500))
    assert Path("agent/learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert len(EventAccumulator("agent/tensorboard").Reload().Tensors("return")) == 6
    tuned = robench.train(recipe(), out="tuned", changes={"pretrained": "agent", "steps": 100})
    assert tuned.training.clean_return == card.training.clean_return
    assert robench.train("tuned/recipe.toml", out="again").training.clean_return == card.training.clean_return


def test_a_killed_robust_run_resumes_to_the_same_weights():
    path = recipe(RECIPE + ROBUST)
    process = subprocess.Popen([sys.executable, "-m", "robench", "train", path, "--out", "killed"])
    while not Path("killed/checkpoint.npz").exists() and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    assert process.wait() != 0
    card = robench.train(path, out="killed")
    robench.train(path, out="whole")
    assert Path("killed/weights.safetensors").read_bytes() == Path("whole/weights.safetensors").read_bytes()
    with Path("whole/metrics.csv").open() as stream:
        best_of_all = max(csv.DictReader(stream), key=lambda row: float(row["return"]))
    assert int(best_of_all["step"]) < 2500 <= card.training.best_step


def test_divergence_stops_the_run_and_keeps_the_checkpoint(command, monkeypatch):
    advance = DDPG.advance

    def diverge(trainer):
        advance(trainer)
        if trainer.step == 600:
            trainer.learner.groups["critics"].vector[:] = float("nan")

    words = "train", recipe(), "--out", "agent", "--set", "steps=1000"
    with monkeypatch.context() as patch:
        patch.setattr(DDPG, "advance", diverge)
        result = command(*words)
    assert result.code == 3 and "diverged" in result.err and "checkpoint.npz" in result.err
    assert command(*words).code == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--set", "stepz=5"], "did you mean 'steps'"),
        (["--set", "env=CartPole-v1"], "continuous actions"),
        (["--set", "pretrained=Hopper-v5/plain"], "set env and actor_hidden"),
        (["--set", "robust.strategies=['actor_reg']", "--set", "robust.eps.end=nan"], "eps must be"),
        (["--device", "abacus"], "not available"),
    ],
)
def test_bad_settings_are_refused(words, cause, refused):
    assert cause in refused("train", recipe(), "--out", "agent", *words)


def test_other_settings_do_not_resume_a_run(command, refused):
    assert command("train", recipe(), "--out", "agent", "--set", "steps=300").code == 0
    assert "other settings (seed)" in refused(
        "train", recipe(), "--out", "agent", "--set", "steps=300", "--set", "seed=1"
    )


def test_every_shipped_recipe_is_valid():
    loaded = {name: load_recipe(name, {})[0] for name in builtin_recipes()}
    assert all(name.startswith(recipe.env) for name, recipe in loaded.items())
    assert sum("paper" in name for name in loaded) == 30
