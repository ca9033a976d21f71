"""The gate's checks on certificates. These involve no chance, so a tolerance alone decides."""

import math
from collections.abc import Iterator
from statistics import fmean

from robench.gate.pairs import Pair, Side
from robench.gate.verdict import ROUNDING, Finding, Tolerances
from robench.reporting.tables import tightest
from robench.storage.falsified import NOTES

NEGLIGIBLE_L2 = 1e-5
LOOSENED = "regression: the certificate loosened"


def check_certificates(pair: Pair, limits: Tolerances) -> Iterator[Finding]:
    """An agent of which any certificate was falsified counts as having none."""
    if (kind := pair.new.record.falsified) and not pair.old.record.falsified:
        yield Finding(pair.old.record.label, "sound certificates", False, NOTES[kind])
    if not pair.old.record.falsified:
        yield from _actions(pair, limits)
        yield from _returns(pair, limits)


def _actions(pair: Pair, limits: Tolerances) -> Iterator[Finding]:
    old, new = pair.old, pair.new
    for eps in old.record.eps:
        before = tightest(old.run, old.record, eps)
        after = tightest(new.run, new.record, eps, old.run.manifest.protocol.bounds)
        standing = None if new.record.falsified else after
        if before is not None and before.l2 is not None:
            name, was, now = "certified l2", before.l2, standing.l2 if standing else None
            held = now is not None and 0 <= now <= was * (1 + limits.certificate_tolerance) + NEGLIGIBLE_L2
        elif before is not None and before.certified_rate is not None:
            name, was, now = "certified rate", before.certified_rate, standing.certified_rate if standing else None
            held = now is not None and was - limits.rate_tolerance - ROUNDING <= now <= 1 + ROUNDING
        else:
            continue
        detail = "" if held else (after and after.note) or _why_not(new, now)
        yield Finding(old.record.label, f"{name} at eps {eps:.4g}", held, detail, was, now)


def _returns(pair: Pair, limits: Tolerances) -> Iterator[Finding]:
    seeds = pair.old.run.manifest.protocol.seeds
    for eps in pair.old.record.eps:
        if (was := _mean_certified_return(pair.old, eps, seeds)) is not None:
            now = _mean_certified_return(pair.new, eps, seeds)
            held = now is not None and now >= was - limits.certificate_tolerance * abs(was) - ROUNDING
            detail = "" if held else _why_not(pair.new, now)
            yield Finding(pair.old.record.label, f"certified return at eps {eps:.4g}", held, detail, was, now)


def _mean_certified_return(side: Side, eps: float, seeds: range) -> float | None:
    """None unless every seed has a finite one."""
    by_seed = {row.seed: row.certified_return for row in side.run.returns_certified(side.record, eps)}
    found = [value for seed in seeds if (value := by_seed.get(seed)) is not None and math.isfinite(value)]
    return fmean(found) if len(found) == len(seeds) and not side.record.falsified else None


def _why_not(new: Side, figure: float | None) -> str:
    if new.record.falsified:
        return "withdrawn, since one of its certificates was falsified"
    return "missing" if figure is None else LOOSENED
