"""The eps at which an agent breaks: where its worst case falls below half of its clean return."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from robench.reporting import captions, shares
from robench.reporting.trials import has_something_to_keep
from robench.specs.manifest import AgentRecord
from robench.storage.records import CLEAN, Run

BREAKING_CSV = "breaking.csv"
KEEP = 0.5


class Breaking(NamedTuple):
    """Two eps that were played, between which the worst case falls below the share `keep` of the clean return.

    `held` is 0 where even the smallest eps breaks the agent, and `broken` is None where none does.
    """

    env: str
    agent: str
    keep: float
    held: float
    broken: float | None


def breaking_of(run: Run, entry: AgentRecord) -> Breaking | None:
    """Read it off the worst cases. There is none without a whole worst case, or for an agent no better than random."""
    if run.manifest.protocol.poisons or not entry.eps or not entry.played or captions.unfinished(entry):
        return None
    clean = run.returns(entry, CLEAN, 0.0)
    means = {eps: fmean(run.combined(entry, eps)) for eps in entry.curve_eps}
    if entry.random_level is None or not all(map(math.isfinite, [*clean, *means.values()])):
        return None
    if not has_something_to_keep(run.rows(entry, CLEAN, 0.0), entry.random_level):
        return None
    least = fmean(shares.least_returns(clean, entry.random_level, KEEP))
    return Breaking(*entry.key, KEEP, *bracket(means, least))


def bracket(means: Mapping[float, float], least: float) -> tuple[float, float | None]:
    """Give the largest eps whose mean return is at least `least`, or 0, and the smallest whose mean is not."""
    held = max((eps for eps, mean in means.items() if mean >= least), default=0.0)
    broken = min((eps for eps, mean in means.items() if mean < least), default=None)
    return held, broken


def rows(run: Run) -> list[Breaking]:
    """List the rows of `breaking.csv`."""
    return [found for entry in run.manifest.agents if (found := breaking_of(run, entry))]
