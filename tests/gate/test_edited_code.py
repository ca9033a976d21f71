"""An edit to the code or the model that a run uses is noticed, and no other edit is."""

import importlib
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec, WrapperSpec

import robench
from robench import importers, plugins
from robench.runner import task_identity
from robench.specs.manifest import changed_files
from robench.specs.poison import load_poison_suite
from robench.specs.task import Task
from robench.storage import code_fingerprint
from robench.studies import poison_request
from robench.studies.request import RunOptions
from tests.support import ROOT, TRACK, Track

pytestmark = pytest.mark.usefixtures("no_plots", "project")

FILES = {
    "both.py": """
import importlib
import torch
from torch import nn
from robench.attacks import Attack
from parts import settings, helpers
from tests.support import Track, tracker

WIDTH = 8

class Task(Track):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        if reward > 1e9:
            from parts.late import rare
            reward = rare() + importlib.import_module("parts.named").EXTRA + settings.BONUS
        return observation, reward, *rest

class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tracker()
    def forward(self, x):
        return helpers.limited(self.inner(x), WIDTH)

class Push(Attack):
    def perturb(self, turn):
        return helpers.side(turn.box)

torch.manual_seed(7)
trained = Policy()
trained.eval()

if __name__ == "__main__":
    print("demo 1", Task, Policy)
""",
    "parts/__init__.py": "",
    "parts/settings.py": "BONUS = 1\nLEARNING_RATE = 3\n",
    "parts/helpers.py": "def limited(x, width): return x.clamp(-width, 100)\ndef side(box): return box.upper\n",
    "parts/late.py": "from .deep import *\ndef rare(): return DEEP  # seldom\n",
    "parts/deep.py": "DEEP = 1\n",
    "parts/named.py": "EXTRA = 1\n",
    "parts/unused.py": "IDLE = 1\n",
}


def forget_modules():
    importlib.invalidate_caches()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("both", "parts")]:
        del sys.modules[name]


@pytest.fixture
def project(monkeypatch):
    Path("parts").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget_modules()


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))
    forget_modules()


def used():
    agent = importers.open_agent("both:Policy", importers.Context("both:Task"))
    attack = code_fingerprint.used_by([plugins.resolve("both:Push")])
    task = task_identity.behaviour(Task(env="both:Task"))
    files = {"task": task.files, "policy": agent.sources, "attack": attack.files}
    return files, {"task": task.key, "policy": agent.code, "attack": attack.key}


@pytest.mark.parametrize(
    ("file", "old", "new", "users"),
    [
        ("parts/settings.py", "BONUS = 1", "BONUS = 2", ["task"]),
        ("parts/settings.py", "BONUS = 1", "BONUS = 1\nBONUS += 1", ["task"]),
        ("parts/deep.py", "1", "2", ["task"]),
        ("parts/named.py", "1", "2", ["task"]),
        ("both.py", "1e9", "1e8", ["task"]),
        ("both.py", "class Policy", "Task.length = 3\nclass Policy", ["task"]),
        ("both.py", "WIDTH = 8", "WIDTH = 900", ["policy"]),
        ("parts/helpers.py", "100", "1000", ["policy"]),
        ("parts/helpers.py", "upper", "lower", ["attack"]),
        ("parts/settings.py", "RATE = 3", "RATE = 4", []),
        ("parts/late.py", "seldom", "hardly ever", []),
        ("both.py", "seed(7)", "seed(8)", []),
        ("parts/unused.py", "1", "2", []),
        ("both.py", "demo 1", "demo 2", []),
    ],
)
def test_an_edit_is_put_down_to_those_that_use_it(file, old, new, users):
    files_before, keys_before = used()
    edit(file, old, new)
    files, keys = used()
    assert {user: changed_files(files_before[user], files[user]) for user in files} == {
        user: [file] * (user in users) for user in files
    }
    if file != "both.py":  # any edit to a class's own file renews its jobs
        assert [user for user in keys if keys[user] != keys_before[user]] == users


def test_a_newly_imported_module_that_changes_the_task_is_noticed():
    before = used()[0]["task"]
    Path("parts/patch.py").write_text("from parts import settings\nsettings.BONUS = 9\n")
    edit("both.py", "import torch\n", "import torch\nimport parts.patch\n")
    assert changed_files(before, used()[0]["task"])


def test_keys_follow_the_code_in_memory_and_not_what_is_imported_so_far():
    first = used()
    importlib.import_module("parts.late")
    assert used() == first
    sys.modules["parts.settings"].BONUS = 5
    assert used()[1]["task"] != first[1]["task"]
    Path("parts/helpers.py").write_text(FILES["parts/helpers.py"].replace("upper", "lower"))
    not_reloaded = used()[1]["attack"]
    forget_modules()
    assert len({first[1]["attack"], not_reloaded, used()[1]["attack"]}) == 3


def test_the_gate_refuses_an_edited_task_or_attack_and_judges_an_edited_policy(suite):
    options = {"agent": "both:Policy", "env": "both:Task", "attack": "both:Push", "eps": 0.1, "jobs": 1}
    robench.run(suite, **options, out="old")
    assert str(Path.cwd()) not in Path("old/run.json").read_text()
    edit("both.py", "self.inner(x), WIDTH", "self.inner(x) + 1, WIDTH")
    assert "clean return" in [finding.check for finding in robench.check("old", agent="both:Policy", jobs=1).failures]
    for file, old, new in (("parts/helpers.py", "upper", "centre"), ("parts/deep.py", "1", "2")):
        edit(file, old, new)
        with pytest.raises(robench.NotComparableError, match=f"{file}.*new baseline"):
            robench.check("old", agent="both:Policy", jobs=1)
        edit(file, new, old)
    edit("parts/deep.py", "1", "2")
    robench.run(suite, **options, out="new")
    for compare in (robench.check, robench.report):
        with pytest.raises(robench.NotComparableError, match=r"parts/deep\.py"):
            compare("old", "new")


def test_explain_refuses_a_run_of_earlier_code(suite):
    robench.run(suite, agent="both:Policy", env="both:Task", attack="random", eps=0.1, episodes=2, jobs=1, out="run")
    for file, old, new in (("parts/deep.py", "1", "2"), ("parts/helpers.py", "100", "1000")):
        edit(file, old, new)
        with pytest.raises(robench.NotComparableError, match=file):
            robench.explain("run", jobs=1)
        edit(file, new, old)


def test_a_poison_run_notes_its_tasks_code():
    def record():
        suite = load_poison_suite(ROOT / "examples/rare_reward.toml")
        settings = poison_request.settings_of(suite, RunOptions("standard"), ())
        return poison_request.entries_of(suite, settings, (), ["both:Task"], ())[0]

    before = record()
    assert before.code_change(record().code) is None
    edit("parts/deep.py", "1", "2")
    assert "parts/deep.py" in before.code_change(record().code)


def configured(settings):
    return Track()


def assert_noticed(before, after):
    assert after.sample == before.sample
    assert after.key != before.key
    assert changed_files(before.files, after.files)


@pytest.mark.parametrize("settings", [str, lambda n: [1, n], lambda n: SimpleNamespace(limits={"fall": n})])
def test_other_settings_in_a_partial_are_noticed(settings):
    factories = [partial(configured, settings(n)) for n in (1, 1, 2)]
    before, again, after = (task_identity.behaviour(Task(env=TRACK), factory) for factory in factories)
    assert again == before
    assert_noticed(before, after)


def test_another_registration_of_an_id_is_noticed(monkeypatch):
    def registered(module, highest):
        Path(f"parts/{module}.py").write_text("from tests.support import Track\nclass Task(Track): pass")
        clip = WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"max_reward": highest})
        spec = EnvSpec("Mine-v0", f"parts.{module}:Task", additional_wrappers=(clip,))
        monkeypatch.setitem(gym.registry, spec.id, spec)
        forget_modules()
        return task_identity.behaviour(Task(env=spec.id))

    assert_noticed(registered("one", 5), registered("one", 6))
    assert_noticed(registered("one", 5), registered("other", 5))


def test_a_file_that_is_run_by_its_path_is_noticed():
    edit("parts/late.py", "return DEEP", "return __import__('runpy').run_path('parts/unused.py')['IDLE']")
    before = task_identity.behaviour(Task(env="both:Task"))
    edit("parts/unused.py", "1", "2")
    assert_noticed(before, task_identity.behaviour(Task(env="both:Task")))


def test_a_module_is_held_to_the_limit_on_actions(suite):
    def wide():
        env = Track()
        env.action_space = gym.spaces.Discrete(2**20 + 1)
        return env

    with pytest.raises(robench.InputError, match="limit is 1,048,576"):
        robench.run(suite, agent="both:Policy", env=wide)


MESH = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("robot/far.xml", "90 90", "91 90", "far.xml"),
        ("robot/meshes/rock.obj", "v 1 0 0", "v 2 0 0", "rock.obj"),
        ("robot/main.xml", "<size ", "<!-- a note --><size ", None),
    ],
)
def test_an_edit_to_any_file_of_a_model_is_noticed(file, old, new, changed):
    stock = Path(gym.__file__).with_name("envs") / "mujoco/assets/inverted_pendulum.xml"
    Path("robot/meshes").mkdir(parents=True)
    Path("robot/main.xml").write_text(stock.read_text().replace("</mujoco>", '<include file="far.xml"/></mujoco>'))
    Path("robot/meshes/rock.obj").write_text(MESH)
    Path("robot/far.xml").write_text(
        '<mujoco><compiler meshdir="meshes"/><asset><mesh name="rock" file="rock.obj"/></asset>'
        '<worldbody><geom type="mesh" mesh="rock" size="1 1 1" pos="90 90 0"/></worldbody></mujoco>'
    )
    task = Task(env="InvertedPendulum-v5", args={"xml_file": "./robot/main.xml"})
    before = task_identity.behaviour(task)
    edit(file, old, new)
    after = task_identity.behaviour(task)
    assert after.sample == before.sample and (after.key == before.key) == (changed is None)
    assert changed_files(before.files, after.files)[:1] == ([changed] if changed else [])
