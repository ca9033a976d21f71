"""`certify(method="smoothing")`: checking its options, and writing its table and plot."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from robench.errors import InputError
from robench.specs.base import validate
from robench.specs.smoothing import METHOD, Smoothing
from robench.specs.threat import ends
from robench.storage import csvfile, earlier, files
from robench.storage.files import StrPath
from robench.storage.smoothing import COLUMNS, NOISE, SMOOTHING, SMOOTHING_PLOT, NoiseRow, SmoothingRow

WORK = ".smoothing"  # the subfolder that keeps finished jobs, so that a stopped command resumes
PLOT_SIGNATURE = "robench"


def settings_of(methods: Sequence[str], states: int | None, options: Mapping[str, Any]) -> Smoothing | None:
    """None if `methods` are bounds on actions. `options` holds those of smoothing, with None for any not given."""
    given = {name: value for name, value in options.items() if value is not None}
    if METHOD not in methods:
        if given:
            flag = "--" + next(iter(given)).replace("_", "-")
            raise InputError(f"{flag} belongs to --method {METHOD}; add that, or leave it out")
        return None
    if set(methods) != {METHOD}:
        raise InputError(f"the eps of {METHOD} is for a whole episode, and the other methods' for a step; run it alone")
    if states is not None:
        raise InputError(f"{METHOD} certifies whole episodes; give --episodes in place of --states")
    if "sigma" not in given:
        raise InputError(f"{METHOD} needs the size of its noise; give --sigma, such as 0.1, in units of the scale")
    return validate(Smoothing, given, "options")


@contextmanager
def work_folder(out: StrPath | None) -> Iterator[Path]:
    """Where finished jobs are kept. `out` is locked meanwhile, and refused if the user's files there would be lost."""
    if out is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    with files.exclusive(Path(out)):
        files.require_ours(Path(out, SMOOTHING), ",".join(SmoothingRow._fields[:9]))
        files.require_ours(Path(out, NOISE), ",".join(NoiseRow._fields))
        files.require_ours(Path(out, SMOOTHING_PLOT), f"Software\0{PLOT_SIGNATURE}")
        files.require_ours(Path(out, WORK, ".gitignore"), "*\n")
        yield Path(out, WORK)


def write(out: Path, rows: Sequence[SmoothingRow]) -> None:
    from robench.reporting import drawing, smoothing  # only a plot needs Matplotlib

    image = drawing.png(drawing.picture(smoothing.bracket(rows)), PLOT_SIGNATURE)
    files.write(out / WORK / ".gitignore", "*\n")
    table = csvfile.encoded(COLUMNS, [row[: len(COLUMNS)] for row in rows])
    agents = {(row.env, row.agent): row for row in rows}
    noise = csvfile.encoded(NoiseRow._fields, [each for row in agents.values() for each in _noise_rows(row)])
    earlier.write_keeping(out, {SMOOTHING_PLOT: image, NOISE: noise, SMOOTHING: table})


def _noise_rows(row: SmoothingRow) -> Iterator[NoiseRow]:
    inputs = len(row.noise_std)
    lows, highs = (np.broadcast_to(side, inputs).tolist() for side in ends(row.limits, (inputs,)) or (0, np.inf))
    for place, (std, low, high) in enumerate(zip(row.noise_std, lows, highs, strict=True)):
        clip = (low, high) if np.isfinite(high) else (None, None)
        yield NoiseRow(row.env, row.agent, place if inputs > 1 else "all", std, *clip)
