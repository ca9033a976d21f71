"""The curve, the breaking eps and the marks of doubt, from a run whose returns are set by hand."""

from dataclasses import replace

import pytest

from robench.reporting import export, page, plots, tables, text, tolerances
from robench.specs.manifest import Convergence
from robench.storage import records
from tests.support import ROOT

GRID = {0.4: 200, 0.8: 100}
ADDED = {0.05: 950, 0.1: 700, 0.14: 300}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    stored = records.load(ROOT / "tests/released/c6bc08c/run")
    (entry,) = stored.manifest.agents
    cells = [("none", 0.0, 1000), *(("breaking", *point) for point in ADDED.items())]
    cells += [("search", *point) for point in GRID.items()] + [("random", eps, 900) for eps in GRID]
    episodes = [
        row._replace(attack=attack, eps=eps, total_reward=mean)
        for attack, eps, mean in cells
        for row in stored.rows(entry, "none", 0)
    ]
    gaining = Convergence.model_construct(eps=0.8, late_gain=90, settled=False)
    played = {"attacks": ("random", "search"), "eps": tuple(GRID), "added_eps": tuple(ADDED), "not_applicable": {}}
    entry = entry.model_copy(update=played | {"convergence": (gaining,), "span": (0, 1000), "huge_eps": None})
    manifest = stored.manifest.model_copy(update={"agents": (entry,)})
    return replace(stored, manifest=manifest, episodes=episodes, folder=tmp_path_factory.mktemp("curves"))


def test_only_near_points_are_joined_and_added_ones_are_hollow(run):
    ((env, agents),) = tables.standings(run).items()
    (axes,) = plots._worst_case(run, env, agents, *tables.threats_of(agents)).axes
    in_data = [line for line in axes.lines if line.get_transform() == axes.transData]

    def points(wanted):
        return [dict(line.get_xydata().tolist()) for line in in_data if wanted(line)]

    assert axes.get_xscale() == "log"
    assert points(lambda line: line.get_linestyle() == "-") == [{0.1: 700, 0.14: 300}]
    assert points(lambda line: line.get_markerfacecolor() == "white") == [ADDED]
    assert points(lambda line: line.get_alpha()) == [{0.4: 900, 0.8: 900}]
    assert [0.1, 0.14] in [list(line.get_xdata()) for line in axes.lines if line not in in_data]


def test_every_table_has_the_breaking_eps_beside_the_grid(run):
    for content in (text.ranking(run), *export.printed(run).values(), page.without_plots(run)):
        assert "0.1 to 0.14" in content and "eps 0.4" in content and "eps 0.14" not in content


def test_the_pages_tolerance_counts_the_added_eps_and_the_gates_does_not(run):
    (entry,) = run.manifest.agents
    (shown,) = tolerances.of_agent(run, entry, ())
    assert (shown.tolerated, shown.broken) == (0.05, 0.1)
    assert tolerances.on_grid(run, entry, "combined").broken == 0.4


def test_a_doubt_is_marked_beside_its_own_figure(run):
    content = page.without_plots(run)
    assert '<b>100</b><span class="mark"' in content and '<b>200</b><span class="mark"' not in content


def test_work_that_failed_shows_in_place_of_the_worst_case(run):
    entry = run.manifest.agents[0].model_copy(update={"failed": {"search": "no memory"}, "added_eps": None})
    failed = replace(run, manifest=run.manifest.model_copy(update={"agents": (entry,)}))
    content = page.without_plots(failed)
    assert "Failed: no memory" in content and content.count('<span class="failed">failed') == len(GRID)
    assert "Breaking eps" not in content
