"""What `robench certify --method smoothing` writes."""

from typing import NamedTuple

from robench.specs.threat import Limits

SMOOTHING = "smoothing.csv"
SMOOTHING_PLOT = "smoothing.png"
NOISE = "smoothing_noise.csv"
PRINTED_INPUTS = 400
BETWEEN_NOTES = ". "


class SmoothingRow(NamedTuple):
    """Both sides of one smoothed agent at one budget `eps`, which bounds the l2 norm over a whole episode.

    `smoothed_return` is the mean without attack. A figure that could not be given is None, and `note` says why.
    `noise_std` is the noise to deploy, in raw units: one number for each flat input, or one for all.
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
    noise_std: tuple[float, ...] = ()
    limits: Limits | None = None  # the range to which images are clipped after the noise

    @property
    def notes(self) -> list[str]:
        return self.note.split(BETWEEN_NOTES) if self.note else []

    @property
    def noise_in_words(self) -> str:
        """What must be deployed for the certificate to hold."""
        sizes = ", ".join(f"{std:.9g}" for std in self.noise_std)
        if len(self.noise_std) > PRINTED_INPUTS:
            sizes = f"one for each input, in {NOISE} of --out"
        clipping = ", then clip images to their range" if self.limits else ""
        return f"deploy {self.env}/{self.agent} with Gaussian noise on its raw inputs{clipping}; its std: {sizes}"


# Those of SMOOTHING. The other fields go to NOISE.
COLUMNS = SmoothingRow._fields[: SmoothingRow._fields.index("noise_std")]


class NoiseRow(NamedTuple):
    """The noise on one flat `input`, or on "all", and the range to which that is then clipped, if any."""

    env: str
    agent: str
    input: int | str
    noise_std: float
    low: float | None
    high: float | None
