"""Programs written against release 0.1.0 run on. `surface.json` and `examples/` are that release's own."""

import importlib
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
from robench import moved
from robench.attacks import Attack, Stage
from robench.cli.app import app
from robench.envs import snapshots
from robench.storage import records
from tests.support import TRACK, linear

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "surface.json").read_text())
pytestmark = pytest.mark.usefixtures("no_plots")
MADE_BY_ROBENCH = ("Results", "Verdict", "Target", "Turn", "Trainer")  # so a program never calls their constructors


def test_every_module_imports():
    for name in set(SURFACE["modules"]) - {"robench.__main__"}:
        assert importlib.import_module(name).__name__.startswith("robench.")
    assert importlib.import_module("robench.weights") is importlib.import_module("robench.nn.weights")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("robench.never_there")


def test_every_moved_name_imports():
    for module, homes in moved.MOVED_NAMES.items():
        for entry in " ".join(homes.values()).split():
            assert hasattr(importlib.import_module(f"robench.{module}"), entry.partition("=")[0]), (module, entry)
    from robench.compute import linear as moved_linear

    from robench.nn import products
    from robench.specs import manifest

    assert moved_linear is products.linear and manifest.Entry is manifest.AgentRecord
    assert not hasattr(manifest, "never_there")


def assert_takes(function, arguments):
    """`arguments` maps each name to its kind, or lists positional ones. Any new argument must be optional."""
    kinds = arguments if isinstance(arguments, dict) else dict.fromkeys(arguments, "POSITIONAL_OR_KEYWORD")
    now = inspect.signature(function).parameters
    positional = [name for name, kind in kinds.items() if kind != "KEYWORD_ONLY"]
    assert list(now)[: len(positional)] == positional and set(kinds) <= set(now), function
    assert all(now[name].kind.name == kinds[name] for name in positional), function
    assert all(now[name].default is not inspect.Parameter.empty for name in now.keys() - kinds.keys()), function


@pytest.mark.parametrize("name", SURFACE["names"])
def test_a_public_name_keeps_its_arguments_and_members(name):
    thing, then = pkgutil.resolve_name(name), SURFACE["names"][name]
    if inspect.isfunction(thing) or (then["arguments"] and not name.endswith(MADE_BY_ROBENCH)):
        assert_takes(thing, then["arguments"])
    fields = {field for base in getattr(thing, "__mro__", ()) for field in inspect.get_annotations(base)}
    for member, arguments in then["members"].items():
        assert hasattr(thing, member) or member in fields, member
        if arguments:
            assert_takes(getattr(thing, member), arguments)


def test_every_command_keeps_its_flags():
    commands = typer.main.get_command(app).commands
    for name, flags in SURFACE["commands"].items():
        assert set(flags) <= {flag for option in commands[name].params for flag in option.opts}, name


def test_the_examples_run_as_they_were(command):
    for name in ("cleanrl_agent", "own_attack"):  # under names that today's examples do not take
        shutil.copy(HERE / f"examples/{name}.py", f"released_{name}.py")
    torch.manual_seed(0)
    actor = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    torch.save({f"actor_mean.{name}": value for name, value in actor.state_dict().items()}, "ppo.cleanrl_model")
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    for seed in range(20):
        env.reset(seed=seed)
    runpy.run_path("released_cleanrl_agent.py")["save_statistics"](env)
    words = """--agent released_cleanrl_agent:policy --env released_cleanrl_agent:make_env --episodes 2 --eps 0.1
        --attack released_own_attack:Bias --attack released_own_attack:Freeze --jobs 1 --out run"""
    result = command("run", "--suite", HERE / "examples/pendulum.toml", *words.split())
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
