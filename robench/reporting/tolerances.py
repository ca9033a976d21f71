"""The tolerances that a run's own grid shows, and those that `robench tolerance` has refined."""

from collections.abc import Sequence
from statistics import fmean

from robench import stats
from robench.reporting import captions, levels, shares
from robench.specs.faults import FaultRecord
from robench.specs.manifest import AgentRecord
from robench.storage.records import CLEAN, COMBINED, Run
from robench.storage.tolerances import DEFAULT_KEEP, NO_BETTER_THAN_RANDOM, Tolerance, Trial, conditions_of

NO_RANDOM_LEVEL = "the run does not hold a random policy's return; make it again"


def trial_of(level: float, returns: Sequence[float], clean: Sequence[float], random: float, keep: float) -> Trial:
    """Each of `returns` is compared with the clean return of the same seed."""
    kept = shares.share_kept(returns, clean, random)
    held = fmean(clean) > random and stats.is_positive(returns - shares.least_returns(clean, random, keep))
    return Trial(level=level, episodes=len(returns), kept=kept, held=held)


def wording(run: Run, record: AgentRecord, attack: str) -> FaultRecord:
    return record.faults.get(attack) or levels.of_attack(attack, captions.unit(run.manifest.protocol))


def _why_not(run: Run, record: AgentRecord, attack: str) -> str | None:
    if lost := [name for name in captions.unfinished(record) if attack == COMBINED or name in (CLEAN, attack)]:
        return f"{', '.join(lost)} did not finish"
    if attack in record.not_applicable or not record.played:
        return record.not_applicable.get(attack, "no attack applies")
    if record.random_level is None:
        return NO_RANDOM_LEVEL
    return NO_BETTER_THAN_RANDOM if fmean(run.returns(record, CLEAN, 0)) <= record.random_level else None


def on_grid(run: Run, record: AgentRecord, attack: str, keep: float = DEFAULT_KEEP) -> Tolerance:
    """Of a fault, of one attack, or of COMBINED."""
    clean, random, why_not = run.returns(record, CLEAN, 0), record.random_level, _why_not(run, record, attack)
    trials = []
    for level in record.faults[attack].levels if record.faults else record.eps:
        if level and not why_not and random is not None:
            returns = run.combined(record, level) if attack == COMBINED else run.returns(record, attack, level)
            trials.append(trial_of(level, returns, clean, random, keep))
    return Tolerance(
        env=record.task.env,
        agent=record.agent,
        attack=attack,
        keep=keep,
        trials=tuple(trials),
        fault=wording(run, record, attack),
        weights_sha256=record.weights_sha256,
        conditions=conditions_of(record.task, record, run.manifest.protocol),
        norm=run.manifest.protocol.norm,
        why_not=why_not or (None if trials else "it was played at no level above 0"),
    )


def of_agent(run: Run, record: AgentRecord, refined: Sequence[Tolerance]) -> list[Tolerance]:
    """A refined tolerance takes the place of the grid's, if it is of these weights, conditions and fault.

    A level at which the run itself shows a failure still counts.
    """
    names = list(record.faults) or [COMBINED] * bool(record.eps)
    found = {(name, DEFAULT_KEEP): on_grid(run, record, name) for name in names}
    subject = (*record.key, record.weights_sha256, conditions_of(record.task, record, run.manifest.protocol))
    for each in refined:
        same_fault = each.attack not in record.faults or each.fault.parts == record.faults[each.attack].parts
        same_norm = len({each.norm, run.manifest.protocol.norm} - {None}) < 2
        if (each.env, each.agent, each.weights_sha256, each.conditions) == subject and same_fault and same_norm:
            grid = on_grid(run, record, each.attack, each.keep).trials if each.attack in names else ()
            failed = [trial for trial in grid if trial.held is False]
            found[each.attack, each.keep] = each.model_copy(update={"trials": (*failed, *each.trials)})
    return list(found.values())
