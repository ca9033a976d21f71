"""From two runs to a verdict: returns, failures, floors and certificates. Whatever is missing fails."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from robench.gate import floors
from robench.gate.certificates import check_certificates
from robench.gate.comparable import simulator_changes
from robench.gate.more_seeds import Player, Settled, settle
from robench.gate.pairs import Pair, Side
from robench.gate.rules import Outcome, rule
from robench.gate.verdict import Effort, Finding, Stop, Tolerances, Verdict
from robench.reporting.audit import HIDDEN
from robench.specs.faced import RowName
from robench.specs.manifest import AgentRecord
from robench.storage.records import Run


def compare(
    baseline: Run,
    run: Run,
    pairs: Sequence[tuple[AgentRecord, AgentRecord | None]],
    limits: Tolerances,
    players: Mapping[str, Player] | None = None,
    updating: bool = False,
    floor_players: Mapping[str, Player] | None = None,
) -> Verdict:
    """Judge each baseline agent of `pairs` against its successor in `run`.

    `players` holds, by the baseline agent's label, whatever can play both again, and `floor_players` whatever can
    play the successor alone. If the simulator has changed, the baseline's episodes of the agents in `players` must be
    from the new one. While `updating` the baseline, only floors get more seeds.
    """
    baseline.require_complete(old for old, _ in pairs)
    floors.check_floors(limits, [old for old, _ in pairs])
    findings = []
    warnings = []
    complete = []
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

    cell_rule = partial(rule, limits=limits, cells=sum(len(pair.cells) for pair in complete))
    efforts = []
    for pair in complete:
        label = pair.old.record.label
        keys = {cell.key for cell in pair.cells}
        on_floors = floors.of_returns(pair.new, limits, (floor_players or {}).get(label), keys)
        others = [*_gradients(pair), *(each._replace(agent=label) for each in on_floors)]
        others += check_certificates(pair, limits)
        if players and label in players:
            failed = not all(finding.passed for finding in others)
            stop = Stop.FAILED if failed else Stop.UPDATING if updating else None
            settled = settle(pair, players[label], cell_rule, limits, stop)
        else:
            settled = Settled(pair, Stop.NO_WEIGHTS if players is not None else Stop.stored(pair.old.record))
        own = []
        for cell in settled.pair.cells:
            ruling = cell_rule(cell, True)
            finding = settled.finding(cell, ruling, limits)
            words = ["regression" if ruling.outcome is Outcome.WORSE else "", finding.detail, cell.detail]
            own.append(finding._replace(detail="; ".join(filter(None, words))))
        findings += [*own, *others]
        stop = Stop.DECIDED if all(finding.decided for finding in own) else settled.stop
        efforts.append(Effort(label, len(settled.pair.old.episodes), len(settled.pair.new.episodes), stop))
        warnings += _warnings(pair)
    return Verdict(sorted(findings, key=lambda finding: finding.agent), warnings, efforts=efforts)


def _gaps(run: Run, old: AgentRecord, new: AgentRecord | None) -> list[str]:
    """What the baseline has of an agent, and the new run lacks."""
    if new is None:
        return [f"{run.folder} has no such agent"]
    gaps = [f"no episodes at eps {eps:g}" for eps in old.eps if eps not in new.eps]
    for attack, level in old.cells:
        if not RowName.parse(attack).lender and (attack, level) not in new.cells:
            why = new.not_applicable.get(attack, "it was not run")
            gaps.append(f"no episodes of the attack {attack} at {level:g}: {why}")
    return [*gaps, *run.gaps(new)]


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
