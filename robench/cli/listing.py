"""`robench list`."""

from enum import StrEnum

import robench
from robench.reporting import text

Listing = StrEnum("Listing", ["agents", "suites", "attacks", "recipes"])


def list_names(what: Listing) -> None:
    """Show what ships with robench."""
    print(text.columns(getattr(robench, f"list_{what}")()))
