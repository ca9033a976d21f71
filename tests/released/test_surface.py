"""Programs that follow the docs of c6bc08c run on. `surface.json` holds what those show, and `examples/` its own."""

import ast
import inspect
import json
import pkgutil
import runpy
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import typer
from torch import nn

import robench
from robench.attacks import Attack, Stage
from robench.cli.app import app
from robench.envs import snapshots
from robench.specs.poison import load_poison_suite
from robench.storage import records
from robench.studies.request import open_suite
from tests.support import TRACK, linear

RELEASE = Path(__file__).parent / "c6bc08c"
EXAMPLES = RELEASE / "examples"
SURFACE = json.loads((RELEASE / "surface.json").read_text())
pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def examples():
    """Copy the examples' modules, under names that today's examples do not take."""
    for path in EXAMPLES.glob("*.py"):
        shutil.copy(path, f"released_{path.name}")


def assert_takes(function, shown):
    """Check that a call with the `shown` arguments, such as "(a, *, b)", means the same, by place and by name."""
    then = ast.parse(f"def function{shown}: ...").body[0].args
    by_place = [argument.arg for argument in then.args]
    by_name = {argument.arg for argument in then.kwonlyargs}
    now = {} if isinstance(function, property) else dict(inspect.signature(function).parameters)
    now.pop("self", None)
    assert list(now)[: len(by_place)] == by_place, function
    assert all(now[name].kind.name == "POSITIONAL_OR_KEYWORD" for name in by_place), function
    assert by_name <= set(now), function
    if then.vararg:
        assert now.pop(then.vararg.arg).kind.name == "VAR_POSITIONAL", function
    added = now.keys() - by_place - by_name
    assert all(now[name].default is not inspect.Parameter.empty for name in added), function


@pytest.mark.parametrize("path", SURFACE["names"])
def test_a_documented_name_keeps_its_path_arguments_and_members(path):
    thing = pkgutil.resolve_name(path)
    shown = SURFACE["names"][path]
    if "arguments" in shown:
        assert_takes(thing, shown["arguments"])
    fields = {field for base in getattr(thing, "__mro__", ()) for field in inspect.get_annotations(base)}
    for attribute in shown.get("attributes", "").split():
        assert attribute in fields or hasattr(thing, attribute), attribute
    for member, arguments in shown.get("members", {}).items():
        if member not in fields:  # a property may have become a field
            assert_takes(getattr(thing, member), arguments)


def test_the_documented_types_are_also_names_of_robench():
    for path in SURFACE["names"]:
        thing = pkgutil.resolve_name(path)
        if "members" in SURFACE["names"][path] and not path.startswith("robench.training"):
            assert getattr(robench, thing.__name__) is thing


def test_every_command_keeps_its_flags():
    commands = typer.main.get_command(app).commands
    for name, flags in SURFACE["commands"].items():
        assert set(flags.split()) <= {flag for option in commands[name].params for flag in option.opts}, name


def test_the_example_suites_open():
    assert open_suite(EXAMPLES / "wide_search.toml").budget("standard").search.steps == 48_000
    assert open_suite(EXAMPLES / "data_sheet.toml").names[:3] == ["sheet", "encoders", "gyro"]
    assert list(load_poison_suite(EXAMPLES / "rare_reward.toml").agents) == ["trpo", "trpo-screened"]


def test_the_example_fault_runs(examples):
    backlash = "released_own_fault:Backlash"
    results = robench.run(RELEASE / "faults.toml", agent=RELEASE / "ppo", attack=backlash, episodes=2, jobs=1)
    assert sorted(set(results.episodes.eps)) == [0, 0.05, 0.1, 0.2]


def test_the_example_defence_trains(examples):
    recipe = (EXAMPLES / "own_defence.toml").read_text().replace('"own_defence:', '"released_own_defence:')
    Path("recipe.toml").write_text(recipe)
    small = {"steps": 128, "batch_size": 64, "envs": 2, "epochs": 1, "minibatches": 1, "robust.eps.steps": 64}
    card = robench.train("recipe.toml", out="agent", changes=small | {"eval_episodes": 1, "card_episodes": 1})
    assert card.method == "RandomDirection-Smoothness"


def test_the_example_agent_and_attacks_run(command, examples):
    torch.manual_seed(0)
    actor = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    torch.save({f"actor_mean.{name}": value for name, value in actor.state_dict().items()}, "ppo.cleanrl_model")
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    for seed in range(20):
        env.reset(seed=seed)
    runpy.run_path("released_cleanrl_agent.py")["save_statistics"](env)
    words = """--agent released_cleanrl_agent:policy --env released_cleanrl_agent:make_env --episodes 2 --eps 0.1
        --attack released_own_attack:Bias --attack released_own_attack:Freeze --jobs 1 --out run"""
    result = command("run", "--suite", EXAMPLES / "pendulum.toml", *words.split())
    assert result.code == 0, result.err
    episodes = records.load(Path("run")).episodes
    assert len({row.total_reward for row in episodes if row.seed == 0}) == 3  # clean, and each attack


def learn_sign(target, earlier):
    assert not earlier
    return {"sign": torch.ones(1)}


def learn_share(target, earlier):
    assert not earlier
    return {"share": torch.full([1], 0.5)}


class EveryHook(Attack):
    """Moves the observations by half of what it may, and uses each hook that an attack had."""

    batch_episodes = 2

    def __init__(self, target, prepared):
        super().__init__(target, prepared)
        self.twin = target.agent.make_env()
        self.twin.reset(seed=99)

    @classmethod
    def obstacle(cls, target):
        return "needs a small eps" if max(target.eps) > 1 else super().obstacle(target)

    @classmethod
    def stages(cls, target):
        return [Stage("sign", target.settings, learn_sign, alone=True), Stage("share", None, learn_share, alone=True)]

    def perturb(self, turn):
        for row, state in enumerate(turn.box.centre):
            snapshots.restore(self.twin, turn.snapshot(row))
            np.testing.assert_array_equal(self.twin.unwrapped.state, state)
        assert turn.noise().shape == turn.box.centre.shape and len(turn.streams) == len(turn.rows) == len(turn.eps)
        assert turn.mask is None and self.scores(turn, turn.box.centre).shape == (len(turn.rows), 1)
        return turn.box.centre + self.prepared["sign"] * self.prepared["share"] * turn.box.radius


def test_an_attack_of_ones_own_keeps_its_hooks(suite):
    def row(eps):
        board = robench.run(suite, agent=linear(1, 0), env=TRACK, attack=EveryHook, eps=eps, jobs=1).leaderboard
        return board[board.attack.str.endswith("EveryHook")].iloc[0]

    assert row(0.2)["mean"] == pytest.approx(10 * (1 - 0.1), abs=1e-4)
    assert "needs a small eps" in row(2).note
