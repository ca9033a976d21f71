"""Replaying a baseline's protocol on new agents, with each side facing the attacks prepared for the other."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robench import attacks, compute, csvfile, gate, importers, runner, zoo
from robench.api import setup
from robench.errors import InputError, unknown
from robench.gate import Tolerances, Verdict
from robench.importers import AgentLike, Context
from robench.records import EPISODE_COLUMNS, EpisodeRow, Run
from robench.reporting.folder import publish
from robench.runner import Subject, replay, tasks
from robench.runner.workers import Resources
from robench.specs.manifest import REPLAY, Entry

CROSSED = "baseline_episodes.csv"


@compute.one_thread()
def challenge(
    baseline: Run,
    agents: Sequence[tuple[AgentLike, Context]],
    against: str | None,
    limits: Tolerances,
    out: Path,
    jobs: int | None,
) -> tuple[Run, list[tuple[Entry, Entry | None]], Verdict]:
    """The new run, its agents paired with the baseline's, and the verdict."""
    resources = Resources(jobs)
    protocol, matched = baseline.manifest.protocol, _matched(baseline, agents, against)
    olds = [old for old, _ in matched]
    baseline.require_complete(olds)
    gate.check_floors(limits, olds)
    subjects = []
    for old, agent in matched:
        runner.check_measurable(agent, protocol)
        gate.require_same_behaviour(baseline, old, tasks.behaviour(agent.card.task, agent.env_factory)[1], agent.origin)
        kinds = {name: attacks.find(name) for name in old.attacks}
        subjects.append(Subject(agent, old, kinds, replay.prepared(baseline.folder, old), baseline.folder / REPLAY))
    (out / CROSSED).unlink(missing_ok=True)
    run, errors = runner.measure(subjects, protocol, out, resources)
    publish(run)
    setup.raise_failures(errors, out)
    pairs: list[tuple[Entry, Entry | None]] = list(zip(olds, run.manifest.agents, strict=True))
    verdict = gate.compare(baseline, run, pairs, limits)

    # A luckier preparation is no regression: where the worst case fell, the baseline meets the new attacks too.
    crossed: list[EpisodeRow] = []
    warnings, final = [], []
    for subject, old, new in zip(subjects, olds, run.manifest.agents, strict=True):
        fell = any(f.agent == old.label and f.check.startswith("worst-case") for f in verdict.failures)
        if fell and new.prepared and new.prepared != old.prepared:
            if predecessor := replay.restore(baseline.folder, old, subject.agent):
                lent = Subject(predecessor, old, subject.attacks, replay.prepared(out, new))
                crossed += (rows := runner.play_borrowed(lent, protocol, out, resources))
                old = old.model_copy(update={"attacks": (*old.attacks, *dict.fromkeys(row.attack for row in rows))})
            else:
                warnings.append(f"{old.label}: its module has changed, so the baseline could not face the new attacks")
        final.append((old, new))
    if crossed:
        csvfile.write(out / CROSSED, EPISODE_COLUMNS, crossed)
        verdict = gate.compare(replace(baseline, episodes=[*baseline.episodes, *crossed]), run, final, limits)
    return run, pairs, replace(verdict, warnings=[*verdict.warnings, *warnings])


def _matched(
    baseline: Run, agents: Sequence[tuple[AgentLike, Context]], against: str | None
) -> list[tuple[Entry, zoo.Agent]]:
    """Each new agent with the baseline agent that it succeeds, whose name it takes."""
    entries = [entry for entry in baseline.manifest.agents if against in (None, entry.agent, entry.label)]
    if not entries:
        raise unknown("baseline agent", against, [entry.label for entry in baseline.manifest.agents])
    matched: dict[str, tuple[Entry, zoo.Agent]] = {}
    for source, context in agents:
        agent = importers.open_agent(source, context if importers.names_its_task(source) else _placed(context, entries))
        peers = gate.require_same_task(baseline, entries, agent.card.task, agent.origin)
        namesakes = [entry for entry in peers if len(peers) == 1 or entry.agent == agent.card.name]
        if not namesakes:
            names = ", ".join(entry.agent for entry in peers)
            raise InputError(
                f"{agent.origin}: the baseline has several agents on its task ({names}); give --against NAME"
            )
        if (old := namesakes[0]).label in matched:
            raise InputError(f"{agent.origin}: a second successor of {old.label}; check one at a time")
        matched[old.label] = old, replace(agent, card=agent.card.model_copy(update={"name": old.agent}))
    return list(matched.values())


def _placed(context: Context, entries: Sequence[Entry]) -> Context:
    """A checkpoint goes on the baseline's task, with its arguments, unless told otherwise."""
    named = None if context.env is None else importers.env_name(context.env)
    known = {str(entry.task): entry.task for entry in entries if named in (None, entry.task.env)}
    if named is None and len({task.env for task in known.values()}) > 1:
        fix = f"give --env, or name the agent to succeed as in --against {entries[0].label}"
        raise InputError(f"the baseline has several tasks ({', '.join(known)}); {fix}")
    if not known:
        return context
    task = next(iter(known.values()))
    return replace(context, env=context.env or task.env, env_args=context.env_args or task.args)
