"""The plot of smoothed agents: certified return from below, and attacked return from above."""

import math
from collections.abc import Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robench.storage.smoothing import SmoothingRow

CURVES = (
    ("attacked_mean", "attacked mean, 95% interval", "C3-o"),
    ("certified_mean", "certified mean", "C0-o"),
    ("attacked_median", "attacked median", "C1--s"),
    ("certified_median", "certified median", "C2--s"),
)


def _column(rows: Sequence[SmoothingRow], name: str) -> list[float]:
    return [math.nan if (value := getattr(row, name)) is None else value for row in rows]


def _draw(axes: Axes, rows: Sequence[SmoothingRow]) -> None:
    budgets = _column(rows, "eps")
    axes.axhline(rows[0].smoothed_return, color="grey", linestyle=":", label="mean without attack")
    for name, label, style in CURVES:
        if not all(map(math.isnan, values := _column(rows, name))):
            axes.plot(budgets, values, style, markersize=4, label=label)
    low, high = _column(rows, "attacked_ci_low"), _column(rows, "attacked_ci_high")
    axes.fill_between(budgets, low, high, color="C3", alpha=0.15, linewidth=0)
    axes.set_title(f"{rows[0].env:.24}/{rows[0].agent:.24}", fontsize="medium")
    axes.set_xlabel(f"l2 budget for the episode, in the {rows[0].units}'s scale")
    axes.grid(alpha=0.3)


@rc_context({"text.parse_math": False})
def bracket(rows: Sequence[SmoothingRow]) -> Figure:
    """A panel for each agent."""
    agents: dict[tuple[str, str], list[SmoothingRow]] = {}
    for row in sorted(rows, key=lambda row: (row.env, row.agent, row.eps)):
        agents.setdefault((row.env, row.agent), []).append(row)
    across = min(len(agents), 3)
    down = math.ceil(len(agents) / across)
    figure = Figure(figsize=(3 + 4.2 * across, 0.6 + 3.4 * down), layout="constrained")
    for number, own in enumerate(agents.values(), 1):
        _draw(figure.add_subplot(down, across, number), own)
    first = rows[0]
    figure.suptitle(f"Smoothed with sigma {first.sigma:g}: {first.episodes} episodes, confidence {first.confidence:g}")
    figure.supylabel("return", fontsize="medium")
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside right center", fontsize="small", frameon=False)
    return figure
