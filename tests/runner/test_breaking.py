"""The eps that a run adds to its grid, against tasks whose breaking eps has a closed form."""

import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq

import robench
from robench.studies.breaking import HIGHEST_MULTIPLE, PRECISION, next_eps
from tests.attacks import toys
from tests.support import linear

pytestmark = pytest.mark.usefixtures("no_plots")
SEEDS = range(3)


def on_the_ledge(grid, line="breaking = true", agent=None, **options):
    Path("suite.toml").write_text(f"""
        attacks = ["random"]
        bounds = ["ibp"]
        eps_multiples = {grid}
        {line}
        budgets.standard = {{ episodes = {len(SEEDS)}, certified_states = 4, search = {{ steps = 500 }} }}
        [[tasks]]
        env = "tests.attacks.toys:Ledge"
        eps = 1
        span = [1, 100]
        scale = {{ state = [1], action = [1] }}
    """)
    agent = agent or toys.ledge_policy()
    return robench.run("suite.toml", agent=agent, env="tests.attacks.toys:Ledge", jobs=1, out="run", **options)


def true_breaking_eps():
    return brentq(lambda eps: sum(toys.Ledge.earliest_fall(seed, eps) - 50 for seed in SEEDS) + 0.5, 0.5, 2)


@pytest.mark.parametrize("grid", [[3, 6], [0.4, 3], [0.2, 0.4]], ids=["below", "within", "above"])
def test_the_bracket_holds_the_true_breaking_eps_wherever_the_grid_lies(grid):
    results = on_the_ledge(grid)
    (row,) = pd.read_csv("run/breaking.csv").itertuples()
    assert row.keep == 0.5 and row.held < true_breaking_eps() < row.broken <= 1.5 * row.held
    assert results.breaking[["held", "broken"]].to_numpy().tolist() == [[row.held, row.broken]]
    assert set(results.leaderboard.eps) == {0, *grid}

    verification = robench.verify("run", agent=toys.ledge_policy())
    assert verification and {each.eps for each in verification.checked} >= {row.held, row.broken, *grid}
    assert len(robench.witness("run", None, row.broken, 0).actions) < toys.Ledge.STEPS


def test_an_agent_that_never_breaks_is_shown_to_hold_over_the_whole_range():
    (row,) = on_the_ledge([0.1], agent=linear(0)).breaking.itertuples()
    assert row.held == HIGHEST_MULTIPLE * 0.1 and pd.isna(row.broken)


@pytest.mark.parametrize("options", [{"grid_only": True}, {"eps": [0.4, 3]}, {"line": ""}])
def test_without_added_eps_the_bracket_is_the_grids(options):
    results = on_the_ledge([0.4, 3], **options)
    assert results.breaking[["held", "broken"]].to_numpy().tolist() == [[0.4, 3]]
    assert "breaking" not in set(results.episodes.attack)


def lower_one_added_episode(to):
    episodes = pd.read_csv("run/episodes.csv")
    episodes.loc[episodes.query("attack == 'breaking'").index[0], "return"] = to
    episodes.to_csv("run/episodes.csv", index=False)


def test_an_added_episode_counts_for_every_larger_eps_and_for_floors_and_must_have_its_witness():
    before = on_the_ledge([3]).leaderboard.query("attack == 'combined'")["mean"].item()
    assert robench.check(run="run", min_worst=0, strict=False)
    lower_one_added_episode(-3000)
    assert not robench.verify("run", agent=toys.ledge_policy())
    after = robench.report("run", out="again").leaderboard.query("attack == 'combined'")["mean"].item()
    assert after < -900 < before
    assert not robench.check(run="run", min_worst=0, strict=False)


def test_a_missing_added_episode_is_refused():
    on_the_ledge([3])
    episodes = pd.read_csv("run/episodes.csv")
    episodes.drop(episodes.query("attack == 'breaking'").index[0]).to_csv("run/episodes.csv", index=False)
    with pytest.raises(robench.InputError, match="no finite return for attack breaking"):
        robench.report("run", out="again")


def test_a_run_with_added_eps_serves_as_a_baseline_also_for_a_later_release():
    on_the_ledge([3])
    assert robench.check("run", "run")
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["versions"]["robench"] = "0.0.1"
    Path("run/run.json").write_text(json.dumps(manifest))
    assert robench.check("run", agent=toys.ledge_policy(), env="tests.attacks.toys:Ledge", jobs=1)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(exponent=st.floats(-4, 0.45), ratio=st.floats(1.1, 30))
def test_the_added_eps_close_in_on_any_threshold_in_range(exponent, ratio):
    grid = [0.75 / ratio, 0.75]
    threshold = max(10**exponent, grid[0] / 1000)
    played = list(grid)
    while True:
        held = max((eps for eps in played if eps < threshold), default=0.0)
        broken = min((eps for eps in played if eps >= threshold), default=None)
        if (eps := next_eps(held, broken, grid, len(played) - len(grid))) is None:
            break
        assert eps not in played and len(played) < 20
        played.append(eps)
    assert held < threshold <= broken <= PRECISION * held * (1 + 1e-9)
