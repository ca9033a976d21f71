import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import robench
from robench.specs.faced import BORROWED, INCLUDED
from robench.storage import records
from robench.storage.records import CLEAN, WORST
from tests.support import TRACK

SUITE = f"""
kind = "poison"
informed = true
settings = {{ hidden = [8], value_hidden = [8], log_std = -1, gamma = 0.0, max_kl = 0.03 }}
agents = {{ plain = {{}}, filtered = {{ sever = {{ standout = 300 }} }} }}
tasks = [{{ env = "{TRACK}" }}]
budgets.standard = {{ train_seeds = 2, batches = 8, batch_size = 500, fractions = [0, 0.04] }}
"""


@pytest.fixture
def suite():
    Path("poison.toml").write_text(SUITE)
    return "poison.toml"


def test_the_filter_saves_what_the_poison_ruins(suite):
    results = robench.run(suite, jobs=1, out="run")
    board = results.leaderboard.set_index(["agent", "attack"])
    clean, ruined, saved = board["mean"][[("plain", "none"), ("plain", "worst"), ("filtered", "worst")]]
    # A poisoned run's return swings with the CPU's last bits, so this compares losses, with a wide margin.
    assert clean - ruined > 1 and clean - saved < (clean - ruined) / 2
    assert (board.train_seeds == 2).all() and set(results.episodes.train_seed) == {0, 1}
    seeds = results.episodes.query("agent == 'plain' and attack == 'flip'").groupby("train_seed")["return"].mean()
    reach = 12.7062 * seeds.sem()  # Student's t at one degree of freedom
    interval = board.loc["plain", "flip"][["ci_low", "ci_high"]].tolist()
    assert interval == pytest.approx([seeds.mean() - reach, seeds.mean() + reach], rel=1e-4, abs=1e-4)
    assert pd.read_csv("run/filter.csv").query("eps > 0").recall.item() > 0.8
    assert len(pd.read_csv("run/learning_curves.csv")) == 2 * 2 * 2 * 8
    assert robench.check("run", "run").passed and str(robench.report("run")) == str(results)

    # An attacker cannot choose among training runs: the lowest mean counts, even where another cell has a lower seed.
    run, made_up = records.load(Path("run")), {(CLEAN, 0): 1, (CLEAN, 1): 9, ("flip", 0): 5, ("flip", 1): 2}
    rows = [row._replace(total_reward=made_up[row.attack, row.train_seed]) for row in run.episodes]
    assert replace(run, episodes=rows).combined(run.manifest.agents[0], 0.04) == [5, 2]

    episodes = pd.read_csv("run/episodes.csv")
    shutil.copytree("run", "worse")
    episodes.assign(**{"return": episodes["return"] * (0.1 + 0.3 * episodes.train_seed)}).to_csv("worse/episodes.csv")
    assert not robench.check("run", "worse").passed  # though two seeds are too few for any test
    Path("worse/run.json").write_text(Path("run/run.json").read_text().replace('"delta": 64.0', '"delta": 1.0'))
    with pytest.raises(robench.NotComparableError, match="poison flip"):
        robench.check("run", "worse")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--eps", 0.5], "below 0.5"),
        (["--eps", 1e-5], "no step"),
        (["--agent", "x"], "plain"),
        (["--attack", "pgd"], "flip"),
        (["--env", "Blackjack-v1"], "Tuple"),
    ],
)
def test_bad_options_are_refused(suite, refused, words, cause):
    assert cause in refused("run", "--suite", suite, *words)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((f'poisons."{name}" = {{}}', "rename") for name in (CLEAN, WORST)),
        *((f'poisons."{name}" = {{}}', "rename") for name in (f"a{BORROWED}b", f"{INCLUDED}flip")),
        ("budgets.big = { episodes = 1, train_seeds = 1, batches = 1, batch_size = 1e9, fractions = [0] }", "1000000"),
    ],
)
def test_bad_suites_are_refused(suite, refused, text, cause):
    Path(suite).write_text(SUITE + text)
    assert cause in refused("run", "--suite", suite)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('kind = "poison"', 'kind = "Poison"', "should be 'poison'"),
        ('kind = "poison"', "", "'kind' is missing"),
        ("batches = 8", "batches = 1_000_000", "100000"),
        ("train_seeds = 2, batches = 8", "train_seeds = 100, batches = 100_000", "a table would have"),
        ("2, batches = 8, batch_size = 500, fractions = [0, 0.04]", "100, batches = 8, batch_size = 500, "
         f"fractions = {[n / 200 for n in range(1, 51)]}", "training runs"),
        ("{ hidden = [8]", "{ hidden = [8192, 8192, 8192, 8192]", "weights"),
    ],
)  # fmt: skip
def test_a_wrong_kind_or_a_grid_that_is_too_large_is_refused(suite, refused, old, new, cause):
    Path(suite).write_text(SUITE.replace(old, new))
    assert cause in refused("run", "--suite", suite)


def test_a_screens_recall_is_reported(suite, no_plots):
    Path(suite).write_text(
        SUITE.replace("sever = { standout = 300 }", "screen = {}").replace("batches = 8", "batches = 1")
    )
    robench.run(suite, agent="filtered", attack="flip-scattered", episodes=1, jobs=1, out="run")
    assert pd.read_csv("run/filter.csv").query("eps > 0").recall.item() > 0.9
