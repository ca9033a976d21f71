"""Facts about tasks and policies are declared or proved, and otherwise say what would declare them."""

import json
import pickle
import re
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv, MountainCarEnv
from torch import nn

import robench
from robench import zoo
from robench.envs import anatomy, clock, documented
from robench.planning import installation
from robench.storage import records
from tests.importers.policies import to_onnx
from tests.support import ROOT, linear

pytestmark = pytest.mark.usefixtures("no_plots", "full_side_work")


class Repeat(gym.Wrapper):
    """Repeats each action as often as one of `counts` says."""

    def __init__(self, env, *counts):
        super().__init__(env)
        self.counts = counts

    def step(self, action):
        for _ in range(self.np_random.choice(self.counts)):
            step = self.env.step(action)
            if step[2] or step[3]:
                break
        return step


class Climb(gym.Env):
    """Its input counts the steps, and is also its reward. It ends once the actions sum to 20, or is cut at 10 steps."""

    observation_space = gym.spaces.Box(0, 99, (1,))
    action_space = gym.spaces.Box(0, 9, (1,))
    dt = 0.001  # of its physics
    tau = 0.4  # of a filter

    def __init__(self, goal=20):
        self.goal = goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.height = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        self.height += float(action[0])
        return np.float32([self.steps]), float(action[0]), self.height >= self.goal, self.steps == 10, {}


class TimedClimb(Climb):
    step_seconds = 0.01


class HeavyCartPole(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.gravity = 20


class CartPoleWithGoal(CartPoleEnv):
    def step(self, action):
        observation, reward, fell, truncated, info = super().step(action)
        return observation, reward, fell or observation[0] > 1, truncated, info


CLIMB = f"{__name__}:Climb"


def write_suite(line, tables='[faults.delay]\nlevels = [40]\nunit = "ms"'):
    Path("suite.toml").write_text(f'kind = "faults"\n{line}\n{tables}\n')
    return "suite.toml"


@pytest.mark.parametrize(
    ("make", "seconds", "source"),
    [
        (lambda: gym.make("Hopper-v5"), 0.008, "proved"),
        (lambda: gym.make("Hopper-v5", frame_skip=5), 0.01, "proved"),
        (lambda: Repeat(gym.make("InvertedPendulum-v5"), 3), 0.12, "proved"),
        (lambda: Repeat(gym.make("CartPole-v1"), 2), 0.04, "declared"),
        (lambda: Repeat(TimedClimb(), 2), 0.02, "declared"),
        (HeavyCartPole, 0.02, "declared"),
        (lambda: Repeat(gym.make("Reacher-v5"), 2, 3), None, None),
        (lambda: Repeat(TimedClimb(), 1, 2), None, None),
        (CartPoleWithGoal, None, None),
        (Climb, None, None),
    ],
)
def test_a_step_lasts_from_one_action_to_the_next(make, seconds, source):
    with make() as env:
        fact = clock.step_length(env, clock.time_steps(env))
    assert ((fact.value, fact.source) if fact else (None, None)) == (seconds, source)


def test_the_time_limit_counts_the_agents_steps():
    with Repeat(gym.make("Pendulum-v1"), 3) as env:
        assert clock.time_limit(env, clock.time_steps(env)).value == 67
        env.reset(seed=0)
        assert [env.step(np.zeros(1))[3] for _ in range(67)] == [False] * 66 + [True]


@pytest.mark.parametrize(
    ("make", "meaning"),
    [
        (lambda: gym.wrappers.ClipAction(gym.make("Hopper-v4")), "failure"),
        (partial(gym.make, "MountainCarContinuous-v0"), "success"),
        (MountainCarEnv, "success"),
        (HeavyCartPole, "failure"),
        (CartPoleWithGoal, None),
        (lambda: Repeat(CartPoleEnv(), 2), None),
        (type("CartPoleEnv", (Climb,), {}), None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_an_early_end_is_known_for_gymnasiums_own_steps_alone(make, meaning):
    with make() as env:
        assert documented.termination(env) == meaning


def test_inputs_that_a_wrapper_changes_lose_gymnasiums_units():
    env = gym.make("CartPole-v1")
    in_degrees = gym.wrappers.TransformObservation(env, np.degrees, None)
    assert [part.unit for part in anatomy.sensors_of(env)] == ["m", "m/s", "rad", "rad/s"]
    assert [part.unit for part in anatomy.sensors_of(in_degrees)] == [None] * 4


def test_a_time_is_refused_until_the_line_of_the_error_is_added():
    options = {"agent": linear(1), "env": CLIMB, "env_args": {"goal": 99}, "episodes": 2, "jobs": 1}
    with pytest.raises(robench.InputError, match="length of a step is unknown") as refusal:
        robench.run(write_suite(""), **options)
    line = re.search(r"tasks = .*", str(refusal.value))[0].replace("SECONDS", "0.02")
    results = robench.run(write_suite(line), **options)
    late = results.episodes.query("attack == 'delay'")["return"]
    assert late.tolist() == [sum(range(10 - 2))] * 2
    (record,) = records.load_manifest(results.folder).agents
    assert record.task_facts.step_seconds.plain() == {"value": 0.02, "source": "declared", "basis": "the suite suite"}


def test_a_suite_may_not_contradict_the_simulator():
    suite = write_suite('tasks = [{ env = "InvertedPendulum-v5", step_seconds = 0.02 }]')
    with pytest.raises(robench.InputError, match=r"lasts 0\.04 s by MuJoCo.* 0\.02 s by the suite"):
        robench.describe("InvertedPendulum-v5/convex", suite=suite)


@pytest.mark.parametrize(
    ("declaration", "rates"),
    [(', termination = "success"', [0, 1]), (', termination = "failure"', [1, 0]), ("", [np.nan, np.nan])],
)
def test_a_declared_termination_decides_what_failed(declaration, rates):
    line = f'tasks = [{{ env = "{CLIMB}", eps = 1, scale.state = 1{declaration} }}]'
    robench.run(write_suite(line, "[faults.weak_motors]\nlevels = [1]"), agent=linear(1), env=CLIMB, jobs=1, out="run")
    board = robench.report("run").leaderboard.set_index("attack")
    np.testing.assert_array_equal(board.failure_rate[["none", "weak_motors"]], rates)


def test_an_older_run_knows_an_early_end_by_the_id_of_a_stock_task():
    shutil.copytree(ROOT / "tests/released/c6bc08c/run", "run")
    assert records.load_manifest(Path("run")).agents[0].task_facts.termination.value == "failure"
    content = json.loads(Path("run/run.json").read_text())
    content["agents"][0]["task_sample"] = [1.0]  # the user's own task, under that id
    Path("run/run.json").write_text(json.dumps(content))
    assert records.load_manifest(Path("run")).agents[0].task_facts.termination is None


def test_an_older_data_sheet_still_knows_the_length_of_a_step():
    release = ROOT / "tests/released/c6bc08c"
    (record,) = records.load_manifest(release / "fault-run").agents
    sheet = record.faults["push"].model_copy(update={"step_seconds": None, "stated": "0.3 m/s of worst push"})
    (push,) = installation.install(zoo.load(release / "ppo"), record, sheet).installed
    assert push.robot.step_seconds == 0.04


def test_an_export_declares_nothing_of_its_outputs():
    to_onnx(nn.Linear(4, 1), torch.zeros(1, 4))
    told = robench.describe("policy.onnx", env="InvertedPendulum-v5").policy
    assert told.format.value == "onnx"
    assert told.action.basis.startswith("robench's rule")
    assert told.normaliser.source == "unknown"


def test_a_run_stores_what_describe_tells():
    release = ROOT / "tests/released/c6bc08c"
    told = robench.describe(release / "ppo", suite=release / "suite.toml")
    robench.run(release / "suite.toml", agent=release / "ppo", attack="random", episodes=2, jobs=1, out="run")
    (record,) = records.load_manifest(Path("run")).agents
    assert record.task_facts.plain() == told.task.plain()
    assert pickle.loads(pickle.dumps(record)).plain() == record.plain()
    assert [name for name, fact in (*told.task, *told.policy) if fact is None] == ["draws_at_random"]
    assert [fact and fact.value for _, fact in record.policy_facts] == [fact and fact.value for _, fact in told.policy]
    (sensors,) = told.task.sensors
    assert [sensor.unit for sensor in sensors.value] == ["m", "rad", "m/s", "rad/s"]
    assert told.task.random_after_reset.value is False
    assert told.policy.can_sample.value and told.policy.normaliser.value and told.policy.boundable.value


class Rounding(nn.Module):
    def forward(self, observations):
        return torch.round(observations * 8).sort(dim=1)[0] / 8


def rounding():
    return Rounding()


def test_the_command_shows_each_fact_with_its_source(command):
    result = command("describe", "--agent", f"{__name__}:rounding", "--env", CLIMB, "--env-arg", "goal=5")
    assert result.code == 0, result.err
    lines = {line.split("  ")[0]: " ".join(line.split()) for line in result.out.splitlines()}
    assert "? unknown" in lines["step, in seconds"] and "args.goal = 5, step_seconds" in lines["step, in seconds"]
    assert "? unknown" in lines["an early end means"] and "? unknown" in lines["sensors"]
    assert "clipped to [0, 9] declared" in lines["action"]
    assert " no proved" in lines["usable gradients"] and " no proved" in lines["can be bounded"]
    assert " proved" in lines["scale"]
    assert not Path("results").exists()


class Camera(Climb):
    observation_space = gym.spaces.Box(0, 255, (3, 48, 48), np.uint8)

    def reset(self, **options):
        return np.full((3, 48, 48), 9, np.uint8), super().reset(**options)[1]

    def step(self, action):
        return np.full((3, 48, 48), self.steps, np.uint8), *super().step(action)[1:]


def test_the_facts_about_images_stay_small():
    told = robench.describe(nn.Sequential(nn.Flatten(), linear(*[1e-4] * 3 * 48 * 48)), env=Camera)
    assert len(json.dumps([told.task.plain(), told.policy.plain()])) < 3000
    assert told.task.observations.value == "Box [3, 48, 48] from 0 to 255"
