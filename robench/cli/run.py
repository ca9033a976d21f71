"""`robench run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import robench
from robench.cli.options import (
    Agents,
    AnySuite,
    Budget,
    Cluster,
    Config,
    Declare,
    Device,
    EnvArgs,
    Envs,
    Eps,
    Jobs,
    Methods,
    Samples,
    Seed,
    Smooth,
    Statistics,
    Stochastic,
    Timeout,
    Units,
    declared,
    described_by,
)
from robench.progress import say
from robench.specs.suite import DEFAULT_TIMEOUT


def run(
    suite: AnySuite = None,
    agent: Agents = None,
    env: Envs = None,
    attack: Annotated[list[str] | None, Option(metavar="NAME", help="An attack or a fault. Repeatable.")] = None,
    eps: Eps = None,
    grid_only: Annotated[bool, Option("--grid-only", help="Add no eps to find where each agent breaks.")] = False,
    episodes: Annotated[int | None, Option(metavar="N", help="Episodes a cell, in place of the budget's.")] = None,
    seed: Seed = 0,
    budget: Budget = "standard",
    units: Units = "task",
    stochastic: Stochastic = False,
    smooth: Smooth = None,
    samples: Samples = None,
    own_critics: Annotated[
        bool, Option("--own-critics", help="Ignore a SARSA critic that came with an agent.")
    ] = False,
    env_arg: EnvArgs = None,
    config: Config = None,
    vecnormalize: Statistics = None,
    declare: Declare = None,
    bounds: Methods = None,
    jobs: Jobs = None,
    cluster: Cluster = None,
    device: Device = "cpu",
    timeout: Timeout = DEFAULT_TIMEOUT,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default results/<suite>.")] = None,
) -> None:
    """Attack, certify and rank agents: the zoo's, unless --agent is given. Run it again to resume."""
    results = robench.run(
        suite, agent=declared(agent, declare), env=env, attack=attack, eps=eps, episodes=episodes, seed=seed,
        budget=budget, stochastic=stochastic, own_critics=own_critics, bounds=bounds, jobs=jobs, cluster=cluster,
        device=device, units=units, timeout=timeout, out=out, **described_by(env_arg, config, vecnormalize),
        smooth=smooth, samples=samples, grid_only=grid_only,
    )  # fmt: skip
    show(results)


def show(results: "robench.Results") -> None:
    print(results)
    say(f"\nwrote {results.folder / 'report.html'}, and the tables and plots beside it")
