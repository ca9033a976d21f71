"""The plots of a run, and the pages, which hold them inline and need no network."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import jinja2

from robench.errors import InputError
from robench.progress import warn
from robench.reporting import (
    audit,
    breaking,
    captions,
    details,
    drawing,
    explaining,
    levels,
    margins,
    methods,
    plots,
    tables,
    text,
    tolerances,
)
from robench.reporting.doubts import Doubts
from robench.specs.manifest import AgentRecord
from robench.storage import explanations, files
from robench.storage import tolerances as stored_tolerances
from robench.storage.records import Run
from robench.storage.tolerances import Tolerance

REPORT = "report.html"
Panels = dict[str, list[str]]  # for each kind of plot, its panels as PNG in base64


def plot_names(env: str) -> list[str]:
    """Every plot that a task may have."""
    return [f"{files.safe_name(env)}{kind}.{form}" for kind in plots.KINDS for form in ("png", "pdf")]


def _inline(image: bytes) -> str:
    return b64encode(image).decode()


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"number": text.number}
    templates.globals |= {"captions": captions, "levels": levels, "margins": margins, "text": text}
    return templates


def tolerance_page(found: Sequence[Tolerance], folder: Path) -> str:
    """Make the page of these tolerances. `folder` holds them, and so each robot's film."""
    agents = []
    robots = []
    for (env, agent, of_robot), own in groupby(found, lambda each: (each.env, each.agent, bool(each.setup))):
        if not of_robot:
            agents.append(list(own))
            continue
        path = stored_tolerances.robot_folder(folder, env, agent) / stored_tolerances.FILM
        film = _inline(path.read_bytes()) if path.is_file() else None
        robots.append({"name": env if env == agent else f"{env}/{agent}", "found": list(own), "film": film})
    return _templates().get_template("tolerance.html.jinja").render(agents=agents, robots=robots)


def write(run: Run, out: Path, pdf: bool) -> None:
    """Write the plots and the page into `out`. The main plots are always written as PDF too, and with `pdf` all."""
    files.write(out / REPORT, _report(run, partial(_plotted, run, out, pdf)))


def refresh(run: Run) -> None:
    """Write only the page again, with the tolerances and explanations that the run's folder holds now."""
    files.write(run.folder / REPORT, _report(run, partial(_plotted, run, None, False)))


def without_plots(run: Run) -> str:
    return _report(run, lambda env, agents: {})


def _plotted(run: Run, out: Path | None, pdf: bool, env: str, agents: list[tables.Standing]) -> Panels:
    """Give the panels of a task's plots for the page, and write the plots into any `out`."""
    panels = {}
    for kind, figure in plots.figures(run, env, agents).items():
        stem = f"{files.safe_name(env)}{kind}"
        picture = drawing.picture(figure)
        panels[kind] = list(map(_inline, drawing.panels_of(figure, picture)))
        if out is not None:
            files.write(out / f"{stem}.png", drawing.png(picture))
        if out is not None and (pdf or not kind):
            files.write(out / f"{stem}.pdf", drawing.pdf(figure))
    return panels


def _explanation(run: Run, record: AgentRecord) -> list[tuple[str, str | None]]:
    """List what `robench explain` found, each with its plot."""
    try:
        if found := explanations.load(run, record):
            paths = [explanations.folder_of(run.folder, record) / name for name in explanations.PLOTS]
            images = {path.stem: _inline(drawing.for_the_screen(path.read_bytes())) for path in paths if path.is_file()}
            return [(words, images.get(name)) for name, words in explaining.findings(found).items()]
    except (InputError, OSError) as error:
        warn(f"the page leaves out the explanation of {record.label}: {error}")
    return []


def _refined(run: Run) -> list[Tolerance]:
    try:
        return stored_tolerances.load(run.folder)
    except InputError as error:
        warn(f"the page leaves out the refined tolerances: {error}")
        return []


def _report(run: Run, panels_of: Callable[[str, list[tables.Standing]], Panels]) -> str:
    refined = _refined(run)
    poisons = run.manifest.protocol.poisons
    flags = audit.flags(run)
    about = {
        entry.key: {
            "anchor": f"agent-{index}",
            "breaking": breaking.breaking_of(run, entry),
            "doubts": Doubts.of(entry, flags),
            "tolerances": [] if poisons else tolerances.of_agent(run, entry, refined),
            "explanation": [] if poisons else _explanation(run, entry),
        }
        for index, entry in enumerate(run.manifest.agents)
    }
    tasks = [
        {"env": env, "agents": agents, "threats": tables.threats_of(agents), "panels": panels_of(env, agents)}
        for env, agents in tables.standings(run).items()
    ]
    return (
        _templates()
        .get_template("run.html.jinja")
        .render(
            run=run,
            manifest=run.manifest,
            protocol=run.manifest.protocol,
            tasks=tasks,
            about=about,
            tightest=partial(tables.tightest, run),
            certified_return=partial(details.certified_return, run),
            flags=flags,
            costs=details.costs(run),
            filters=details.filters(run),
            methods=[row for row in methods.by_task(run) if row.train_seeds > 1],
            overall=methods.overall(run),
        )
    )
