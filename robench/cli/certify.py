"""`robench certify`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import robench
from robench.cli.options import (
    AGENT_HELP,
    Budget,
    Config,
    Device,
    EnvArgs,
    Envs,
    Eps,
    Methods,
    Seed,
    Statistics,
    Suite,
    Units,
    described_by,
)
from robench.reporting import text
from robench.specs.suite import DEFAULT_SUITE


def certify(
    agent: Annotated[list[str], Option(metavar="PATH", help=AGENT_HELP)],
    eps: Eps = None,
    method: Methods = None,
    env: Envs = None,
    suite: Suite = DEFAULT_SUITE,
    seed: Seed = 0,
    budget: Budget = "standard",
    units: Units = "task",
    env_arg: EnvArgs = None,
    config: Config = None,
    vecnormalize: Statistics = None,
    states: Annotated[int | None, Option(metavar="N", help="States to certify, in place of the budget's.")] = None,
    device: Device = "cpu",
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write certificates.csv here.")] = None,
) -> None:
    """Bound how far a perturbation can move an agent's actions."""
    described = described_by(env_arg, config, vecnormalize)
    rows = robench.certify(
        agent,
        eps,
        method=method,
        env=env,
        suite=suite,
        seed=seed,
        budget=budget,
        units=units,
        states=states,
        device=device,
        out=out,
        **described,
    )
    print(text.certificates(rows))
