"""An explanation in words, tables and plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from robench.reporting import captions, drawing, levels, plots, survival
from robench.reporting.text import number
from robench.storage import csvfile, explanations, files
from robench.storage.explanations import Explanation, WorstEpisode
from robench.storage.records import EpisodeRow, Run

Columns = Mapping[str, NDArray[Any]]  # named series, with an entry for each step
SIGNALS, MOST_ROWS = 2, 32  # the sensors whose readings are plotted, and the rows of a heat map
NEGLIGIBLE = 0.02  # of the loss with everything attacked


class Timeline(NamedTuple):
    """One episode. `perturbations` are in the task's scale, and `disturbances` what was added to actions or speeds."""

    rewards: NDArray[Any]
    readings: Columns
    actions: Columns
    perturbations: Columns
    disturbances: Columns


def findings(found: Explanation) -> dict[str, str]:
    """A few sentences for each plot, by its name."""
    under = f"{levels.amount(found.fault, found.eps)} of {levels.subject(found.fault)}"
    return {"sensors": _which(found, under), "episode": _when(found), "survival": _how_often(found)}


def _which(found: Explanation, under: str) -> str:
    start = f"Under {under}, it loses {number(found.loss)} of its return on average, over {found.episodes} episodes."
    if not found.groups or (whole := found.comparable_loss) <= 0:
        return start
    if number(whole) != number(found.loss):
        start += f" The shorter search that compares its {found.parts} finds {number(whole)} of that."
    alone, saving = max(found.groups, key=lambda loss: loss.only), min(found.groups, key=lambda loss: loss.protected)
    if alone.only > NEGLIGIBLE * whole:
        start += f" Of its {found.parts}, {alone.group} does most harm alone: a loss of {number(alone.only)}."
    else:
        start += f" None of its {found.parts} does harm alone."
    if whole - saving.protected <= NEGLIGIBLE * whole:
        return f"{start} Protecting any one of them does not help."
    return f"{start} Protecting {saving.group} helps most, and leaves a loss of {number(saving.protected)}."


def _when(found: Explanation) -> str:
    if (worst := found.worst) is None:
        return "Its episodes are too large to keep, so the worst one is not shown."
    ending = f"falls at {_step(found, worst.length)}, with" if worst.fell else "has"
    start = f"Its worst episode, of seed {worst.seed}, {ending} a return of {number(worst.total)}"
    start += f"; the clean one has {number(worst.clean_total)}."
    if worst.last_recovery is None:
        return f"{start} There is no last step of recovery, since {worst.why_no_recovery}."
    outcome = "stays up" if worst.fell else "keeps 80% of its return"
    return (
        f"{start} The last stop of the disturbance after which it {outcome} is at {_step(found, worst.last_recovery)}."
    )


def _step(found: Explanation, step: int) -> str:
    seconds = found.fault.step_seconds
    return f"step {step}" + (f" ({step * seconds:.3g} s)" if seconds else "")


def _how_often(found: Explanation) -> str:
    if found.failure_rate is None or found.clean_failure_rate is None:
        return "The run does not show which episodes were failures."
    there = captions.percent(found.failure_rate)
    clean = captions.percent(found.clean_failure_rate)
    words = f"It fails in {there} of the run's episodes at this level, and in {clean} of the clean ones."
    if not found.fragility:
        return words
    replays = sum(each.replays for each in found.fragility)
    noisy = sum(each.with_noise for each in found.fragility)
    elsewhere = sum(each.from_other_starts for each in found.fragility)
    words += f" Replayed blindly, these falls come again in {noisy} of {replays} tries with small noise"
    return f"{words}, and in {elsewhere} of {replays} from other starts."


@drawing.styled()
def write(
    folder: Path,
    found: Explanation,
    timelines: tuple[Timeline, Timeline] | None,
    run: Run,
    cells: Mapping[str, Sequence[EpisodeRow]],
) -> None:
    """`timelines` are the clean and the worst episode's, and `cells` the run's episodes for the survival curves."""
    for name in (*explanations.PLOTS, *explanations.TABLES):
        (folder / name).unlink(missing_ok=True)
    explanations.save(folder, found)
    figures = {}
    if found.groups:
        rows = [(loss.group, loss.only, loss.protected, found.comparable_loss) for loss in found.groups]
        csvfile.write(folder / explanations.SENSORS_TABLE, ("group", "loss_only", "loss_protected", "loss_all"), rows)
        figures[explanations.SENSORS_PLOT] = _groups(found)
    if timelines and found.worst:
        _write_steps(folder / explanations.EPISODE_TABLE, *timelines)
        figures[explanations.EPISODE_PLOT] = _episode(found, found.worst, *timelines)
    if found.failure_rate is not None:
        points = [(label, *point) for label, own in cells.items() for point in survival.curve(run, own)]
        csvfile.write(folder / explanations.SURVIVAL_TABLE, ("episodes", "step", "not_fallen"), points)
        figures[explanations.SURVIVAL_PLOT] = _survival(found, run, cells)
    for name, figure in figures.items():
        files.write(folder / name, drawing.png(drawing.picture(figure)))


def _write_steps(path: Path, clean: Timeline, worst: Timeline) -> None:
    def columns(own: Timeline) -> dict[str, NDArray[Any]]:
        named = {
            "": own.readings,
            "action ": own.actions,
            "perturbation ": own.perturbations,
            "added ": own.disturbances,
        }
        return {"reward": own.rewards} | {kind + name: each[name] for kind, each in named.items() for name in each}

    names, rows = list(columns(worst)), []
    for label, own in (("clean", columns(clean)), ("worst", columns(worst))):
        table = np.column_stack([own.get(name, np.zeros(len(own["reward"]))) for name in names])
        rows += [(label, step, *(float(f"{value:.6g}") for value in values)) for step, values in enumerate(table)]
    csvfile.write(path, ("episode", "step", *names), rows)


def _title(found: Explanation) -> str:
    return f"{found.env:.30}/{found.agent:.30}, {found.attack:.24} at {levels.amount(found.fault, found.eps):.40}"


def _groups(found: Explanation) -> Figure:
    figure = Figure(figsize=(8, 1.6 + 0.32 * len(found.groups)), layout="constrained")
    names = [f"{loss.group:.36}" for loss in found.groups]
    titles = {"only": "when only this is disturbed", "protected": "when this alone is protected"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharex=True, sharey=True), titles.items(), strict=True):
        axes.barh(range(len(names)), [getattr(loss, key) for loss in found.groups], color="C0")
        axes.axvline(found.comparable_loss, color="black", linestyle=":", label=" all are disturbed")
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_xlabel(f"return lost {title}")
        axes.grid(axis="x", alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", fontsize="small", frameon=False)
    figure.suptitle(_title(found))
    return figure


def _strayed(clean: Timeline, worst: Timeline) -> list[str]:
    """The sensors whose readings go furthest beyond their clean range, in standard deviations."""

    def distance(name: str) -> float:
        usual, own = clean.readings[name], worst.readings[name]
        return float(max(own.max() - usual.max(), usual.min() - own.min()) / (usual.std() + 1e-9))

    return sorted(clean.readings, key=distance, reverse=True)[:SIGNALS]


def _heat_map(axes: Axes, columns: Columns, label: str) -> None:
    names = list(columns)[:MOST_ROWS]
    values = np.array([columns[name] for name in names], float)
    extent, top = (0, values.shape[1], len(names) - 0.5, -0.5), float(np.abs(values).max()) or 1.0
    image = axes.imshow(values, "RdBu_r", aspect="auto", interpolation="nearest", extent=extent, vmin=-top, vmax=top)
    axes.set_yticks(range(len(names)), [f"{name:.24}" for name in names], fontsize="x-small")
    axes.figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.015, 1))).set_label(label, fontsize="small")


def _episode(found: Explanation, episode: WorstEpisode, clean: Timeline, worst: Timeline) -> Figure:
    maps = {"perturbation,\nin scale units": worst.perturbations, "added": worst.disturbances}
    maps = {label: columns for label, columns in maps.items() if any(values.any() for values in columns.values())}
    maps |= {"worst\nactions": worst.actions, "clean\nactions": clean.actions}
    signals = _strayed(clean, worst)
    heights = [1.3] * (1 + len(signals)) + [max(0.8, 0.13 * min(len(columns), MOST_ROWS)) for columns in maps.values()]
    figure = Figure(figsize=(9, 1.2 + 1.1 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    shown = min(max(episode.length, episode.clean_length), round(1.3 * episode.length) + 5)
    for own, label, colour in ((clean, " clean", "black"), (worst, " worst", "C3")):
        panels[0].plot(np.cumsum([0, *own.rewards[:shown]]), colour, label=label)
        for axes, name in zip(panels[1:], signals, strict=False):
            axes.plot(own.readings[name][: shown + 1], colour, linewidth=1)
            axes.set_ylabel(f"{name:.24}", fontsize="small")
    panels[0].set_ylabel("return so far", fontsize="small")
    for axes, (label, columns) in zip(panels[1 + len(signals) :], maps.items(), strict=True):
        _heat_map(axes, columns, label)
    for axes in panels if episode.last_recovery is not None else ():
        axes.axvline(episode.last_recovery or 0, color="C2", linestyle="--", label=" last step of recovery")
    panels[0].legend(fontsize="small", frameon=False)
    panels[-1].set_xlim(0, shown)
    panels[-1].set_xlabel("step")
    figure.suptitle(f"{_title(found)}, seed {episode.seed}")
    return figure


def _survival(found: Explanation, run: Run, cells: Mapping[str, Sequence[EpisodeRow]]) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    plots.survival_curves(axes, run, cells, list(cells))
    axes.set_ylabel("share that has not fallen")
    axes.set_title(f"{found.env:.30}/{found.agent:.30}, {found.attack:.24}")
    axes.grid(alpha=0.3)
    drawing.legend(figure)
    return figure
