"""From two runs to a verdict: returns, failures, floors and certificates. Whatever is missing fails."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from robench.gate import floors
from robench.gate.best_episodes import held_against_the_best
from robench.gate.certificates import check_certificates
from robench.gate.comparable import simulator_changes
from robench.gate.more_seeds import Play, Player, Rule, Settled, settle, unsettled
from robench.gate.pairs import Pair, Side
from robench.gate.rules import Outcome, rule
from robench.gate.verdict import Check, Effort, Finding, Stop, Tolerances, Verdict
from robench.reporting.audit import HIDDEN
from robench.specs.faced import RowName
from robench.specs.manifest import AgentRecord
from robench.storage.records import Run

AGAINST_THE_BEST = "against the baseline's best episode, since its agent cannot be played"


def compare(
    baseline: Run,
    run: Run,
    pairs: Sequence[tuple[AgentRecord, AgentRecord | None]],
    limits: Tolerances,
    players: Mapping[str, Player] | None = None,
    updating: bool = False,
    successors: Mapping[str, Play] | None = None,
) -> Verdict:
    """Judge each baseline agent of `pairs` against its successor in `run`.

    `players` holds, by the baseline agent's label, whatever can play both again, and `successors` whatever can
    play the successor alone. If the simulator has changed, the baseline's episodes of the agents in `players` must be
    from the new one. While `updating` the baseline, only floors get more seeds.
    """
    baseline.require_complete(old for old, _ in pairs)
    floors.check_floors(limits, [old for old, _ in pairs])
    players = players or {}
    successors = successors or {}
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
        playable = old.label in players
        complete.append(Pair(Side(baseline, old), Side(run, new), same_simulator=playable or not changes))
        if changes:
            remedy = "so its agent was played again" if playable else "so its returns may differ for that reason alone"
            warnings.append(f"{old.label}: the baseline was made on another simulator ({changes}), {remedy}")

    cell_rule = partial(rule, limits=limits, cells=sum(len(pair.cells) for pair in complete))
    efforts = []
    for pair in complete:
        label = pair.old.record.label
        keys = {cell.key for cell in pair.cells}
        on_floors = floors.of_returns(pair.new, limits, successors.get(label), keys)
        others = [*_gradients(pair), *(each._replace(agent=label) for each in on_floors)]
        others += check_certificates(pair, limits)
        failed = not all(finding.passed for finding in others)
        stop = Stop.FAILED if failed else Stop.UPDATING if updating else None
        remark = ""
        if label in players:
            settled = _with_both_playing(pair, players[label], cell_rule, limits, stop)
        else:
            settled = Settled(pair, Stop.NO_WEIGHTS if label in successors else Stop.stored(pair.old.record))
            may_play = label in successors and not stop and unsettled(pair, cell_rule, limits)
            if may_play and (raised := held_against_the_best(pair, successors[label], cell_rule, limits)):
                settled = Settled(raised, Stop.DECIDED)
                remark = AGAINST_THE_BEST
        own = []
        for cell in settled.pair.cells:
            ruling = cell_rule(cell, True)
            finding = settled.finding(cell, ruling, limits)
            words = ["regression" if ruling.outcome is Outcome.WORSE else "", finding.detail, remark or cell.detail]
            own.append(finding._replace(detail="; ".join(filter(None, words))))
        findings += [*own, *others]
        stop = Stop.DECIDED if all(finding.decided for finding in own) else settled.stop
        old_episodes = (pair if remark else settled.pair).old.episodes
        efforts.append(Effort(label, len(old_episodes), len(settled.pair.new.episodes), stop))
        warnings += _warnings(pair)
    return Verdict(sorted(findings, key=lambda finding: finding.agent), warnings, efforts=efforts)


def _with_both_playing(pair: Pair, player: Player, cell_rule: Rule, limits: Tolerances, stop: Stop | None) -> Settled:
    """Let the baseline's agent meet the new attacks, since a luckier preparation is no regression. Then play on.

    With a reason to `stop`, no further seed is played.
    """
    if open_cells := unsettled(pair, cell_rule, limits):
        lost = any(cell.kind is Check.CLEAN and outcome is Outcome.WORSE for cell, outcome in open_cells)
        pair = replace(pair, old=pair.old.with_episodes(player.cross(thorough=not stop and not lost)))
    return Settled(pair, stop) if stop else settle(pair, player.play, cell_rule, limits)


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
