"""`robench list`."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

import robench
from robench.errors import InputError
from robench.reporting import text

Listing = StrEnum("Listing", ["agents", "suites", "attacks", "faults", "recipes", "sensors"])


def list_names(
    what: Annotated[Listing, Argument(help="agents, suites, attacks, faults, recipes or sensors.")],
    env: Annotated[str | None, Option(metavar="ID", help="The task whose sensors and motors to list.")] = None,
) -> None:
    """Show what ships with robench, or what a task's sensors and motors are called."""
    if (what == "sensors") != (env is not None):
        raise InputError("`list sensors` needs --env, and no other list takes it")
    print(text.columns(robench.list_sensors(env) if env else getattr(robench, f"list_{what}")()))
