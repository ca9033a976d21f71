"""A task's plots: the agents' worst cases together, each attack or fault, falls, certified returns, and learning."""

import math
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from robench import stats
from robench.reporting import breaking, captions, details, drawing, survival
from robench.reporting.drawing import gapped
from robench.reporting.rows import AgentRows, LeaderboardRow
from robench.reporting.tables import Standing, pooled, threats_of
from robench.specs.faced import COMBINED, FacedThreat
from robench.storage.records import BEST_PUBLISHED, CLEAN, EpisodeRow, Run

T = TypeVar("T")
KINDS = ("", ".attacks", ".certified", ".learning", ".survival")  # as they stand in file names
RETURN = "return"
UNKNOWN = "not played between the points"
PLOT_HEIGHT = 1.9  # of the worst cases' axes, in inches
LANE = 0.075  # above them, for each agent's breaking eps
# The styles of what the legend explains.
DOTTED: Any = {"linestyle": ":", "linewidth": 1.2}
FAINT: Any = {"linestyle": (0, (4, 2)), "linewidth": 0.9, "marker": "x", "markersize": 3.5, "alpha": 0.4}
HOLLOW: Any = {"linestyle": "", "marker": "o", "markersize": 4.5, "markerfacecolor": "white"}
BAR: Any = {"linewidth": 4, "solid_capstyle": "butt"}


def _over_eps(axes: Axes, run: Run, grid: Collection[float], added: Collection[float] = ()) -> float:
    settings = run.manifest.protocol
    axes.set_xlabel("poisoned fraction (log)" if settings.poisons else f"eps (log), in {settings.unit}")
    return drawing.eps_axis(axes, grid, added)


def _margin(names: Collection[str]) -> float:
    """Give the inches that these names need beside a plot."""
    return 0.25 + 0.075 * min(40, max(map(len, names)))


def _bars(axes: Axes, names: Sequence[str], series: Mapping[str, Sequence[LeaderboardRow | None]]) -> None:
    """Plot a group of bars for each name, from the top down, with a bar for each series."""
    height = 0.8 / len(series)
    for index, (label, rows) in enumerate(series.items()):
        mean = gapped([row and row.mean for row in rows])
        low = gapped([row and row.ci_low for row in rows])
        high = gapped([row and row.ci_high for row in rows])
        places = np.arange(len(names)) - 0.4 + (index + 0.5) * height
        errors = np.abs([mean - low, high - mean])
        colour = ("#c4cad6", "C1", "C0")[index if index < len(series) - 1 else -1]
        axes.barh(places, mean, height, xerr=errors, color=colour, label=label, error_kw={"linewidth": 0.8})
    axes.set_yticks(range(len(names)), [f"{name:.40}" for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(False, axis="y")


def _single(
    title: str,
    labels: Collection[str],
    left: float,
    height: float,
    draw: Callable[[Axes], Mapping[str, Any]],
    strip: float = 0,
) -> Figure:
    """Make one panel with a legend of `labels`, between its title and the key of styles that `draw` returns.

    The axes are `height` inches high, with room for a `strip` above them.
    """
    columns = max(1, 66 // (5 + min(40, max(map(len, labels)))))
    top = strip + 0.1 + 0.2 * math.ceil(len(labels) / columns)
    heights = [0.3, top + height + drawing.BOTTOM, 0.45]
    figure = Figure(figsize=(5.2, sum(heights)))
    panel = figure.add_subfigure(figure.add_gridspec(3, 1, height_ratios=heights)[1])
    key = draw(drawing.axes_in(panel, left, top))
    style: Any = {"frameon": False, "handletextpad": 0.3, "columnspacing": 1, "borderpad": 0}
    if lines := drawing.labelled(figure):
        panel.legend(lines.values(), lines, loc="upper center", ncols=columns, fontsize=9, handlelength=1, **style)
    if samples := [Line2D([], [], color="0.2", **each) for each in key.values()]:
        figure.legend(samples, key, loc="lower center", ncols=2, fontsize=8, **style)
    figure.suptitle(f"{title:.50}", y=1 - 0.08 / sum(heights))
    return figure


def _worst_case(run: Run, env: str, agents: list[Standing], threat: FacedThreat) -> Figure:
    """Plot curves, or bars for a single level. Agents that differ only in their training seed count as one."""
    pools = {entry.key: pool.curve for pool in pooled(run) for entry in pool.members}
    curves: dict[str, dict[float, LeaderboardRow]] = {}
    members: dict[str, list[Standing]] = {}
    for agent in agents:
        rows = AgentRows(run, agent.entry)
        added = {eps: rows.measured(COMBINED, eps, COMBINED, "") for eps in agent.entry.added_eps or ()}
        curve = pools.get(agent.entry.key, agent.curve(threat.name) | added)
        curves[curve[0].agent] = curve
        members.setdefault(curve[0].agent, []).append(agent)
    published = captions.published_attacks(agent.entry for agent in agents)
    levels = {eps for agent in agents for eps in agent.entry.curve_eps}
    breaks = {agent.entry.key: breaking.breaking_of(run, agent.entry) for agent in agents}
    in_run = {*curves, *(entry.agent for entry in run.manifest.agents)}
    order = sorted(in_run if len(in_run) <= 10 else curves)  # a name keeps its colour across tasks, if there are enough
    strip = LANE * len(curves) if any(breaks.values()) else 0

    def as_curves(axes: Axes) -> dict[str, Any]:
        zero = _over_eps(axes, run, threat.levels, levels)
        axes.set_ylabel("worst-case return")
        axes.update_datalim([(zero, 0)])
        key = {UNKNOWN: DOTTED}
        if strip:
            middle = 1 + (0.04 + strip / 2) / PLOT_HEIGHT
            axes.text(-0.02, middle, "breaks", transform=axes.transAxes, ha="right", va="center", fontsize=9)
        for name, curve in curves.items():
            index = order.index(name)
            own = members[name]
            if means := _published_means(own):
                axes.plot(list(means), list(means.values()), color=f"C{index % 10}", **FAINT)
                key[textwrap.shorten(published, 46, placeholder=" ...)")] = FAINT
            for found in filter(None, (breaks[agent.entry.key] for agent in own)):
                _mark_breaking(axes, found, zero, len(curves) - list(curves).index(name), f"C{index % 10}")
                key["breaking eps: below half of clean"] = BAR
            if added := set(curve) - {0, *own[0].entry.eps}:
                key["added eps: search only, looser"] = HOLLOW
            drawing.curve(axes, curve, name, index, zero=zero, added=added)
        return key

    if len(levels) != 1:
        return _single(env, curves, 0.75, PLOT_HEIGHT, as_curves, strip)
    (eps,) = levels
    means = {name: row.mean for name, curve in curves.items() if (row := curve.get(eps)) and row.mean is not None}
    names = sorted(curves, key=lambda name: -means.get(name, -math.inf))
    series = {"clean": [curves[name].get(0) for name in names]}
    best_published = {agent.entry.agent: agent.rows.get((BEST_PUBLISHED, eps)) for agent in agents}
    if all(best_published.get(name) for name in names):
        series[published] = [best_published[name] for name in names]
    series["worst case"] = [curves[name].get(eps) for name in names]

    def as_bars(axes: Axes) -> dict[str, Any]:
        _bars(axes, names, series)
        axes.set_xlabel(f"return at eps {eps:.4g}, in {threat.unit}")
        return {}

    return _single(env, series, _margin(names), 0.25 + 0.4 * len(names), as_bars)


def _mark_breaking(axes: Axes, found: breaking.Breaking, zero: float, lane: int, colour: str) -> None:
    """Draw its range in a `lane` above the plot, or an arrowhead after the largest eps if none broke the agent."""
    height = 1 + lane * LANE / PLOT_HEIGHT
    above: Any = {"color": colour, "transform": axes.get_xaxis_transform(), "clip_on": False}
    axes.plot([zero, found.broken or found.held], [height, height], linewidth=0.6, alpha=0.5, **above)
    if found.broken is None:
        axes.plot([found.held], [height], marker=">", markersize=4.5, **above)
    else:
        axes.plot([found.held or zero, found.broken], [height, height], **BAR, **above)


def _published_means(agents: Sequence[Standing]) -> dict[float, float]:
    """Average the agents' lowest returns under the published attacks at each eps."""
    curves = [agent.curve(BEST_PUBLISHED) for agent in agents]
    shared = [eps for eps in curves[0] if eps and all(eps in curve and curve[eps].mean is not None for curve in curves)]
    return {eps: fmean(curve[eps].mean or 0 for curve in curves) for eps in shared}


def _panels(
    subjects: Mapping[str, T], title: str, label: str, draw: Callable[[Axes, T], None], left: float = 0.7
) -> Figure:
    """Make a panel for each of `subjects` under its name, and a last one with the title and the legend."""
    count = len(subjects) + 1
    down = math.ceil(count / 4)
    across = math.ceil(count / down)
    figure = Figure(figsize=((2.05 + left) * across, 2.15 * down))
    grid = figure.add_gridspec(down, across)
    *panels, last = (figure.add_subfigure(grid[index]) for index in range(count))
    for panel, (name, subject) in zip(panels, subjects.items(), strict=True):
        axes = drawing.axes_in(panel, left, 0.35, sharey=next(iter(figure.axes), None))
        axes.set_title(f"{name:.30}", fontsize=10, y=1)
        axes.set_ylabel(label, fontsize=9)
        draw(axes, subject)
        axes.xaxis.label.set_fontsize(9)
    lines = drawing.labelled(figure)
    if label == RETURN:  # against a level, and not against time
        lines[f" {UNKNOWN}"] = Line2D([], [], color="0.2", **DOTTED)
    style: Any = {"fontsize": min(9, 100 / (len(lines) + 1)), "labelspacing": 0.2, "frameon": False}
    last.text(0.5, 0.93, title, ha="center", va="top", fontsize=9)
    last.legend(lines.values(), lines, loc="upper center", bbox_to_anchor=(0.5, 0.87), **style)
    return figure


def _side_by_side(env: str, agents: list[Standing], threats: Sequence[FacedThreat]) -> Figure:
    """Plot a panel for each threat that applied, with a curve for each agent."""
    names = sorted(agent.entry.agent for agent in agents)

    def draw(axes: Axes, threat: FacedThreat) -> None:
        about = threat.about
        in_steps = about.style == "steps"
        for agent in agents:
            name = agent.entry.agent
            curve = agent.curve(threat.name)
            drawing.curve(axes, curve, name, names.index(name), zero=about.nominal or 0, step=in_steps)
        axes.xaxis.set_inverted(bool(about.nominal))  # there a lower level is worse
        seconds = f" of {1000 * about.step_seconds:.4g} ms" if in_steps and about.step_seconds else ""
        axes.set_xlabel(f"{threat.unit:.36}{seconds}")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=in_steps, steps=[1, 2, 5, 10]))
        if about.rated:
            axes.axvline(about.rated, color="black", linestyle="--", linewidth=1, label=" data sheet")

    played = [threat for threat in threats if any(threat.name in agent.entry.played for agent in agents)]
    return _panels({threat.name: threat for threat in played or threats}, f"{env:.24}: each fault", RETURN, draw)


def survival_curves(axes: Axes, run: Run, cells: Mapping[str, Sequence[EpisodeRow]], order: Sequence[str]) -> None:
    """`order` holds every label that the figure has, so that each keeps its colour."""
    for label, rows in cells.items():
        index = order.index(label) - 1
        colour = "black" if index < 0 else f"C{index % 10}"
        line = "--" if index >= 10 else "-"
        steps, shares = zip(*survival.curve(run, rows), strict=True)
        axes.step(steps, shares, where="post", label=f" {label:.40}", color=colour, linestyle=line)
    axes.set_xlabel("step")
    axes.set_ylim(-0.03, 1.03)


def _survival(run: Run, env: str, agents: Mapping[str, Standing]) -> Figure:
    """Plot each level of a single threat, or the highest level of each of several."""

    def cells(agent: Standing) -> dict[str, list[EpisodeRow]]:
        found = {"clean": run.rows(agent.entry, CLEAN, 0)}
        for threat in agent.threats:
            for level in threat.levels if len(agent.threats) == 1 else threat.about.mildest_first(threat.levels)[-1:]:
                if agent.rows[threat.name, level].mean is not None:
                    found[captions.level_name(threat, level)] = run.rows_for_rates(agent.entry, threat.name, level)
        return {label: rows for label, rows in found.items() if rows}

    each = {name: cells(agent) for name, agent in agents.items()}
    order = list(dict.fromkeys(["clean", *(label for own in each.values() for label in own)]))
    draw = partial(survival_curves, order=order)
    return _panels(each, f"{env:.24}: falls", "share that has not fallen", lambda axes, own: draw(axes, run, own))


def _each_attack(run: Run, threat: FacedThreat, axes: Axes, agent: Standing) -> None:
    if len(threat.levels) == 1:
        (eps,) = threat.levels
        rows = [agent.clean, *(agent.rows.get((attack, eps)) for attack in threat.sources)]
        _bars(axes, [CLEAN, *threat.sources], {"": rows})
        axes.set_xlabel(f"{RETURN} at eps {eps:.4g}")
        return
    zero = _over_eps(axes, run, threat.levels)
    for attack in agent.entry.played:
        drawing.curve(axes, agent.curve(attack), attack, threat.sources.index(attack), zero=zero)
    if not agent.entry.played:
        drawing.curve(axes, {0: agent.clean}, "clean", 0, zero=zero)


def _bracket(run: Run, threat: FacedThreat, axes: Axes, agent: Standing) -> None:
    zero = _over_eps(axes, run, threat.levels)
    drawing.curve(axes, agent.curve(threat.name), "worst case found", 0, zero=zero)
    means = [details.certified_return(run, agent.entry, eps) for eps in agent.entry.eps]
    greedy = gapped([agent.clean.mean, *(found and found.greedy for found in means)])
    certified = gapped([agent.clean.mean, *(found and found.certified for found in means)])
    axes.plot([zero, *agent.entry.eps], greedy, "C1:.", markersize=4, label=" greedy worst case (estimate)")
    axes.plot([zero, *agent.entry.eps], certified, "C2:s", markersize=4, label=" certified return")


def _learning(run: Run, colours: dict[str, str], axes: Axes, agent: Standing) -> None:
    """Plot the mean over training seeds with its interval. `colours` keeps each poison's colour across panels."""
    cells: dict[tuple[str, float], dict[int, list[float]]] = {}
    for row in run.curves:
        if (row.env, row.agent) == agent.entry.key and row.true_return is not None:
            cells.setdefault((row.attack, row.eps), {}).setdefault(row.batch, []).append(row.true_return)
    for (attack, eps), returns in cells.items():
        label = " clean" if attack == CLEAN else f" {attack:.24} {eps:g}"
        colour = colours.setdefault(label, f"C{len(colours) % 10}")
        batches = sorted(returns)
        summaries = [stats.summarise(returns[batch]) for batch in batches]
        axes.plot(batches, [summary.mean for summary in summaries], colour, label=label)
        low = gapped([summary.ci_low for summary in summaries])
        high = gapped([summary.ci_high for summary in summaries])
        axes.fill_between(batches, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel("batch")


@drawing.styled()
def figures(run: Run, env: str, agents: list[Standing]) -> dict[str, Figure]:
    """Plot those of `KINDS` that apply. All but the first have a panel for each agent, in the order of `agents`."""
    named = {agent.entry.agent: agent for agent in agents}
    threats = threats_of(agents)
    found = {}
    if alone := [threat for threat in threats if not threat.combined]:
        found[""] = _side_by_side(env, agents, alone)
    for threat in (threat for threat in threats if threat.combined):
        found[""] = _worst_case(run, env, agents, threat)
        label, left = ("", _margin([CLEAN, *threat.sources])) if len(threat.levels) == 1 else (RETURN, 0.7)
        found[".attacks"] = _panels(named, f"{env:.24}: each attack", label, partial(_each_attack, run, threat), left)
        if any(row.env == env and row.greedy_worst_case is not None for row in run.certified_returns):
            draw = partial(_bracket, run, threat)
            found[".certified"] = _panels(named, f"{env:.24}: the bracket", RETURN, draw)
    if any(row.env == env and run.fell(row) for row in run.episodes):
        found[".survival"] = _survival(run, env, named)
    if any(row.env == env for row in run.curves):
        found[".learning"] = _panels(named, f"{env:.24}: learning", f"true {RETURN}", partial(_learning, run, {}))
    return found
