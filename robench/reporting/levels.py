"""Levels and tolerances in a user's words."""

import math
from collections.abc import Sequence
from itertools import combinations, groupby

from robench.specs.faced import COMBINED
from robench.specs.faults import OWN_SCALE, TASK_SCALE, FaultRecord
from robench.storage.tolerances import Tolerance, Trial

NAMED_PARTS = 3  # more sensors or motors than this are only counted
HEADINGS = ("holds up to", "result there", "crashes there", "widest gap below", "fails, or is in doubt, at")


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


def brief(fault: FaultRecord, level: float) -> str:
    """Like `amount`, for a crowded table: steps are only a time, and a multiple of the scale is a bare number."""
    if fault.style == "steps" and fault.step_seconds:
        return f"{1000 * level * fault.step_seconds:.4g} ms"
    return _short(level) if fault.unit in (TASK_SCALE, OWN_SCALE) else amount(fault, level)


def _short(value: float) -> str:
    """To three digits, with no exponent for thousands."""
    return f"{float(f'{value:.3g}'):g}"


def subject(fault: FaultRecord) -> str:
    """Such as "sensor delay", or "worst sensor error on knee.angle"."""
    names, kind = (fault.sensors, "sensors") if fault.sensors else (fault.motors, "motors")
    if not names:
        return fault.meaning
    return f"{fault.meaning} on {', '.join(names) if len(names) <= NAMED_PARTS else f'{len(names)} {kind}'}"


def share(trial: Trial) -> str:
    """Such as "89%". A loss can be larger than all that was at stake."""
    return f"{trial.kept:z.0%}" if trial.kept > 0 else "nothing"


def outcome(trial: Trial) -> str:
    """Such as "return 3120 (clean 3512), keeps 89%", with the success rates if the task reports them."""
    if trial.unstable:
        return "the simulation diverged"
    if trial.searched_steps is not None:
        return f"the search found {'no' if trial.held else 'a'} fall in {trial.searched_steps:,} steps"
    words = f"keeps {share(trial)}"
    if trial.clean_return is not None and trial.mean_return is not None:
        words = f"return {_figure(trial.mean_return)} (clean {_figure(trial.clean_return)}), {words}"
    if trial.clean_success_rate is not None and trial.success_rate is not None:
        words += f", success {trial.success_rate:.0%} (clean {trial.clean_success_rate:.0%})"
    if trial.held is None:
        words += f", in doubt after {trial.episodes} episodes"
    return words


def _figure(value: float) -> str:
    """To four digits, with no exponent below a million."""
    return f"{float(f'{value:.4g}'):zg}"


def crashes(trial: Trial) -> str:
    """Such as "0 of 300, rate at most 1%"."""
    if trial.crashes is None:
        return ""
    count = f"{trial.crashes} of {trial.episodes}"
    if trial.crash_rate_below is None:
        return f"{count} searched, rules out no rate"
    return f"{count}, rate at most {rate(trial.crash_rate_below)}"


def rate(bound: float) -> str:
    """Round a bound on a rate up, to a tenth of a percent."""
    return f"{math.ceil(1000 * bound) / 10:g}%"


def breaking(tolerance: Tolerance) -> str:
    """The smallest level that did not hold, with what was kept there."""
    if (trial := tolerance.at_broken) is None:
        return "" if tolerance.why_not else "not at any level that was tried"
    return f"{amount(tolerance.fault, trial.level)}: {outcome(trial)}"


def holding(tolerance: Tolerance) -> str:
    if tolerance.tolerated is None:
        return tolerance.note
    words = amount(tolerance.fault, tolerance.tolerated) if tolerance.at_tolerated else "no level shown"
    if tolerance.broken is None:
        words += " or less" if tolerance.fault.nominal else " or more"
    return f"{words} ({tolerance.note})" if tolerance.outdated else words


def cells(tolerance: Tolerance) -> list[str]:
    """One for each of HEADINGS."""
    held = tolerance.at_tolerated
    return [
        holding(tolerance),
        outcome(held) if held else "",
        crashes(held) if held else "",
        amount(tolerance.fault, tolerance.spacing) if tolerance.spacing else "",
        breaking(tolerance),
    ]


def rule(keep: float | None) -> str:
    """Say what it means to hold: "keeps 80%", or for a robot "stays up"."""
    return "stays up" if keep is None else f"keeps {100 * keep:g}%"


def meets_sheet(tolerance: Tolerance) -> bool | None:
    """Whether it holds at the level that its data sheet states, or None if the levels that were tried do not tell."""
    rated = tolerance.fault.rated or 1
    if tolerance.reaches(rated):
        return True
    severity = tolerance.fault.severity
    return False if tolerance.broken is not None and severity(tolerance.broken) <= severity(rated) else None


def sentences(found: Sequence[Tolerance]) -> list[str]:
    """One for each agent, such as "... keeps 80% up to 0.031 rad of sensor noise, or 1 step (8 ms) of delay."."""
    lines = []
    for (env, agent, keep), own in groupby(found, lambda each: (each.env, each.agent, each.keep)):
        held = []
        lost = []
        for each in own:
            if each.at_tolerated:
                held.append(f"{amount(each.fault, each.at_tolerated.level)} of {subject(each.fault)}")
            elif each.at_broken:
                lost.append(f"{amount(each.fault, each.at_broken.level)} of {subject(each.fault)}")
        failing = "falls" if keep is None else f"is not shown to keep {100 * keep:g}%"
        parts = [f"{rule(keep)} up to {', or '.join(held)}"] if held else []
        parts += [f"{failing} even at {', or '.join(lost)}"] if lost else []
        lines.append(f"{env}/{agent} {'. It '.join(parts) or 'has no tolerance that could be measured'}.")
    return lines


def mixes_scales(found: Sequence[Tolerance]) -> bool:
    """Tell whether the levels on some task multiply more than one scale, or are in more than one norm."""
    scaled = [each for each in found if each.scale_key]
    for first, second in combinations(scaled, 2):
        two_norms = first.norm and second.norm and first.norm != second.norm
        if first.env == second.env and (first.scale_key != second.scale_key or two_norms):
            return True
    return False


def table(found: Sequence[Tolerance]) -> list[list[str]]:
    """With a header row. Where the rows are not all on one scale, each names its own."""
    rows = [["agent", "attack", *HEADINGS]]
    rows += [[f"{each.env}/{each.agent}", each.attack, *cells(each)] for each in found]
    if not mixes_scales(found):
        return rows
    scales = ["scale", *(each.scale for each in found)]
    return [[*row, scale] for row, scale in zip(rows, scales, strict=True)]
