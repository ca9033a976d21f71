"""The gate's rules: a regression is both large and significant, and whatever is missing fails."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from robench import stats
from robench.errors import InputError
from robench.gate.verdict import Check, Finding, Tolerances, Verdict
from robench.reporting.audit import HIDDEN
from robench.reporting.tables import tightest
from robench.specs.manifest import AgentRecord
from robench.specs.suite import MAX_EPISODES
from robench.storage.records import BORROWED, CLEAN, Run

ROUNDING = 1e-5  # a certificate this small is zero


class Cell(NamedTuple):
    """Two agents' returns on the same seeds."""

    agent: str
    check: str
    old: Sequence[float]
    new: Sequence[float]
    detail: str = ""
    trainings: bool = False  # whether the returns are the means of training runs
    kind: Check = Check.CLEAN


def compare(
    baseline: Run, run: Run, pairs: Sequence[tuple[AgentRecord, AgentRecord | None]], limits: Tolerances
) -> Verdict:
    """Judge each baseline agent of `pairs` against its successor in `run`."""
    baseline.require_complete(old for old, _ in pairs)
    check_floors(limits, [old for old, _ in pairs])
    cells: list[Cell] = []
    others: list[Finding] = []
    warnings = []
    for old, new in pairs:
        if gaps := _gaps(run, old, new):
            detail = gaps[0] + (f" (and {len(gaps) - 1} more)" if gaps[1:] else "")
            others.append(Finding(old.label, "missing results", False, detail, acceptable=False))
            continue
        assert new is not None
        own = {eps: cell._replace(trainings=bool(old.train_seeds)) for eps, cell in _cells(baseline, old, run, new)}
        cells += own.values()
        if new.hides_gradients and not old.hides_gradients:
            others.append(Finding(old.label, "gradients", False, HIDDEN))
        if not (old.played and old.eps):
            warnings.append(f"{old.label}: the baseline has no attacked episodes, so no worst case was checked")
        elif new.hides_gradients:
            warnings.append(f"{old.label}: {HIDDEN}")
        others += _floors(own, run, new, limits)
        others += _certificates(baseline, old, run, new, limits)
        others += _certified_returns(baseline, old, run, new, limits)
    findings = sorted([*judge(cells, limits), *others], key=lambda finding: finding.agent)
    return Verdict(findings, [*warnings, *_power_warnings(cells, limits)])


def judge(cells: Sequence[Cell], limits: Tolerances) -> list[Finding]:
    """A cell fails if its mean fell by more than the tolerance, significantly after Holm's correction."""
    findings = []
    p_values = stats.holm([stats.drop_p_value(np.subtract(cell.old, cell.new).tolist()) for cell in cells])
    for cell, p in zip(cells, p_values, strict=True):
        old, new = float(np.mean(cell.old)), float(np.mean(cell.new))
        large, significant = old - new > limits.tolerance * abs(old), p < limits.alpha
        # A few training runs give the test little power, so for them it is enough that no two sides come close.
        significant |= cell.trainings and min(cell.old) - max(cell.new) > limits.tolerance * abs(old)
        verdict = f"{'regression' if significant else 'not significant'}, p = {p:.2g}" if large else ""
        detail = "; ".join(filter(None, [verdict, cell.detail]))
        findings.append(Finding(cell.agent, cell.check, not (large and significant), detail, old, new, kind=cell.kind))
    return findings


def _gaps(run: Run, old: AgentRecord, new: AgentRecord | None) -> list[str]:
    if new is None:
        return [f"{run.folder} has no such agent"]
    attacks = [attack for attack in old.played if BORROWED not in attack and attack not in new.played]
    return [
        *(f"no episodes at eps {eps:g}" for eps in old.eps if eps not in new.eps),
        *(f"no episodes of the attack {a}: {new.not_applicable.get(a, 'it was not run')}" for a in attacks),
        *run.gaps(new),
    ]


def _cells(baseline: Run, old: AgentRecord, run: Run, new: AgentRecord) -> Iterator[tuple[float, Cell]]:
    seeds = baseline.manifest.protocol.seeds
    yield 0, Cell(old.label, "clean return", baseline.returns(old, CLEAN, 0), run.returns(new, CLEAN, 0, seeds))
    faced = {attack.partition(BORROWED)[0] for attack in old.played}
    attacks = [attack for attack in new.played if attack.partition(BORROWED)[0] in faced]
    for eps in old.eps:
        if before := baseline.worst_attack(old, eps):
            after = run.worst_attack(new, eps, attacks, seeds) or before
            returns = baseline.returns(old, before, eps), run.returns(new, after, eps, seeds)
            detail = after if before == after else f"{after}, was {before}"
            yield eps, Cell(old.label, f"worst-case return at eps {eps:.4g}", *returns, detail, kind=Check.WORST_CASE)


def check_floors(limits: Tolerances, entries: Sequence[AgentRecord]) -> None:
    """Refuse a floor that no cell would be held to."""
    known = sorted({eps for entry in entries if entry.played for eps in entry.eps})
    floors = limits.min_worst if isinstance(limits.min_worst, dict) else {}
    if limits.min_worst is not None and not known:
        raise InputError("the baseline has no attacked episodes, so a worst-case floor cannot apply; leave it out")
    for wanted in floors:
        if not any(math.isclose(wanted, eps, rel_tol=1e-3) for eps in known):
            raise InputError(f"a floor at eps {wanted:g}, which the baseline lacks; choose from: {str(known)[1:-1]}")


def _floors(cells: dict[float, Cell], run: Run, new: AgentRecord, limits: Tolerances) -> Iterator[Finding]:
    """A floor also counts the attacks that only the new run played."""
    for eps, cell in cells.items():
        floor = limits.min_worst if eps else limits.min_clean
        if isinstance(floor, dict):
            floor = max((v for at, v in floor.items() if math.isclose(at, eps, rel_tol=1e-3)), default=None)
        if floor is not None:
            played = [run.returns(new, attack, eps) for attack in (new.played if eps else [CLEAN])]
            mean = min(float(np.mean(returns)) for returns in (cell.new, *played))
            yield Finding(cell.agent, f"floor on {cell.check}", mean >= floor, f"floor {floor:g}", None, mean, False)


def _certificates(baseline: Run, old: AgentRecord, run: Run, new: AgentRecord, limits: Tolerances) -> Iterator[Finding]:
    for eps in old.eps:
        before, after = tightest(baseline, old, eps), tightest(run, new, eps, baseline.manifest.protocol.bounds)
        if before is not None and before.l2 is not None:
            name, was, now = "certified l2", before.l2, after.l2 if after else None
            held = now is not None and 0 <= now <= was * (1 + limits.certificate_tolerance) + ROUNDING
        elif before is not None and before.certified_rate is not None:
            name, was, now = "certified rate", before.certified_rate, after.certified_rate if after else None
            held = now is not None and now >= was - limits.rate_tolerance
        else:
            continue
        detail = "" if held else (after.note or "regression: the certificate loosened") if after else "missing"
        yield Finding(old.label, f"{name} at eps {eps:.4g}", held, detail, was, now)


def _certified_returns(
    baseline: Run, old: AgentRecord, run: Run, new: AgentRecord, limits: Tolerances
) -> Iterator[Finding]:
    def mean(side: Run, entry: AgentRecord, eps: float) -> float | None:
        rows = [row for row in side.returns_certified(entry, eps) if row.seed in baseline.manifest.protocol.seeds]
        found = [row.certified_return for row in rows if row.certified_return is not None]
        return float(np.mean(found)) if rows and len(found) == len(rows) else None

    for eps in old.eps:
        if (was := mean(baseline, old, eps)) is not None:
            held = (now := mean(run, new, eps)) is not None and now >= was - limits.certificate_tolerance * abs(was)
            detail = "" if held else "regression: the certificate loosened"
            yield Finding(old.label, f"certified return at eps {eps:.4g}", held, detail, was, now)


def _power_warnings(cells: Sequence[Cell], limits: Tolerances) -> Iterator[str]:
    """Chaotic tasks undo the pairing, so the differences are taken to spread as those of independent runs do."""

    def needed(cell: Cell) -> float:
        spread = max(math.sqrt(2) * np.std(cell.old, ddof=1), np.std(np.subtract(cell.old, cell.new), ddof=1))
        drop = limits.tolerance * abs(float(np.mean(cell.old)))
        return stats.episodes_needed(drop, float(spread), limits.alpha / len(cells))

    for agent in dict.fromkeys(cell.agent for cell in cells):
        own = [cell for cell in cells if cell.agent == agent]
        if own[0].trainings:
            yield f"{agent}: with {len(own[0].old)} training seeds only a large drop shows; raise train_seeds"
        elif (have := len(own[0].old)) == 1:
            yield f"{agent}: 1 episode is too few for a test, so the tolerance alone decides; use at least 10 episodes"
        elif short := [(count, cell.check) for cell in own if (count := needed(cell)) > have]:
            counts = [f"{f'over {MAX_EPISODES}' if n > MAX_EPISODES else n} for {check}" for n, check in short]
            yield (
                f"{agent}: the baseline's {have} episodes are too few to detect a drop of {limits.tolerance:.0%} "
                f"four times in five; episodes needed: {', '.join(counts)}"
            )
