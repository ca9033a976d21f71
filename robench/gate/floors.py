"""Floors on returns and on tolerances. They need no baseline."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from robench.errors import InputError
from robench.gate.verdict import ROUNDING, Finding, Tolerances
from robench.reporting import levels, tolerances
from robench.specs.manifest import AgentRecord
from robench.storage.records import CLEAN, COMBINED, Run
from robench.storage.tolerances import Tolerance


def check_floors(limits: Tolerances, entries: Sequence[AgentRecord]) -> None:
    """Refuse a floor that no cell would be held to."""
    known = sorted({eps for entry in entries for _, eps in entry.cells})
    floors = limits.min_worst if isinstance(limits.min_worst, dict) else {}
    if limits.min_worst is not None and not known:
        raise InputError("the baseline has no attacked episodes, so a worst-case floor cannot apply; leave it out")
    for wanted in floors:
        if not any(math.isclose(wanted, eps, rel_tol=1e-3) for eps in known):
            raise InputError(f"a floor at eps {wanted:g}, which the baseline lacks; choose from: {str(known)[1:-1]}")


def floor_on(agent: str, check: str, eps: float, mean: float, limits: Tolerances) -> Iterator[Finding]:
    """The finding on a mean return, if there is a floor at its eps."""
    floor = limits.min_worst if eps else limits.min_clean
    if isinstance(floor, dict):
        floor = max((value for at, value in floor.items() if math.isclose(at, eps, rel_tol=1e-3)), default=None)
    if floor is not None:
        met = math.isfinite(mean) and mean >= floor - ROUNDING
        yield Finding(agent, f"floor on {check}", met, f"floor {floor:g}", None, mean, False)


def of_returns(run: Run, record: AgentRecord, limits: Tolerances) -> list[Finding]:
    """The floors on one agent's returns, where there is no baseline. Whatever is missing fails."""
    if gaps := run.gaps(record):
        return [Finding(record.label, "missing results", False, gaps[0], acceptable=False)]
    means = {("clean return", 0.0): fmean(run.returns(record, CLEAN, 0))}
    for name, level in record.cells if record.faults else ():
        check = f"return under {name} at {levels.amount(record.faults[name], level)}"
        means[check, level] = fmean(run.returns(record, name, level))
    for eps in record.eps if record.played else ():
        means[f"worst-case return at eps {eps:.4g}", eps] = fmean(run.combined(record, eps))
    found = [each for (check, eps), mean in means.items() for each in floor_on(record.label, check, eps, mean, limits)]
    wanted = limits.min_worst if isinstance(limits.min_worst, dict) else {}
    lacking = [eps for eps in wanted if not any(math.isclose(eps, own, rel_tol=1e-3) for _, own in means)]
    if lacking or (limits.min_worst is not None and len(means) == 1):
        detail = "no attacked episodes" + (f" at eps {lacking[0]:g}" if lacking else "")
        found.append(Finding(record.label, "missing results", False, detail, acceptable=False))
    return found


def of_tolerance(found: Tolerance, level: float) -> Finding:
    """A level that stays undecided fails, and so does a fault that cannot apply."""
    check = f"keeps {100 * found.keep:g}% at {levels.amount(found.fault, level)} of {found.attack}"
    if found.tolerated is None:
        return Finding(f"{found.env}/{found.agent}", check, False, found.note, acceptable=False)
    met = found.tolerated >= level * (1 - ROUNDING)
    last = next(trial for trial in found.trials if trial.level == (found.tolerated if met else found.broken))
    detail = f"at {levels.amount(found.fault, last.level)} it keeps {last.kept:z.0%}"
    detail += ", but the episodes leave it in doubt" if last.held is None else ""
    return Finding(f"{found.env}/{found.agent}", check, met, detail, acceptable=False, seeds=last.episodes)


def on_grid(run: Run, record: AgentRecord, name: str, level: float, keep: float) -> Finding:
    """From a finished run, which must have played `level` or a higher one."""
    if name not in record.attacks and (name != COMBINED or record.faults):
        known = ", ".join([*record.attacks, *([] if record.faults else [COMBINED])])
        raise InputError(f"{run.folder}: {record.label} was not played under {name}; give --agent, or one of: {known}")
    found = tolerances.on_grid(run, record, name, keep)
    enough = min((trial.level for trial in found.trials if trial.level >= level * (1 - ROUNDING)), default=None)
    if enough is None and found.broken is None and not found.why_not:
        raise InputError(f"{run.folder}: has no level of {name} as high as {level:g}; give --agent, to play it")
    trials = tuple(trial for trial in found.trials if trial.level <= (enough or math.inf))
    return of_tolerance(found.model_copy(update={"trials": trials}), level)
