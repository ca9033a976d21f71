"""A task's plots: the agents' worst cases together, each attack or fault, falls, certified returns, and learning."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import TypeVar

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from robench.reporting import captions, details, levels, survival
from robench.reporting.tables import LeaderboardRow, Standing, grid, pooled
from robench.specs.manifest import AgentRecord
from robench.storage.records import BEST_PUBLISHED, CLEAN, COMBINED, EpisodeRow, Run

T = TypeVar("T")
KINDS = ("", ".attacks", ".certified", ".learning", ".survival")  # as they stand in file names
MARKERS = "osD^vPX*<>"
PRINT_DPI, SCREEN_DPI = 300, 100
RETURN = "return (mean, 95% interval)"
PLAIN_TEXT = rc_context({"text.parse_math": False})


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


def legend(figure: Figure) -> None:
    """One for all panels, beside them, where it hides no curve."""
    if lines := {str(line.get_label()): line for axes in figure.axes for line in axes.lines}:
        figure.legend(lines.values(), lines, loc="outside right center", fontsize="small", frameon=False)


def _bars(axes: Axes, names: Sequence[str], series: Mapping[str, Sequence[LeaderboardRow | None]]) -> None:
    """A group of bars for each name, from the top down, with a bar for each series."""
    height = 0.8 / len(series)
    for index, (label, rows) in enumerate(series.items()):
        mean, low, high = (
            _gapped([row and getattr(row, key) for row in rows]) for key in ("mean", "ci_low", "ci_high")
        )
        places = np.arange(len(names)) - 0.4 + (index + 0.5) * height
        errors = np.abs([np.subtract(mean, low), np.subtract(high, mean)])
        colour = ("#c4cad6", "C1", "C0")[index if index < len(series) - 1 else -1]
        axes.barh(places, mean, height, xerr=errors, color=colour, label=label, error_kw={"linewidth": 0.8})
    axes.set_yticks(range(len(names)), [f"{name:.40}" for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_axisbelow(True)


def _worst_case(run: Run, env: str, agents: list[Standing]) -> Figure:
    """Agents that differ only in their training seed count as one, with an interval over those seeds."""
    pools = {entry.key: pool.curve for pool in pooled(run) for entry in pool.members}
    curves = {(curve := pools.get(agent.entry.key, agent.curve))[0].agent: curve for agent in agents}
    values = grid(agents)
    figure = Figure(figsize=(7.2, max(3, 1.2 + 0.4 * len(curves)) if len(values) == 2 else 4), layout="constrained")
    axes = figure.subplots()
    _finish(axes, f"{env:.60}")
    if len(values) != 2:
        for name, curve in curves.items():
            _curve(axes, list(curve.values()), name, sorted(curves).index(name))
        axes.set_ylabel(f"worst-case {RETURN}")
        _over_eps(axes, run, values)
        legend(figure)
        return figure
    eps = values[1]
    names = sorted(curves, key=lambda name: -np.nan_to_num(_gapped([(row := curves[name].get(eps)) and row.mean])[0]))
    series = {"clean": [curves[name].get(0) for name in names]}
    published = {row.agent: row for agent in agents for row in agent.rows if row.attack == BEST_PUBLISHED}
    if published.keys() >= curves.keys():
        series[captions.published_attacks(agent.entry for agent in agents)] = [published[name] for name in names]
    _bars(axes, names, series | {"worst case": [curves[name].get(eps) for name in names]})
    axes.set_xlabel(f"{RETURN} at eps {eps:.4g} (unit: {captions.unit(run.manifest.protocol)})")
    figure.legend(loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    return figure


def _panels(subjects: Mapping[str, T], title: str, label: str, draw: Callable[[Axes, T], None]) -> Figure:
    """One for each of `subjects`, under its name."""
    across = min(len(subjects), 4)
    down = math.ceil(len(subjects) / across)
    figure = Figure(figsize=(2.4 + 3.2 * across, 0.4 + 3.2 * down), layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False)
    for axes, (name, subject) in zip(panels.flat, subjects.items(), strict=False):
        draw(axes, subject)
        _finish(axes, f"{name:.36}")
    for axes in panels.flat[len(subjects) :]:
        axes.set_visible(False)
    figure.suptitle(title)
    figure.supylabel(label, fontsize="medium")
    legend(figure)
    return figure


def _each_fault(env: str, agents: list[Standing]) -> Figure:
    faults = {name: agent.entry.faults[name] for agent in agents for name in agent.entry.played}
    names = sorted(agent.entry.agent for agent in agents)

    def draw(axes: Axes, name: str) -> None:
        for agent in agents:
            rows = [row for row in agent.rows if row.attack == name and row.eps and row.mean is not None]
            _curve(axes, [agent.curve[0], *rows], agent.entry.agent, names.index(agent.entry.agent))
        if fault := faults.get(name):
            seconds = f" of {1000 * fault.step_seconds:.4g} ms" if fault.style == "steps" and fault.step_seconds else ""
            axes.set_xlabel(f"{fault.unit:.40}{seconds}")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=fault.style == "steps"))
            if fault.rated:
                axes.axvline(fault.rated, color="black", linestyle=":", linewidth=1, label=" data sheet")

    return _panels({name: name for name in faults or [CLEAN]}, f"{env:.40}: each fault", RETURN, draw)


def survival_curves(axes: Axes, run: Run, cells: Mapping[str, Sequence[EpisodeRow]], order: Sequence[str]) -> None:
    """`order` holds every label that the figure has, so that each keeps its colour."""
    for label, rows in cells.items():
        index = order.index(label) - 1
        colour, line = "black" if index < 0 else f"C{index % 10}", "--" if index >= 10 else "-"
        axes.step(
            *zip(*survival.curve(run, rows), strict=True),
            where="post",
            label=f" {label:.40}",
            color=colour,
            linestyle=line,
        )
    axes.set_xlabel("step")
    axes.set_ylim(-0.03, 1.03)


def _survival(run: Run, env: str, agents: Mapping[str, Standing]) -> Figure:
    """Under the worst case at each eps, or under each fault at its highest level."""

    def cells(entry: AgentRecord) -> dict[str, list[EpisodeRow]]:
        found = {"clean": run.rows(entry, CLEAN, 0)}
        for name, level in dict(entry.cells).items() if entry.faults else ():
            found[f"{name} {levels.amount(entry.faults[name], level)}"] = run.rows(entry, name, level)
        complete = entry.played and not entry.failed
        found |= {f"eps {eps:.4g}": run.rows(entry, COMBINED, eps) for eps in entry.eps if complete}
        return {label: rows for label, rows in found.items() if rows}

    each = {name: cells(agent.entry) for name, agent in agents.items()}
    order = list(dict.fromkeys(["clean", *(label for own in each.values() for label in own)]))
    draw = partial(survival_curves, order=order)
    return _panels(each, f"{env:.40}: falls", "share that has not fallen", lambda axes, own: draw(axes, run, own))


@PLAIN_TEXT
def figures(run: Run, env: str, agents: list[Standing]) -> dict[str, Figure]:
    """Those of `KINDS` that apply."""
    attacks = list(dict.fromkeys(attack for agent in agents for attack in agent.entry.attacks))
    colours: dict[str, str] = {}

    def each_attack(axes: Axes, agent: Standing) -> None:
        if len(values := grid(agents)) == 2:
            rows = {row.attack: row for row in agent.rows if row.eps in values}
            _bars(axes, [CLEAN, *attacks], {"": [rows.get(attack) for attack in (CLEAN, *attacks)]})
            axes.set_xlabel(f"{RETURN} at eps {values[1]:.4g}")
            return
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

    named = {agent.entry.agent: agent for agent in agents}
    if run.manifest.protocol.faults:
        found = {"": _each_fault(env, agents)}
    else:
        found = {"": _worst_case(run, env, agents)}
        found[".attacks"] = _panels(named, f"{env:.40}: each attack", RETURN * (len(grid(agents)) != 2), each_attack)
    if any(row.env == env and run.fell(row) for row in run.episodes):
        found[".survival"] = _survival(run, env, named)
    if any(row.env == env and row.greedy_worst_case is not None for row in run.certified_returns):
        found[".certified"] = _panels(named, f"{env:.40}: the bracket", "mean return", bracket)
    if any(row.env == env for row in run.curves):
        found[".learning"] = _panels(named, f"{env:.40}: learning", "true return while training", learning)
    return found


@PLAIN_TEXT
def rendered(figure: Figure, form: str, software: str | None = None) -> bytes:
    stream, metadata = io.BytesIO(), {"Software": software} if form == "png" else {"CreationDate": None}
    with warnings.catch_warnings(), rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(stream, format=form, dpi=PRINT_DPI, metadata=metadata)
    return stream.getvalue()


def for_the_screen(png: bytes) -> bytes:
    """A plot at print resolution, made smaller."""
    with Image.open(io.BytesIO(png)) as image:
        smaller = image.reduce(PRINT_DPI // SCREEN_DPI).convert("RGB")
    smaller.quantize(method=Image.Quantize.MAXCOVERAGE).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()
