"""The plots of a run, and `report.html`, which holds them inline and needs no network."""

from base64 import b64encode
from functools import partial
from pathlib import Path

import jinja2

from robench import files
from robench.records import Run
from robench.reporting import plots, tables, text


def plot_names(env: str) -> dict[str, str]:
    return {"worst_case": f"{files.safe_name(env)}.png", "by_attack": f"{files.safe_name(env)}.attacks.png"}


def write(run: Run) -> None:
    tasks = []
    for env, agents in tables.standings(run).items():
        images = {"worst_case": plots.worst_case(env, agents), "by_attack": plots.by_attack(env, agents)}
        for kind, name in plot_names(env).items():
            files.write(run.folder / name, images[kind])
        inline = {kind: b64encode(image).decode() for kind, image in images.items()}
        tasks.append({"env": env, "agents": agents, "grid": tables.grid(agents), **inline})
    templates = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"number": text.number, "with_interval": text.with_interval}
    page = templates.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")).render(
        manifest=run.manifest, protocol=run.manifest.protocol, tasks=tasks, tightest=partial(tables.tightest, run)
    )
    files.write(run.folder / "report.html", page)
