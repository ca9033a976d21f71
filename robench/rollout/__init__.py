"""Playing episodes, with or without a threat."""

from robench.rollout.episodes import HIDDEN_SEEDS, MAX_EPISODE_STEPS, mask_of, mean_return, play, row_by_row
from robench.rollout.recording import Recorded, record
from robench.storage.tracks import Outcome
from robench.threats import Episode, Perturber, Turn

__all__ = [
    "HIDDEN_SEEDS",
    "MAX_EPISODE_STEPS",
    "Episode",
    "Outcome",
    "Perturber",
    "Recorded",
    "Turn",
    "mask_of",
    "mean_return",
    "play",
    "record",
    "row_by_row",
]
