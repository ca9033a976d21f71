"""Reward against eps: for each task, the agents' worst cases together, and each agent under every attack."""

import io
import math
import warnings
from collections.abc import Sequence

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robench.reporting.tables import LeaderboardRow, Standing, grid

MARKERS = "osD^vPX*<>"


def _curve(axes: Axes, rows: Sequence[LeaderboardRow], label: str, index: int) -> None:
    points = [(row.eps, row.mean, row.ci_low, row.ci_high) for row in rows if row.mean is not None]
    eps, mean, low, high = (
        [math.nan if value is None else value for value in side] for side in zip(*points, strict=True)
    )
    colour = colormaps["tab10"](index % 10)
    # A leading space keeps a name that begins with an underscore in the legend.
    axes.plot(eps, mean, color=colour, marker=MARKERS[index % 9], markersize=4, label=f" {label:.40}")
    axes.fill_between(eps, low, high, color=colour, alpha=0.15, linewidth=0)


def _finish(axes: Axes, title: str, values: Sequence[float]) -> None:
    axes.set(title=title, xlabel="eps")
    if len(values) <= 6:
        axes.set_xticks(values, [f"{eps:.3g}" for eps in values])
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(stream, format="png", dpi=100, metadata={"Software": None})
    return stream.getvalue()


@rc_context({"text.parse_math": False})
def worst_case(env: str, agents: list[Standing]) -> bytes:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    names = sorted(agent.entry.agent for agent in agents)
    for agent in agents:
        _curve(axes, list(agent.curve.values()), agent.entry.agent, names.index(agent.entry.agent))
    axes.set_ylabel("worst-case return (mean, 95% interval)")
    _finish(axes, f"{env:.60}", grid(agents))
    return _png(figure)


@rc_context({"text.parse_math": False})
def by_attack(env: str, agents: list[Standing]) -> bytes:
    across = min(len(agents), 4)
    down = math.ceil(len(agents) / across)
    figure = Figure(figsize=(0.8 + 3.6 * across, 0.4 + 3.2 * down), layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False)
    attacks = list(dict.fromkeys(attack for agent in agents for attack in agent.entry.attacks))
    for axes, agent in zip(panels.flat, agents, strict=False):
        for attack in agent.entry.played:
            rows = [row for row in agent.rows if row.attack == attack]
            _curve(axes, [agent.curve[0], *rows], attack, attacks.index(attack))
        if not agent.entry.played:
            _curve(axes, [agent.curve[0]], "clean", 0)
        _finish(axes, f"{agent.entry.agent:.36}", list(agent.curve))
    for axes in panels.flat[len(agents) :]:
        axes.set_visible(False)
    figure.suptitle(f"{env:.40}: each attack")
    figure.supylabel("return (mean, 95% interval)", fontsize="medium")
    return _png(figure)
