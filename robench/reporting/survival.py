"""How often episodes fail or succeed, and how soon they end in a fall."""

from collections.abc import Callable, Sequence
from statistics import fmean

from robench import stats
from robench.reporting.grouping import grouped
from robench.storage.records import EpisodeRow, Run


def rate(rows: Sequence[EpisodeRow], outcome: Callable[[EpisodeRow], bool | None]) -> stats.Estimate:
    """Return the share of episodes with an `outcome`. It is empty if that is unknown for any of them.

    Where the episodes are of several training runs, the interval is over those.
    """
    if not rows or None in map(outcome, rows):
        return stats.Estimate()
    runs = grouped(rows, lambda row: (row.agent, row.train_seed)).values()
    samples = list(runs) if len(runs) > 1 else [[row] for row in rows]
    return stats.rate([fmean(bool(outcome(row)) for row in sample) for sample in samples])


def failure_rate(run: Run, rows: Sequence[EpisodeRow]) -> float | None:
    """Return the share of episodes that fell or missed their goal, or None where the run does not tell."""
    return rate(rows, run.failed).value


def curve(run: Run, rows: Sequence[EpisodeRow]) -> list[tuple[int, float]]:
    """The share of episodes that have not fallen: at the start, after each step with a fall, and at the last step."""
    falls = sorted(row.length for row in rows if run.fell(row))
    shares = {0: 1.0} | {step: 1 - count / len(rows) for count, step in enumerate(falls, start=1)}
    return list((shares | {max(row.length for row in rows): 1 - len(falls) / len(rows)}).items())
