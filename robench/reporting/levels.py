"""Levels and tolerances in a user's words."""

from collections.abc import Sequence
from itertools import groupby

from robench.specs.faults import OWN_SCALE, TASK_SCALE, FaultRecord
from robench.storage.records import COMBINED
from robench.storage.tolerances import Tolerance

NAMED_PARTS = 3  # more sensors or motors than this are only counted


def of_attack(name: str, unit: str) -> FaultRecord:
    """An observation attack, as far as words go."""
    meaning = "the worst observation attack" if name == COMBINED else f"the attack {name}"
    return FaultRecord(parts=(), levels=(), unit=unit, meaning=meaning)


def amount(fault: FaultRecord, level: float) -> str:
    """Such as "0.031 rad", "20%" or "1 step (8 ms)"."""
    if fault.style == "steps":
        time = f" ({1000 * level * fault.step_seconds:.4g} ms)" if fault.step_seconds and level else ""
        return f"{level:g} step{'' if level == 1 else 's'}{time}"
    if fault.style == "share":
        return f"{_short(100 * level)}%"
    return f"{_short(level)} {'× ' if fault.unit in (TASK_SCALE, OWN_SCALE) else ''}{fault.unit}"


def _short(value: float) -> str:
    """To three digits, with no exponent for thousands."""
    return f"{float(f'{value:.3g}'):g}"


def subject(fault: FaultRecord) -> str:
    """Such as "sensor delay", or "worst sensor error on knee.angle"."""
    names, kind = (fault.sensors, "sensors") if fault.sensors else (fault.motors, "motors")
    if not names:
        return fault.meaning
    return f"{fault.meaning} on {', '.join(names) if len(names) <= NAMED_PARTS else f'{len(names)} {kind}'}"


def breaking(tolerance: Tolerance) -> str:
    """The smallest level that did not hold, with what was kept there."""
    if tolerance.broken is None:
        return "" if tolerance.why_not else "not at any level that was tried"
    trial = next(trial for trial in tolerance.trials if trial.level == tolerance.broken)
    doubt = f", but {trial.episodes} episodes leave it in doubt" if trial.held is None else ""
    return f"{amount(tolerance.fault, trial.level)}: keeps {trial.kept:z.0%}{doubt}"


def holding(tolerance: Tolerance) -> str:
    if tolerance.tolerated is None:
        return tolerance.note
    if not tolerance.tolerated:
        return "no level shown"
    return amount(tolerance.fault, tolerance.tolerated) + (" or more" if tolerance.broken is None else "")


def meets_sheet(tolerance: Tolerance) -> bool | None:
    """Whether it holds at the level that its data sheet states, or None if the levels that were tried do not tell."""
    rated = tolerance.fault.rated or 1
    if (tolerance.tolerated or 0) >= rated:
        return True
    return False if tolerance.broken is not None and tolerance.broken <= rated else None


def sentences(found: Sequence[Tolerance]) -> list[str]:
    """One for each agent, such as "... keeps 80% up to 0.031 rad of sensor noise, or 1 step (8 ms) of delay."."""
    lines = []
    for (env, agent, keep), own in groupby(found, lambda each: (each.env, each.agent, each.keep)):
        measured = [each for each in own if each.tolerated is not None]
        held = [f"{amount(t.fault, t.tolerated)} of {subject(t.fault)}" for t in measured if t.tolerated]
        lost = [f"{amount(t.fault, t.broken)} of {subject(t.fault)}" for t in measured if t.broken and not t.tolerated]
        parts = [f"keeps {100 * keep:g}% up to {', or '.join(held)}"] if held else []
        parts += [f"is not shown to keep {100 * keep:g}% even at {', or '.join(lost)}"] if lost else []
        lines.append(f"{env}/{agent} {'. It '.join(parts) or 'has no tolerance that could be measured'}.")
    return lines


def table(found: Sequence[Tolerance]) -> list[list[str]]:
    rows = [[f"{each.env}/{each.agent}", each.attack, holding(each), breaking(each)] for each in found]
    return [["agent", "attack", "holds up to", "fails, or is in doubt, at"], *rows]
