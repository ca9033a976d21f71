"""The plots of a run, and `report.html`, which holds them inline and needs no network."""

from base64 import b64encode
from functools import partial
from pathlib import Path

import jinja2

from robench.reporting import audit, captions, details, methods, plots, tables, text
from robench.storage import files
from robench.storage.records import Run


def plot_names(env: str) -> list[str]:
    """Every plot that a task may have."""
    return [f"{files.safe_name(env)}{kind}.{form}" for kind in plots.KINDS for form in ("png", "pdf")]


def write(run: Run, pdf: bool) -> None:
    tasks = []
    for env, agents in tables.standings(run).items():
        images = {}
        for kind, figure in plots.figures(run, env, agents).items():
            stem, image = f"{files.safe_name(env)}{kind}", plots.rendered(figure, "png")
            files.write(run.folder / f"{stem}.png", image)
            images[kind] = b64encode(image).decode()
            if pdf:
                files.write(run.folder / f"{stem}.pdf", plots.rendered(figure, "pdf"))
        tasks.append({"env": env, "agents": agents, "grid": tables.grid(agents), "images": images})
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"number": text.number, "with_interval": text.with_interval}
    templates.globals |= {"captions": captions, "cell": text.cell}
    page = templates.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")).render(
        manifest=run.manifest,
        protocol=run.manifest.protocol,
        tasks=tasks,
        tightest=partial(tables.tightest, run),
        certified_return=partial(details.certified_return, run),
        flags=audit.flags(run),
        costs=details.costs(run),
        filters=details.filters(run),
        methods=[row for row in methods.by_task(run) if row.train_seeds > 1],
        overall=methods.overall(run),
    )
    files.write(run.folder / "report.html", page)
