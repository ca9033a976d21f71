"""Tables and plots for a paper."""

import shutil
import subprocess
from pathlib import Path
from statistics import fmean, stdev

import pytest
from PIL import Image

import robench
from robench.reporting import plots, tables
from robench.storage import records
from tests.support import ROOT

SUITE = """
name = "a_suite"
attacks = ["random", "action"]
bounds = ["ibp"]
[budgets.standard]
certified_states = 4
episodes = 2
search.steps = 0
[[tasks]]
env = "Hopper-v5"
args.max_episode_steps = 30
eps = 0.3
scale.state = 1
published.ppo = { clean = 3167, worst = 636, source = "Smith & Jones, 100% sure_of it" }
"""
DOCUMENT = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{%s}\end{document}"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Two methods with two training seeds each, and an agent alone whose name LaTeX would trip over."""
    root = tmp_path_factory.mktemp("paper")
    (root / "suite.toml").write_text(SUITE)
    card = shutil.copytree(ROOT / "agents/Hopper-v5/trpo", root / "odd") / "agent.toml"
    card.write_text(card.read_text().replace('name = "trpo"', r"name = '[a]_b%#{\x}$^~&'"))
    agents = [f"Hopper-v5/{method}-{seed}" for method in ("ppo", "sa-ppo") for seed in (0, 1)]
    options = {"env_args": {"max_episode_steps": 30}, "eps": [0.1, 0.3], "jobs": 1, "out": root / "run"}
    return robench.run(root / "suite.toml", agent=[*agents, root / "odd"], **options)


def test_a_row_is_a_method_and_a_column_an_attack(results):
    latex = (results.folder / "tables.tex").read_text(encoding="utf-8")
    (table,) = [part for part in latex.split(r"\begin{table}") if "{tab:a_suite:Hopper-v5:eps-0p3}" in part]
    header, *rows = [line.removesuffix(r" \\").split(" & ") for line in table.splitlines() if line.endswith(r"\\")]
    cells = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert header[:6] == ["Method", "Seeds", "Clean", "random", "action", "Worst case"]
    episodes = results.episodes.query("attack == 'action' and eps == 0.3")
    means = episodes.groupby("agent")["return"].mean()
    seeds = [means["ppo-0"], means["ppo-1"]]
    assert rf"{fmean(seeds):.1f} $\pm$ {stdev(seeds):.1f}" in cells["ppo"]["action"]
    assert {name for name in cells if "textbf" in cells[name]["action"]} == {"ppo", "sa-ppo"}  # two seeds tell little
    assert (cells["ppo"]["Published clean"], cells["ppo"]["Published worst case"]) == ("3167", "636")
    assert "over training seeds" in table and "nterquartile mean" in latex


def test_the_latex_compiles_and_fits_the_line(results):
    if shutil.which("pdflatex") is None:
        pytest.skip("pdflatex is not on the PATH")
    shutil.copy(results.folder / "tables.tex", "tables.tex")
    Path("paper.tex").write_text(DOCUMENT % "tables")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout and Path("paper.pdf").exists()


def test_seeds_plot_as_one_line_with_its_intervals_at_print_resolution(results):
    run = records.load(results.folder)
    (axes,) = plots.figures(run, "Hopper-v5", tables.standings(run)["Hopper-v5"])[""].axes
    assert len(axes.get_legend_handles_labels()[1]) == 3 and len(axes.collections) >= 2
    with Image.open(results.folder / "Hopper-v5.png") as image:
        assert round(image.info["dpi"][0]) == 300 and image.width >= 1500
    assert (results.folder / "Hopper-v5.pdf").read_bytes().startswith(b"%PDF")


def test_one_eps_plots_as_bars(no_plots):
    results = robench.run(agent="Reacher-v5/plain", attack="random", eps=0.1, episodes=2, jobs=1)
    run = records.load(results.folder)
    agents = tables.standings(run)["Reacher-v5"]
    (axes,) = plots._worst_case(run, "Reacher-v5", agents, *tables.threats_of(agents)).axes
    sizes = {round(size, 6) for bar in axes.patches for size in (bar.get_width(), bar.get_height())}
    assert {round(mean, 6) for mean in results.leaderboard["mean"]} <= sizes
