"""The physical units in which a data sheet may state a level."""

import math

from robench.errors import InputError

PERCENT, SHARE = "%", "share"
# Each unit's size in the one that MuJoCo uses.
_SIZES = {
    "rad": {"mrad": 1e-3, "deg": math.pi / 180, "°": math.pi / 180},
    "rad/s": {"deg/s": math.pi / 180, "°/s": math.pi / 180, "rpm": math.pi / 30},
    "m": {"cm": 1e-2, "mm": 1e-3},
    "m/s": {"cm/s": 1e-2, "mm/s": 1e-3, "km/h": 1 / 3.6},
    "s": {"ms": 1e-3},
    "N m": {"Nm": 1.0, "N·m": 1.0},
    SHARE: {PERCENT: 1e-2},
}


def rounded(value: float) -> float:
    """Without the last bits that a conversion leaves, so that equal levels compare equal."""
    return float(f"{value:.12g}")


def _of_one_kind(unit: str) -> dict[str, float]:
    return next(({base: 1.0} | others for base, others in _SIZES.items() if unit in (base, *others)), {unit: 1.0})


def same(unit: str, other: str) -> bool:
    """Whether they are two spellings of one unit."""
    return _of_one_kind(unit).get(other) == _of_one_kind(unit)[unit]


def factor(unit: str, target: str) -> float:
    """How many of `target` make one `unit`."""
    sizes = _of_one_kind(target)
    if unit not in sizes:
        raise InputError(f"the unit {unit!r} does not fit; choose from: {', '.join(sizes)}")
    return sizes[unit] / sizes[target]
