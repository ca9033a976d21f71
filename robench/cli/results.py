"""The commands that work on a finished run."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import robench
from robench.cli.options import Declare, Jobs, declared
from robench.cli.run import show
from robench.progress import say


def report(
    run_dirs: Annotated[list[Path], Argument(help="Folders of finished runs.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="By default the run's own, or results/report.")] = None,
) -> None:
    """Make a run's tables, plots and page again, or merge several runs."""
    show(robench.report(*run_dirs, out=out))


def replay(
    run_dir: Annotated[Path, Argument(help="The folder of a finished run.")],
    agent: Annotated[str | None, Option(metavar="NAME", help="One of its agents, if it has several.")] = None,
    attack: Annotated[str | None, Option(metavar="NAME", help="By default the seed's worst episode.")] = None,
    eps: Annotated[str | None, Option(metavar="X", help="By default the run's largest.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The episode's seed; by default the first.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="A .gif or .mp4; by default in the run's folder.")] = None,
    size: Annotated[int, Option(metavar="PIXELS", help="The longer edge of each episode's picture.")] = 300,
    stride: Annotated[
        int | None, Option(metavar="STEPS", help="From one frame to the next; by default about 25 frames a second.")
    ] = None,
) -> None:
    """Film a clean and an attacked episode side by side."""
    print(robench.replay(run_dir, agent=agent, attack=attack, eps=eps, seed=seed, out=out, size=size, stride=stride))


def explain(
    run_dir: Annotated[Path, Argument(help="The folder of a finished run.")],
    agent: Annotated[str | None, Option(metavar="NAME", help="One of its agents; by default each in turn.")] = None,
    eps: Annotated[str | None, Option(metavar="X", help="By default the smallest at which the agent fails.")] = None,
    attack: Annotated[str | None, Option(metavar="NAME", help="In a run of faults, one of them.")] = None,
    module: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="A function that makes the run's module, if it stores none.")
    ] = None,
    declare: Declare = None,
    jobs: Jobs = None,
) -> None:
    """Show which sensors matter, when an episode goes wrong, and how often the agent falls."""
    found = robench.explain(run_dir, agent=agent, eps=eps, attack=attack, module=declared(module, declare), jobs=jobs)
    print(found)
    say(f"\nwrote {found.folder / 'explain'}, and added it to {found.folder / 'report.html'}")


def verify(
    run_dir: Annotated[Path, Argument(help="The folder of a finished run.")],
    agent: Annotated[
        list[str] | None,
        Option(metavar="MODULE:NAME", help="A function that makes a module of the run, if it stores none. Repeatable."),
    ] = None,
    declare: Declare = None,
) -> None:
    """Play each seed's worst and clean episodes again, and check the tables. Exit with 1 if anything is false."""
    print(verification := robench.verify(run_dir, agent=declared(agent, declare)))
    if not verification.passed:
        raise typer.Exit(1)
