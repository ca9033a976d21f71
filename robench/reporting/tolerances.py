"""The tolerances that a run's own grid shows, and those that `robench tolerance` has refined."""

import math
from collections.abc import Sequence

from robench.reporting import captions, levels
from robench.reporting.trials import has_something_to_keep, trial_of
from robench.specs.faced import COMBINED, FacedThreat
from robench.specs.faults import FaultRecord
from robench.specs.manifest import AgentRecord
from robench.storage.records import CLEAN, SEARCH, EpisodeRow, Run
from robench.storage.tolerances import NO_BETTER_THAN_RANDOM, Tolerance, conditions_of, scale_of, share_to_keep

NO_RANDOM_LEVEL = "the run does not hold a random policy's return; make it again"


def _threat(run: Run, record: AgentRecord, attack: str) -> FacedThreat | None:
    """Find the threat that the row `attack` belongs to, if the agent faced it."""
    threats = record.threats(run.manifest.protocol)
    return next((threat for threat in threats if attack in (threat.name, *threat.sources)), None)


def wording(run: Run, record: AgentRecord, attack: str) -> FaultRecord:
    threat = _threat(run, record, attack)
    if threat and not threat.combined:
        return threat.about
    searched = attack in (SEARCH, COMBINED) and SEARCH in record.played
    return levels.of_attack(attack, run.manifest.protocol.unit).model_copy(update={"searched": searched})


def _grid(run: Run, record: AgentRecord, attack: str, added: bool = False) -> list[float]:
    if added and attack == COMBINED:
        return [eps for eps in record.curve_eps if eps]
    threat = _threat(run, record, attack)
    return [level for level in threat.levels if level and threat.about.severity(level) > 0] if threat else []


def _rows(run: Run, record: AgentRecord, attack: str, level: float) -> list[EpisodeRow]:
    """Give a cell's episodes in the order of the run's seeds. A worst case succeeds only where every attack lets it."""
    by_seed = {row.seed: row for row in run.rows(record, attack, level)}
    successes = {row.seed: row.success for row in run.rows_for_rates(record, attack, level)}
    return [by_seed[seed]._replace(success=successes[seed]) for seed in run.manifest.protocol.seeds]


def _conditions(run: Run, record: AgentRecord) -> str:
    code = (record.code or {}).get(record.task.env), record.policy_code
    return conditions_of(record.task, record, run.manifest.protocol, code)


def _why_not(run: Run, record: AgentRecord, attack: str) -> str | None:
    if run.manifest.protocol.poisons:
        return "the run is one of poisoned training"
    if lost := [name for name in captions.unfinished(record) if attack == COMBINED or name in (CLEAN, attack)]:
        return f"{', '.join(lost)} did not finish"
    if attack in record.not_applicable or not record.played:
        return record.not_applicable.get(attack, "no attack applies")
    if record.random_level is None:
        return NO_RANDOM_LEVEL
    if not _grid(run, record, attack):
        return "it was played at no level above 0"
    cells = [(CLEAN, 0.0), *(cell for cell in record.cells if attack in (COMBINED, cell[0]))]
    if not all(math.isfinite(value) for cell in cells for value in run.returns(record, *cell)):
        return "the run lacks a finite return for some of its episodes"
    return None if has_something_to_keep(run.rows(record, CLEAN, 0), record.random_level) else NO_BETTER_THAN_RANDOM


def on_grid(run: Run, record: AgentRecord, attack: str, keep: float | None = None, added: bool = False) -> Tolerance:
    """Read the tolerance of a fault, of one attack, or of COMBINED off the run's grid, and any `added` eps if asked."""
    keep = share_to_keep(record.task, keep)
    fault = wording(run, record, attack)
    why_not = _why_not(run, record, attack)
    scale_source, scale_key = scale_of(fault, record)
    trials = []
    if not why_not and record.random_level is not None:
        clean = _rows(run, record, CLEAN, 0)
        for level in _grid(run, record, attack, added):
            rows = _rows(run, record, attack, level)
            trials.append(trial_of(level, rows, clean, record.random_level, keep, fault.searched, record.task_facts))
    return Tolerance(
        env=record.task.env,
        agent=record.agent,
        attack=attack,
        keep=keep,
        trials=tuple(trials),
        fault=fault,
        weights_sha256=record.weights_sha256,
        conditions=_conditions(run, record),
        smoothing=record.smoothing,
        norm=run.manifest.protocol.norm,
        why_not=why_not,
        scale_source=scale_source,
        scale_key=scale_key,
    )


def of_agent(run: Run, record: AgentRecord, refined: Sequence[Tolerance]) -> list[Tolerance]:
    """A refined tolerance takes the place of the grid's, if it is of these weights, conditions and fault.

    A level at which the run itself shows a failure still counts.
    """
    threats = record.threats(run.manifest.protocol)
    names = [threat.name for threat in threats if threat.levels or not threat.combined]
    found = {(name, share_to_keep(record.task, None)): on_grid(run, record, name, added=True) for name in names}
    subject = (*record.key, record.weights_sha256, _conditions(run, record))
    for each in refined:
        same_fault = all(each.fault.parts == threat.about.parts for threat in threats if threat.name == each.attack)
        same_norm = len({each.norm, run.manifest.protocol.norm} - {None}) < 2
        if (each.env, each.agent, each.weights_sha256, each.conditions) == subject and same_fault and same_norm:
            grid = on_grid(run, record, each.attack, each.keep, added=True).trials if each.attack in names else ()
            failed = [trial for trial in grid if trial.held is False]
            found[each.attack, each.keep] = each.model_copy(update={"trials": (*failed, *each.trials)})
    return list(found.values())
