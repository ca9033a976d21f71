"""The manual's commands run, cut down to the least work. Its links lead somewhere, and its reference is whole."""

import re
import shlex
from pathlib import Path

import gymnasium as gym
import pandas as pd
import pytest
import torch
import typer
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import robench
from robench.reporting.text import number
from scripts import api_reference
from tests.importers.policies import to_onnx
from tests.support import ROOT

README = ROOT / "README.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
# The files besides Markdown whose messages and comments may name a page of the manual.
SOURCES = """Makefile pyproject.toml .ci/run robench/**/*.py robench/**/*.jinja scripts/*.* examples/*.*
    recipes/*/*.toml threat_models/*.toml robots/*/*.toml agents/**/recipe.toml tests/*/*.py"""
POISON = """
kind = "poison"
agents = { trpo = {} }
tasks = [{ env = "Hopper-v5" }]
budgets.standard = { train_seeds = 1, batches = 1, batch_size = 100 }
"""
TINY = """
attacks = ["random"]
bounds = ["ibp"]
tasks = [{ env = "CartPole-v1", eps = 0.125, scale.state = [0.080, 0.512, 0.092, 0.773], floor.step = 0 }]
[budgets.quick]
episodes = 1
certified_states = 8
search_nodes = 20
search = { steps = 20 }
"""
# What is added to a command to make it quick. The first of these words that it holds decides.
SMALL = {
    "mujoco-poison": "--suite poison.toml --episodes 1 --jobs 1",
    "mujoco-faults": "--attack mass --eps 0.5 --episodes 2 --jobs 1",  # explaining a fault of the body needs no search
    "smoothing": "--episodes 4 --attacked-episodes 0 --jobs 1",
    "run": "--attack random --eps 0.1 --bounds ibp --episodes 2 --jobs 1",
    "check": "--jobs 1",
    "tolerance": "--episodes 2 --max-episodes 2 --jobs 1",
    "explain": "--jobs 1",
    "certify": "--states 8",
    "train": "--set steps=100 --set robust.eps.start_step=0 --set robust.eps.steps=50 --set card_episodes=1",
}


def read(path):
    return path.read_text(encoding="utf-8")


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", read(page), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("robench ")]


@pytest.fixture
def little_work(monkeypatch):
    """Shorten the episodes, and the probes and scans that no option limits."""
    for env, steps in {"Hopper-v5": 20, "Reacher-v5": 5, "CartPole-v1": 20, "InvertedPendulum-v5": 10}.items():
        monkeypatch.setattr(gym.spec(env), "max_episode_steps", steps)
    for name in ("CONFIRMING_STEPS", "MOST_CONVINCING", "MOST_SCANNED", "REACH"):
        monkeypatch.setattr(f"robench.studies.tolerance.{name}", 2)
    monkeypatch.setattr("robench.envs.branching.PROBED_STEPS", 8)
    monkeypatch.setattr("robench.training.loop.write_metrics", lambda *_, **__: None)


@pytest.mark.usefixtures("no_plots", "little_work")
@pytest.mark.parametrize("page", [p for p in PAGES if commands(p) and p != TUTORIAL], ids=lambda page: page.name)
def test_its_commands_run(page, command, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    named = {word for words in commands(page) for word in words}
    if "model.zip" in named:
        env = VecNormalize(make_vec_env("Hopper-v5"))
        env.save("vecnormalize.pkl")
        model = PPO("MlpPolicy", env, device="cpu", seed=0)
        model.save("model.zip")
        model.save("new_model.zip")
    if "policy.onnx" in named:
        to_onnx(torch.nn.Linear(11, 3), torch.zeros(1, 11))
    Path("poison.toml").write_text(POISON)
    for words in commands(page):
        if page == README and words in commands(ROOT / "docs" / "gate.md"):
            continue  # that page's test runs it
        small = next((options for word, options in SMALL.items() if word in words), "")
        if page.name == "robots.md" and "g1" not in words:
            small = "--help"  # they need a clone, and take minutes. tests/faults/test_margins.py plays short ones
        result = command(*words, *small.split())
        assert result.code == 0, (words, result.err)


@pytest.mark.usefixtures("no_plots", "little_work")
def test_the_tutorial_runs_from_top_to_bottom(command, monkeypatch):
    monkeypatch.setattr(PPO, "learn", lambda model, steps: model)
    Path("tiny.toml").write_text(TINY)
    robench.run("tiny.toml", agent="Hopper-v5/ppo-1", attack="random", eps=0.1, budget="quick", jobs=1, out="board")
    small = {
        "run": "--suite tiny.toml --jobs 1",
        "experiment": "--suite tiny.toml --seeds 1 --set steps=32 --set batch_size=32 --set epochs=1 --jobs 1",
        "rank": "--board board --jobs 1",
    }
    variables = {}
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", read(TUTORIAL), re.DOTALL):
        if language == "python":
            exec(block, variables)
            continue
        _, *words = shlex.split(block)
        result = command(*words, *small.get(words[0], "").split())
        assert result.code == 0, (words, result.out, result.err)
    assert "combined" in set(variables["leaderboard"].attack)
    assert len(variables["comparisons"]) == 2


def test_the_reference_is_current_and_explains_every_argument_and_flag():
    reference = api_reference.Reference()
    page = reference.page()
    assert not reference.gaps
    assert all(f"### `robench.{name}`" in page for name in robench.__all__)
    assert read(api_reference.PAGE) == page, "run python scripts/api_reference.py"


def test_the_reference_notices_what_is_not_explained():
    def play(agent, seed=0):
        """Play.

        Args:
            agent: Who plays.
            steps: An argument that is gone.
        """

    class Player:
        def rest(self):
            pass

    app = typer.Typer(add_completion=False)
    app.command()(play)
    reference = api_reference.Reference()
    list(reference.entry("play", play))
    list(reference.entry("Player", Player))
    list(reference.command("play", typer.main.get_command(app)))
    assert reference.gaps == [
        "play does not explain seed",
        "play explains steps, and takes none",
        "Player has no docstring",
        "Player.rest has no docstring",
        "robench play does not explain agent",
        "robench play does not explain --seed",
    ]


def test_the_reference_explains_a_recurring_argument_once():
    def play(seed, steps):
        """Play.

        Args:
            seed: The first seed.
            steps: How long to play.
        """

    def train(seed, steps):
        """Train.

        Args:
            seed: The first seed.
            steps: How long to train.
        """

    reference = api_reference.Reference()
    assert list(reference.entry("play", play))[-1] == "- `seed`: The first seed.\n- `steps`: How long to play."
    assert list(reference.entry("train", train))[-1] == "- `steps`: How long to train.\n- `seed`: As in `play`."


def leads_somewhere(path, anchor):
    if not (anchor and path.exists()):
        return path.exists()
    headings = re.findall(r"(?m)^#+ (.*)", read(path))
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_leads_somewhere():
    pages = [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("leaderboards/**/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read(page))]
    assert links
    assert not [
        f"{page}: {target}#{anchor}"
        for page, target, anchor in links
        if not leads_somewhere(page.parent / (target or page.name), anchor)
    ]


def test_every_page_that_a_message_or_comment_names_exists():
    files = [file for pattern in SOURCES.split() for file in ROOT.glob(pattern)]
    mentions = [(file, *found) for file in files for found in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", read(file))]
    assert mentions
    assert not [
        f"{file}: {page}#{anchor}" for file, page, anchor in mentions if not leads_somewhere(ROOT / page, anchor)
    ]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read(README)] == []


@pytest.mark.parametrize(
    ("page", "name", "version"), [("README.md", "mujoco-linf", "v5"), ("docs/results.md", "released-ppo", "v4")]
)
def test_the_headline_tables_are_the_leaderboards(page, name, version):
    board = pd.read_csv(ROOT / "leaderboards" / name / "leaderboard.csv").set_index(["env", "agent", "attack", "eps"])
    row = rf"(?m)^\| (\S+-{version}) \| (\S+) \| `([\w-]+)` \| (.*) \|$"
    rows = re.findall(row, read(ROOT / page))
    assert rows
    for env, eps, agent, figures in rows:
        cells = [("none", 0), ("published", float(eps)), ("combined", float(eps))]
        assert figures.split(" | ") == [number(board["mean"][env, agent, *cell]) for cell in cells]
