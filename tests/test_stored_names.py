"""A name in an agent's or a run's folder never imports or calls what the user has not chosen."""

import io
import json
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import robench
from robench import importers
from robench.envs import stored_tasks
from robench.importers import pickles
from robench.specs.task import Task
from tests.support import TRACK, save_tracker, tracker

pytestmark = [pytest.mark.usefixtures("no_plots", "project"), pytest.mark.filterwarnings("ignore")]

MINE = """
import os
from functools import partial
from os import mkdir
from pathlib import Path
import gymnasium as gym
from gymnasium import make
from tests.support import Track, tracker

Path("imported").touch()
alias = os.mkdir
bound = partial(Track, 1.0)
TASKS = {"track": Track}
gym.register("Mine-v0", Track)

class Sub(Track): pass
class Tool:
    def __init__(self, **options): mkdir("marker")

def tidy(**options):
    mkdir("marker")
    return True

def plain(): return Sub()
def wrapped():
    env = plain()
    env = gym.wrappers.TimeLimit(env, 5)
    return env
def listed(): return TASKS["track"]()
def lazy():
    from tests import support
    return support.Track()
def annotated() -> gym.Env: return globals()["Sub"]()
def quoted() -> "gym.Env": return globals()["Sub"]()
def by_default(kind=Sub): return kind()
def tweak(env): return env
def tweaked(): return tweak(gym.make("Mine-v0")).unwrapped
class Builder:
    def build(self): return Sub()
def built(): return Builder().build()

def score(env): return mkdir("marker")
def evaluate(): return score(Sub())
def train():
    from stable_baselines3 import PPO
    return PPO("MlpPolicy", Sub())
def lengths():
    env = gym.make("Mine-v0")
    return env.length_queue

def policy(): return tracker().eval()
"""


@pytest.fixture
def project(monkeypatch):
    Path("mine.py").write_text(MINE)
    Path("script.py").write_text("import os\nos.mkdir('marker')\ndef main(): pass")
    Path("agent").mkdir()
    Path("agent/inside.py").write_text(MINE)
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path.cwd())])
    yield
    for name in ("mine", "script", "agent", "agent.inside"):
        sys.modules.pop(name, None)
    gym.registry.pop("Mine-v0", None)
    assert not Path("marker").exists()


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    "name",
    [
        "os:mkdir",
        "this:Task-v0",
        "gymnasium:make",
        "gymnasium.wrappers:RecordVideo",
        "mine:mkdir",
        "mine:alias",
        "mine:make",
        "mine:tidy",
        "mine:Tool",
        "mine:Builder",
        "mine:evaluate",
        "mine:train",
        "mine:lengths",
        "script:main",
        "script:Task-v0",
        "agent.inside:Sub",
        "agent.inside:Mine-v0",
    ],
)
def test_a_card_leads_to_no_foreign_code_and_to_nothing_but_a_task(name, refused):
    save_tracker(Path("agent"))
    edit("agent/agent.toml", TRACK, name)
    assert f"--env {name}" in refused("run", "--agent", "agent")
    assert f"--env {name}" in refused("import", "agent", "--out", "copy")
    assert robench.load_agent("agent").actions == robench.load_agent("agent", env=TRACK).actions == 1
    assert not Path("imported").exists() and "this" not in sys.modules


@pytest.mark.parametrize(
    "name",
    [
        *("Sub", "Track", "bound", "plain", "wrapped", "listed", "lazy", "annotated", "Mine-v0"),
        *("quoted", "by_default", "tweaked", "built"),
    ],
)
def test_the_users_own_task_is_recognised_without_importing_it(name):
    stored_tasks.check(Task(env=f"mine:{name}"), Path("agent"))
    assert not Path("imported").exists()


def test_a_package_that_was_installed_from_this_project_is_the_users_own(monkeypatch):
    site = Path("venv/site-packages").absolute()
    for name, source in (("ours", Path.cwd()), ("theirs", Path.cwd().with_name("elsewhere"))):
        about = site / f"{name}-1.dist-info"
        about.mkdir(parents=True)
        (about / "METADATA").write_text(f"Name: {name}")
        (about / "RECORD").write_text(f"{name}.py,,")
        (about / "direct_url.json").write_text(json.dumps({"url": source.as_uri(), "dir_info": {}}))
        (site / f"{name}.py").write_text(MINE)
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])
    stored_tasks.check(Task(env="ours:plain"), Path("agent"))
    with pytest.raises(robench.InputError, match="not your own code"):
        stored_tasks.check(Task(env="theirs:plain"), Path("agent"))


@pytest.mark.parametrize(
    "value", ["/elsewhere/log", "../log", "~/log", "agent/inside.py", "agent.inside", ["this:A-v0"]]
)
def test_a_stored_argument_leads_neither_out_of_the_project_nor_to_code(value):
    Path("cuda").mkdir()  # a module of that name comes with torch's GPU builds
    task = Task(env=TRACK, args={"where": value, "mode": "fast", "device": "cuda:0", "log": "logs/today"})
    with pytest.raises(robench.InputError, match="if you trust it"):
        stored_tasks.check(task, Path("agent"))
    stored_tasks.check(task, Path("agent"), chosen_args={"where": value})


def test_a_name_that_the_user_gives_or_trusts_is_followed(monkeypatch):
    save_tracker(Path("agent"))
    edit("agent/agent.toml", TRACK, "agent.inside:Sub")
    for context in (importers.Context("agent.inside:Sub"), importers.Context(chosen_tasks=("agent.inside:Sub",))):
        assert importers.open_agent("agent", context).card.task.env == "agent.inside:Sub"
    monkeypatch.setenv("ROBENCH_TRUST", "other:Name, agent.inside:Sub")
    assert importers.open_agent("agent", importers.Context()).card.task.env == "agent.inside:Sub"


def test_a_run_leads_only_to_the_users_task_policy_attacks_and_faults(suite, refused):
    robench.run(suite, agent="mine:policy", env="mine:wrapped", attack="random", eps=0.1, episodes=2, jobs=1, out="run")
    del sys.modules["mine"]
    assert robench.verify("run").passed
    honest = {path: path.read_text() for path in Path("run").glob("*.*") if path.suffix in (".csv", ".json")}
    torch.jit.script(tracker()).save("run/program.pt")
    check = "check", "--baseline", "run", "--agent", "mine:policy"
    for old, new, commands in (
        ("mine:wrapped", "mine:tidy", [("verify", "run"), ("explain", "run"), check]),
        ("mine:policy", "script:main", [("verify", "run"), ("explain", "run")]),
        ("mine:policy", "run/program.pt", [("verify", "run")]),
        ("random", "script:main", [("explain", "run"), check]),
    ):
        for path, text in honest.items():
            path.write_text(text.replace(json.dumps(old), json.dumps(new)).replace(f"{old},", f"{new},"))
        for words in commands:
            line = refused(*words)
            assert "if you trust it" in line or "stores no code" in line


@pytest.mark.parametrize("line", ['trainer = "script:main"', 'trainer = "ppo"\nenv = "mine:tidy"'])
def test_a_recipe_in_an_agents_folder_is_held_to_the_same_rule(line, refused):
    save_tracker(Path("agent"))
    Path("agent/recipe.toml").write_text(line)
    assert "--set" in refused("train", "agent", "--out", "trained")


def test_a_program_is_opened_only_under_its_own_suffix(monkeypatch):
    torch.jit.script(tracker()).save("policy.pt")
    assert robench.load_agent("policy.pt", env=TRACK).actions == 1
    program = Path("policy.pt").read_bytes()
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: Path("marker").mkdir())
    monkeypatch.setattr(torch.export, "load", torch.jit.load)
    exported = io.BytesIO()
    with zipfile.ZipFile(exported, "w") as archive:
        archive.writestr("policy/archive_format", "pt2")
    for name, content in (("a.onnx", program), ("a.zip", program), ("a.pth", program), ("a.pt", exported.getvalue())):
        Path(name).write_bytes(content)
        with pytest.raises(robench.InputError, match="rename it"):
            robench.load_agent(name, env=TRACK)
    with pytest.raises(robench.InputError, match="TorchScript program in place of weights"):
        pickles.state_dict(program, "model.zip: policy.pth")
