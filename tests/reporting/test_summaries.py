"""Methods, the overall rank and the self-audit, on runs whose returns are made up."""

from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from robench import Results, envs, stats
from robench.reporting import audit, captions, methods, paper, tables, text
from robench.specs.base import validate
from robench.specs.faults import FaultRecord
from robench.specs.manifest import AgentRecord, HugeEps, Manifest, RunSettings, WitnessFile
from robench.specs.suite import load_suite
from robench.specs.task import Task
from robench.storage.falsified import withdraw_falsified
from robench.storage.records import EpisodeRow, ReturnRow, Run

PROTOCOL = RunSettings(
    suite="s",
    budget_name="quick",
    budget=load_suite("mujoco-linf").budget("quick"),
    seed=0,
    action_mode="deterministic",
)


def agent(name, clean, attacked, env="A", method="m", **more):
    """`attacked` gives each attack's return at eps 1 and 2."""
    entry = AgentRecord(agent=name, method=method, task=Task(env=env), eps=(1, 2), attacks=tuple(attacked), **more)
    cells = [
        ("none", 0, clean),
        *((a, eps, mean) for a in attacked for eps, mean in zip((1, 2), attacked[a], strict=True)),
    ]
    return entry, [
        EpisodeRow(env, name, None, a, eps, seed, mean + seed - 2, 1) for a, eps, mean in cells for seed in range(5)
    ]


def run_of(*agents, **more):
    manifest = Manifest(protocol=PROTOCOL, agents=[entry for entry, _ in agents], versions={})
    return Run(manifest, [row for _, rows in agents for row in rows], [], Path(), **more)


def test_agents_of_one_method_are_grouped_over_their_seeds():
    worst = [0, 10, 20, 30, 1000]
    run = run_of(*(agent(f"s{i}", 100, {"x": (w, w), "y": (w + 5, w + 5)}, train_seed=i) for i, w in enumerate(worst)))
    row = methods.by_task(run)[1]
    assert (row.train_seeds, row.median_agent, row.iqm) == (5, "s2", scipy.stats.trim_mean(worst, 0.25))
    assert row.ci_low < row.iqm < row.ci_high
    pooled = tables.leaderboard(run)[-1]
    assert (pooled.train_seeds, pooled.attack, pooled.mean) == (5, "combined", np.mean(np.minimum(worst, 100)))


def test_the_overall_rank_normalises_each_task_and_needs_them_all():
    one, other = {"env": "A", "span": (0, 100)}, {"env": "B", "span": (-50, -10)}
    run = run_of(
        agent("p", 90, {"x": (60, 30)}, method="p", **one), agent("p", -10, {"x": (-50, -30)}, method="p", **other),
        agent("q", 50, {"x": (50, 50)}, method="q", **one), agent("q", -14, {"x": (-14, -14)}, method="q", **other),
        agent("r", 100, {"x": (100, 100)}, method="r", **one),
    )  # fmt: skip
    found = [(row.rank, row.method, round(row.score, 9), round(row.clean_score, 9)) for row in methods.overall(run)]
    assert found == [(1, "q", 0.7, 0.7), (2, "p", round((0.6 + 0.3 + 0 + 0) / 4, 9), 0.95), (None, "r", 1, 1)]


def ranks(run):
    return [(each.rank, each.entry.agent) for each in tables.standings(run)["A"]]


def test_a_high_clean_return_buys_no_rank_and_only_breaks_ties():
    run = run_of(
        agent("brittle", 4900, {"x": (52, 52)}, method="b", span=(0, 5000)),
        agent("robust", 900, {"x": (822, 822)}, method="r", span=(0, 5000)),
        agent("as robust", 1600, {"x": (822, 822)}, method="a", span=(0, 5000)),
    )
    assert ranks(run) == [(1, "as robust"), (2, "robust"), (3, "brittle")]
    assert [row.method for row in methods.overall(run)] == ["a", "r", "b"]


def test_the_median_agent_is_that_of_the_attacked_returns():
    run = run_of(agent("a", 5000, {"x": (1, 1)}), agent("b", 100, {"x": (2, 2)}), agent("c", 200, {"x": (3, 3)}))
    assert {row.median_agent for row in methods.by_task(run)} == {"b"}


def under_fault(name, clean, means):
    """`means` gives its return at the levels 0 and 1 of one fault."""
    fault = FaultRecord(parts=(), levels=(0, 1), unit="kg", meaning="a load")
    entry = AgentRecord(agent=name, method="m", task=Task(env="A"), eps=(), attacks=("load",), faults={"load": fault})
    cells = [("none", 0, clean), ("load", 0, means[0]), ("load", 1, means[1])]
    return entry, [EpisodeRow("A", name, None, *cell, seed, mean, 1) for *cell, mean in cells for seed in range(5)]


def test_faults_rank_by_the_levels_above_zero():
    run = run_of(under_fault("brittle", 900, (900, 10)), under_fault("robust", 100, (100, 90)))
    assert ranks(run) == [(1, "robust"), (2, "brittle")]


def test_an_older_run_whose_note_says_that_a_search_was_gaining_is_still_flagged():
    entry, rows = under_fault("a", 100, (100, 90))
    stored = run_of((entry, rows)).manifest.plain() | {"format_version": 2}
    stored["agents"][0]["faults"]["load"]["notes"] = ["", "from the left; the search was still gaining"]
    manifest = validate(Manifest, stored, Path("run.json"))
    assert manifest.agents[0].faults["load"].unconverged == (1,)
    assert [found.flag for found in audit.flags(Run(manifest, rows, [], Path()))] == ["search-not-converged"]


def test_an_agent_without_a_worst_case_ranks_last():
    run = run_of(
        agent("lost", 900, {"x": (800, 800)}, failed={"x": "it hung"}),
        agent("unattacked", 800, {"x": (800, 800)}, not_applicable={"x": "it cannot"}),
        agent("weak", 10, {"x": (1, 1)}),
    )
    assert ranks(run)[0] == (1, "weak")


def test_success_has_a_column_and_failure_stays_empty_where_nothing_shows_it():
    entry, rows = agent("a", 100, {"x": (50, 20)})
    unknown = tables.leaderboard(run_of((entry, rows)))
    assert {(row.success_rate, row.failure_rate, row.failure_ci_high) for row in unknown} == {(None, None, None)}
    assert Results(run_of((entry, rows))).leaderboard.failure_rate.dtype == float
    run = run_of((entry, [row._replace(success=row.total_reward >= 51 or None) for row in rows]))
    rates = [(row.success_rate, row.failure_rate) for row in tables.leaderboard(run) if row.attack in ("none", "x")]
    assert rates == [(1, 0), (0.4, 0.6), (0, 1)]
    assert tables.leaderboard(run)[0].success_ci_low == pytest.approx(0.025 ** (1 / 5))
    assert "40% succeed" in text.ranking(run) and r"(40\%)" in paper.latex(run)


@pytest.mark.parametrize(("deterministic", "success_rate"), [(True, 0.4), (False, 0.6)])
def test_the_worst_case_fails_where_any_attack_does_though_its_lowest_episode_succeeds(deterministic, success_rate):
    entry, rows = agent("a", 100, {"low": (9, 9), "x": (90, 90), "y": (90, 90)}, deterministic=deterministic)
    missed = {("x", 1, 0), ("x", 1, 1), ("y", 2, 4)}
    run = run_of((entry, [row._replace(success=(row.attack, row.eps, row.seed) not in missed) for row in rows]))
    worst = tables.leaderboard(run)[-1]
    assert (worst.attack, worst.mean, worst.success_rate) == ("combined", 9, success_rate)
    assert worst.failure_rate == pytest.approx(1 - success_rate)


def test_a_rate_is_never_rounded_to_none_or_all():
    shown = [captions.percent(share) for share in (0, 0.0004, 0.004, 0.005, 0.2, 0.995, 0.996, 0.9996, 1)]
    assert shown == ["0%", "0.04%", "0.4%", "0.5%", "20%", "99.5%", "99.6%", "99.96%", "100%"]


def test_a_baseline_keeps_the_witnesses_that_no_borrowed_attack_gave():
    files = [WitnessFile(eps=eps, seeds=range(5), file=f"w{eps}", sha256="") for eps in (1, 2)]
    run = run_of(agent("a", 100, {"x": (50, 40), "x@baseline": (60, 30)}, witnesses=files))
    assert [file.eps for file in run.select().manifest.agents[0].witnesses] == [1]


FIVE = dict.fromkeys(["random", "critic", "action", "sarsa", "sarsa_action", "search"], (9, 9))
TWO = dict.fromkeys(["random", "action", "search"], (9, 9))


@pytest.mark.parametrize(
    ("attacks", "words"),
    [
        ([FIVE], "the five published attacks"),
        ([TWO], "the published attacks that ran (random, action)"),
        ([FIVE, TWO], "the published attacks that each agent met"),
    ],
)
def test_a_caption_names_the_published_attacks_that_ran(attacks, words):
    run = run_of(*(agent(str(index), 10, own) for index, own in enumerate(attacks)))
    for shown in (text.ranking(run), paper.latex(run)):
        assert words in shown
        assert ("five" in shown) == (attacks == [FIVE])


def test_only_a_run_with_a_search_speaks_of_one():
    assert "search's luck" in " ".join(captions.reading(run_of(agent("a", 10, TWO))))
    assert "search" not in " ".join(captions.reading(run_of(agent("a", 10, {"random": (9, 9)}))))


def test_the_bootstrap_keeps_to_its_strata():
    assert stats.stratified_iqm([[0, 0], [10, 10]]) == (5, 5, 5)


@pytest.mark.parametrize(
    ("attacked", "more", "flag"),
    [
        ({"random": (90, 80), "x": (60, 40)}, {"huge_eps": HugeEps(eps=100, episodes=2, mean=5)}, None),
        ({"random": (50, 40), "x": (60, 40)}, {}, "random-wins"),
        ({"x": (40, 60)}, {}, "rises-with-eps"),
        ({"x": (60, 40)}, {"huge_eps": HugeEps(eps=100, episodes=2, mean=99)}, "huge-eps-harmless"),
        ({"x": (60, 40)}, {"constant": True}, "constant-policy"),
        ({"x": (60, 20)}, {}, "past-certificate"),
    ],
)
def test_each_sign_of_a_broken_evaluation_is_flagged(attacked, more, flag):
    run = run_of(agent("a", 100, attacked, **more), certified_returns=[ReturnRow("A", "a", 2, 0, 30.0, True)])
    run = withdraw_falsified(run)
    assert [found.flag for found in audit.flags(run)] == [flag] * bool(flag)
    assert run.certified_returns[0].certified_return == (None if flag == "past-certificate" else 30)


def test_a_certified_return_above_the_clean_one_is_withheld_at_every_eps():
    claims = [ReturnRow("A", "a", 1, 0, 99.0, True), ReturnRow("A", "a", 2, 0, 0.0, True)]
    run = run_of(agent("a", 100, {}), certified_returns=claims)
    assert [row.certified_return for row in withdraw_falsified(run).certified_returns] == [None, None]


def test_other_recipes_are_not_pooled_and_a_method_with_a_failed_agent_is_left_out():
    agents = [agent(f"s{i}", 9, {"x": (1, 1)}, train_seed=i, train_settings=key) for i, key in enumerate("aab")]
    assert {key[1]: len(group) for key, group in methods.groups(run_of(*agents)).items()} == {
        "m (recipe a)": 2,
        "m (recipe b)": 1,
    }
    assert not methods.groups(run_of(agents[0], agent("lost", 9, {}, failed={"x": "it hung"})))


@pytest.mark.parametrize(
    "listed", [t for s in ("mujoco-linf", "classic-linf") for t in load_suite(s).tasks], ids=lambda t: t.env
)
def test_a_span_begins_at_a_random_policys_return(listed):
    env, total = envs.make(Task(env=listed.env)), 0
    env.action_space.seed(0)
    for seed in range(12):
        ended = not env.reset(seed=seed)
        while not ended:
            _, reward, *ends, _ = env.step(env.action_space.sample())
            total, ended = total + reward, any(ends)
    assert total / 12 == pytest.approx(listed.span[0], abs=0.05 * (listed.span[1] - listed.span[0]))


def test_the_published_row_of_a_discrete_agent_counts_pgd():
    run = run_of(agent("a", 100, {"random": (99, 98), "pgd": (40, 30), "margin": (20, 10)}))
    published = [(row.mean, row.note) for row in tables.leaderboard(run) if row.attack == "published"]
    assert published == [(40, "pgd"), (30, "pgd")]
