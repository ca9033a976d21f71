"""`robench list`."""

from enum import StrEnum
from typing import Annotated

from typer import Argument

import robench
from robench.reporting import text

Listing = StrEnum("Listing", ["agents", "suites", "attacks", "recipes"])


def list_names(what: Annotated[Listing, Argument(help="agents, suites, attacks or recipes.")]) -> None:
    """Show what ships with robench."""
    print(text.columns(getattr(robench, f"list_{what}")()))
