"""The plot of smoothed agents: certified return from below, and attacked return from above."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robench.reporting import drawing
from robench.reporting.grouping import grouped
from robench.storage.smoothing import SmoothingRow

CURVES = (
    ("attacked_mean", "attacked mean, 95% interval", "C3-o"),
    ("certified_mean", "certified mean", "C0-o"),
    ("attacked_median", "attacked median", "C1--s"),
    ("certified_median", "certified median", "C2--s"),
)


def _draw(axes: Axes, rows: Sequence[SmoothingRow]) -> None:
    budgets = [row.eps for row in rows]
    axes.axhline(rows[0].smoothed_return, color="grey", linestyle=":", label="mean without attack")
    for name, label, style in CURVES:
        values = drawing.gapped([getattr(row, name) for row in rows])
        if not np.isnan(values).all():
            axes.plot(budgets, values, style, markersize=4, label=label)
    low = drawing.gapped([row.attacked_ci_low for row in rows])
    high = drawing.gapped([row.attacked_ci_high for row in rows])
    axes.fill_between(budgets, low, high, color="C3", alpha=0.15, linewidth=0)
    axes.set_title(f"{rows[0].env:.24}/{rows[0].agent:.24}", fontsize="medium")
    axes.set_xlabel(f"l2 budget for the episode, in the {rows[0].units}'s scale")
    axes.grid(alpha=0.3)


@drawing.styled()
def bracket(rows: Sequence[SmoothingRow]) -> Figure:
    """Plot a panel for each agent."""
    agents = grouped(sorted(rows, key=lambda row: (row.env, row.agent, row.eps)), lambda row: (row.env, row.agent))
    across = min(len(agents), 3)
    down = math.ceil(len(agents) / across)
    figure = Figure(figsize=(3 + 4.2 * across, 0.6 + 3.4 * down), layout="constrained")
    for number, own in enumerate(agents.values(), 1):
        _draw(figure.add_subplot(down, across, number), own)
    first = rows[0]
    figure.suptitle(f"Smoothed with sigma {first.sigma:g}: {first.episodes} episodes, confidence {first.confidence:g}")
    figure.supylabel("return", fontsize="medium")
    drawing.legend(figure)
    return figure
