"""From two runs to a verdict: returns, floors and certificates. Whatever is missing fails."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from robench.gate.certificates import check_certificates
from robench.gate.comparable import simulator_changes
from robench.gate.floors import check_floors, floor_on
from robench.gate.more_seeds import Player, Settled, settle
from robench.gate.pairs import Pair, Side
from robench.gate.rules import Cell, Outcome, rule
from robench.gate.verdict import ROUNDING, Effort, Finding, Stop, Tolerances, Verdict
from robench.reporting.audit import HIDDEN
from robench.specs.manifest import AgentRecord
from robench.storage.records import BORROWED, Run


def compare(
    baseline: Run,
    run: Run,
    pairs: Sequence[tuple[AgentRecord, AgentRecord | None]],
    limits: Tolerances,
    players: Mapping[str, Player] | None = None,
    updating: bool = False,
) -> Verdict:
    """Judge each baseline agent of `pairs` against its successor in `run`.

    `players` holds, by the baseline agent's label, whatever can play both again. If the simulator has changed, the
    baseline's episodes of those agents must be from the new one. While `updating` the baseline, no seeds are added.
    """
    baseline.require_complete(old for old, _ in pairs)
    check_floors(limits, [old for old, _ in pairs])
    findings, warnings, complete = [], [], []
    changes = simulator_changes(baseline.manifest.versions, run.manifest.versions)
    for old, new in pairs:
        if gaps := _gaps(run, old, new):
            detail = gaps[0] + (f" (and {len(gaps) - 1} more)" if gaps[1:] else "")
            findings.append(Finding(old.label, "missing results", False, detail, acceptable=False))
            continue
        assert new is not None
        playable = old.label in (players or {})
        complete.append(Pair(Side(baseline, old), Side(run, new), same_simulator=playable or not changes))
        if changes:
            remedy = "so its agent was played again" if playable else "so its returns may differ for that reason alone"
            warnings.append(f"{old.label}: the baseline was made on another simulator ({changes}), {remedy}")

    cells, efforts = sum(len(pair.cells) for pair in complete), []
    for pair in complete:
        label = pair.old.record.label
        exact = [*_gradients(pair), *_floors(pair, limits), *check_certificates(pair, limits)]
        if players and label in players:
            stop = Stop.FAILED if not all(finding.passed for finding in exact) else Stop.UPDATING if updating else None
            settled = settle(pair, players[label], limits, cells, stop)
        else:
            settled = Settled(pair, Stop.STORED_RUNS if players is None else Stop.NO_WEIGHTS)
        own = judge(settled.pair.cells, limits, cells)
        findings += [*own, *exact]
        efforts.append(_effort(settled, own))
        warnings += _warnings(pair)
    return Verdict(sorted(findings, key=lambda finding: finding.agent), warnings, efforts=efforts)


def judge(cells: Sequence[Cell], limits: Tolerances, total: int | None = None) -> list[Finding]:
    """The findings on cells that will get no more seeds. `total` counts the cells of the whole check."""
    findings = []
    for cell in cells:
        outcome, reason = rule(cell, limits, total or len(cells), last=True)
        decided = outcome in (Outcome.HELD, Outcome.WORSE)
        passed = not outcome.fails(limits)
        summary = "regression" if outcome is Outcome.WORSE else "" if decided else "undecided"
        if outcome is Outcome.UNDECIDED and limits.strict:
            summary += ", which --strict does not allow"
        old, new = float(np.mean(cell.old)), float(np.mean(cell.new))
        if outcome is Outcome.HELD and old - new > limits.tolerance * abs(old) + ROUNDING:
            reason = "the drop is small beside the clean return"
        detail = "; ".join(filter(None, [summary, reason, cell.detail]))
        findings.append(
            Finding(
                cell.agent, cell.check, passed, detail, old, new, kind=cell.kind, decided=decided, seeds=len(cell.old)
            )
        )
    return findings


def _effort(settled: Settled, findings: Sequence[Finding]) -> Effort:
    old, new = settled.pair.old, settled.pair.new
    old_count, new_count = (
        sum((row.env, row.agent) == side.record.key for row in side.run.episodes) for side in (old, new)
    )
    stop = Stop.DECIDED if all(finding.decided for finding in findings) else settled.stop
    return Effort(old.record.label, old_count, new_count, stop)


def _gaps(run: Run, old: AgentRecord, new: AgentRecord | None) -> list[str]:
    if new is None:
        return [f"{run.folder} has no such agent"]
    attacks = [attack for attack in old.played if BORROWED not in attack and attack not in new.played]
    return [
        *(f"no episodes at eps {eps:g}" for eps in old.eps if eps not in new.eps),
        *(f"no episodes of the attack {a}: {new.not_applicable.get(a, 'it was not run')}" for a in attacks),
        *(f"no episodes of {a} at {at:g}" for a, at in old.cells if old.faults and (a, at) not in new.cells),
        *run.gaps(new),
    ]


def _gradients(pair: Pair) -> Iterator[Finding]:
    if pair.new.record.hides_gradients and not pair.old.record.hides_gradients:
        yield Finding(pair.old.record.label, "gradients", False, HIDDEN)


def _warnings(pair: Pair) -> Iterator[str]:
    label = pair.old.record.label
    if pair.old.record.falsified:
        yield f"{label}: one of the baseline's certificates was falsified, so none was checked"
    if len(pair.cells) == 1:
        yield f"{label}: the baseline has no attacked episodes, so no worst case was checked"
    elif pair.new.record.hides_gradients:
        yield f"{label}: {HIDDEN}"


def _floors(pair: Pair, limits: Tolerances) -> Iterator[Finding]:
    """A floor also counts the attacks, smaller eps and seeds that only the new run played."""
    run, record = pair.new.run, pair.new.record
    for cell in pair.cells:
        whole = run.returns(record, cell.fault, cell.eps) if cell.fault else run.combined(record, cell.eps)
        mean = float(np.minimum(np.mean(cell.new), np.mean(whole)))
        yield from floor_on(cell.agent, cell.check, cell.eps, mean, limits)
