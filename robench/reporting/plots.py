"""A task's plots: the agents' worst cases together, each attack, certified returns, and learning under poison."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from statistics import fmean

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from robench.reporting import captions, details
from robench.reporting.tables import LeaderboardRow, Standing, grid
from robench.storage.records import CLEAN, Run

KINDS = ("", ".attacks", ".certified", ".learning")  # as they stand in file names
MARKERS = "osD^vPX*<>"
_PLAIN_TEXT = rc_context({"text.parse_math": False})


def _curve(axes: Axes, rows: Sequence[LeaderboardRow], label: str, index: int) -> None:
    mean, low, high = (_gapped([getattr(row, name) for row in rows]) for name in ("mean", "ci_low", "ci_high"))
    eps, colour = [row.eps for row in rows], colormaps["tab10"](index % 10)
    # A leading space keeps a name that begins with an underscore in the legend.
    axes.plot(eps, mean, color=colour, marker=MARKERS[index % 9], markersize=4, label=f" {label:.40}")
    axes.fill_between(eps, low, high, color=colour, alpha=0.15, linewidth=0)


def _gapped(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def _over_eps(axes: Axes, run: Run, values: Sequence[float]) -> None:
    axes.set_xlabel(
        "poisoned fraction" if run.manifest.protocol.poisons else f"eps, in {captions.unit(run.manifest.protocol)}"
    )
    if len(values) <= 6:
        roomy = [eps for eps in values if eps == 0 or eps >= max(values) / 10]
        axes.set_xticks(roomy, [f"{eps:.3g}" for eps in roomy])


def _finish(axes: Axes, title: str) -> None:
    axes.set_title(title)
    axes.grid(alpha=0.3)


def _legend(figure: Figure) -> None:
    """One for all panels, beside them, where it hides no curve."""
    if lines := {str(line.get_label()): line for axes in figure.axes for line in axes.lines}:
        figure.legend(lines.values(), lines, loc="outside right center", fontsize="small", frameon=False)


def _worst_case(run: Run, env: str, agents: list[Standing]) -> Figure:
    figure = Figure(figsize=(7.2, 4), layout="constrained")
    axes = figure.subplots()
    names = sorted(agent.entry.agent for agent in agents)
    for agent in agents:
        _curve(axes, list(agent.curve.values()), agent.entry.agent, names.index(agent.entry.agent))
    axes.set_ylabel("worst-case return (mean, 95% interval)")
    _over_eps(axes, run, grid(agents))
    _finish(axes, f"{env:.60}")
    _legend(figure)
    return figure


def _panels(agents: list[Standing], title: str, label: str, draw: Callable[[Axes, Standing], None]) -> Figure:
    across = min(len(agents), 4)
    down = math.ceil(len(agents) / across)
    figure = Figure(figsize=(2.4 + 3.2 * across, 0.4 + 3.2 * down), layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False)
    for axes, agent in zip(panels.flat, agents, strict=False):
        draw(axes, agent)
        _finish(axes, f"{agent.entry.agent:.36}")
    for axes in panels.flat[len(agents) :]:
        axes.set_visible(False)
    figure.suptitle(title)
    figure.supylabel(label, fontsize="medium")
    _legend(figure)
    return figure


@_PLAIN_TEXT
def figures(run: Run, env: str, agents: list[Standing]) -> dict[str, Figure]:
    """Those of `KINDS` that apply."""
    attacks = list(dict.fromkeys(attack for agent in agents for attack in agent.entry.attacks))
    colours: dict[str, str] = {}

    def each_attack(axes: Axes, agent: Standing) -> None:
        for attack in agent.entry.played:
            _curve(
                axes,
                [agent.curve[0], *(row for row in agent.rows if row.attack == attack)],
                attack,
                attacks.index(attack),
            )
        if not agent.entry.played:
            _curve(axes, [agent.curve[0]], "clean", 0)
        _over_eps(axes, run, list(agent.curve))

    def bracket(axes: Axes, agent: Standing) -> None:
        _curve(axes, list(agent.curve.values()), "worst case found", 0)
        means = [details.certified_return(run, agent.entry, eps) for eps in agent.entry.eps]
        for name, label, style in (
            ("greedy", "greedy worst case (estimate)", "C1:."),
            ("certified", "certified return", "C2--s"),
        ):
            values = _gapped([agent.curve[0].mean, *(found and getattr(found, name) for found in means)])
            axes.plot(list(agent.curve), values, style, markersize=4, label=f" {label}")
        _over_eps(axes, run, list(agent.curve))

    def learning(axes: Axes, agent: Standing) -> None:
        cells: dict[tuple[str, float], dict[int, list[float]]] = {}
        for row in run.curves:
            if (row.env, row.agent) == agent.entry.key and row.true_return is not None:
                cells.setdefault((row.attack, row.eps), {}).setdefault(row.batch, []).append(row.true_return)
        for (attack, eps), batches in cells.items():
            label = "clean" if attack == CLEAN else f" {attack:.24} {eps:g}"
            colour = colours.setdefault(label, f"C{len(colours) % 10}")
            axes.plot(sorted(batches), [fmean(batches[batch]) for batch in sorted(batches)], colour, label=label)
        axes.set_xlabel("batch")

    found = {
        "": _worst_case(run, env, agents),
        ".attacks": _panels(agents, f"{env:.40}: each attack", "return (mean, 95% interval)", each_attack),
    }
    if any(row.env == env and row.greedy_worst_case is not None for row in run.certified_returns):
        found[".certified"] = _panels(agents, f"{env:.40}: the bracket", "mean return", bracket)
    if any(row.env == env for row in run.curves):
        found[".learning"] = _panels(agents, f"{env:.40}: learning", "true return while training", learning)
    return found


@_PLAIN_TEXT
def rendered(figure: Figure, form: str, software: str | None = None) -> bytes:
    stream, metadata = io.BytesIO(), {"Software": software} if form == "png" else {"CreationDate": None}
    with warnings.catch_warnings(), rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(stream, format=form, dpi=100, metadata=metadata)
    return stream.getvalue()
