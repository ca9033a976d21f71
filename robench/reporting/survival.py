"""How often episodes end in a fall, and how soon."""

from collections.abc import Sequence
from statistics import fmean

from robench.storage.records import EpisodeRow, Run


def failure_rate(run: Run, rows: Sequence[EpisodeRow]) -> float | None:
    """None for a run that does not tell how its episodes ended."""
    fell = [run.fell(row) for row in rows]
    return None if not fell or None in fell else fmean(map(bool, fell))


def curve(run: Run, rows: Sequence[EpisodeRow]) -> list[tuple[int, float]]:
    """The share of episodes that have not fallen: at the start, after each step with a fall, and at the last step."""
    falls = sorted(row.length for row in rows if run.fell(row))
    shares = {0: 1.0} | {step: 1 - count / len(rows) for count, step in enumerate(falls, start=1)}
    return list((shares | {max(row.length for row in rows): 1 - len(falls) / len(rows)}).items())
