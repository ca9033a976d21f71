"""What `robench certify --method smoothing` writes."""

from typing import NamedTuple

SMOOTHING = "smoothing.csv"
SMOOTHING_PLOT = "smoothing.png"
BETWEEN_NOTES = ". "


class SmoothingRow(NamedTuple):
    """Both sides of one smoothed agent at one budget `eps`, which bounds the l2 norm over a whole episode.

    `smoothed_return` is the mean without attack. A figure that could not be given is None, and `note` says why.
    """

    env: str
    agent: str
    sigma: float
    eps: float
    episodes: int
    confidence: float
    smoothed_return: float
    certified_mean: float | None
    certified_median: float | None
    smoothed_median: float
    least_return: float | None
    units: str
    attacked_episodes: int = 0
    attacked_mean: float | None = None
    attacked_ci_low: float | None = None
    attacked_ci_high: float | None = None
    attacked_median: float | None = None
    attack: str = ""
    note: str = ""

    @property
    def notes(self) -> list[str]:
        return self.note.split(BETWEEN_NOTES) if self.note else []
