"""Replaying a baseline's protocol on new agents, with each side facing the attacks prepared for the other."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robench import attacks, gate, importers, runner, zoo
from robench.api import setup
from robench.errors import InputError, unknown
from robench.gate import Tolerances, Verdict
from robench.gate.verdict import Check
from robench.importers import AgentLike, Context
from robench.nn import compute
from robench.reporting.folder import publish
from robench.runner import Plan, Workspace, stored_agents, task_identity
from robench.runner.execution.workers import Resources
from robench.specs.manifest import REPLAY, AgentRecord
from robench.storage import csvfile
from robench.storage.records import EPISODE_COLUMNS, EpisodeRow, Run

CROSSED = "baseline_episodes.csv"


@compute.one_thread()
def rerun_baseline(
    baseline: Run,
    agents: Sequence[tuple[AgentLike, Context]],
    against: str | None,
    limits: Tolerances,
    out: Path,
    jobs: int | None,
) -> tuple[Run, list[tuple[AgentRecord, AgentRecord | None]], Verdict]:
    """The new run, its agents paired with the baseline's, and the verdict."""
    workspace = Workspace(baseline.manifest.protocol, out, Resources(jobs))
    protocol, matched = workspace.settings, _matched(baseline, agents, against)
    olds = [old for old, _ in matched]
    baseline.require_complete(olds)
    gate.check_floors(limits, olds)
    plans = []
    for old, agent in matched:
        runner.check_measurable(agent, protocol)
        gate.require_same_behaviour(
            baseline, old, task_identity.behaviour(agent.card.task, agent.env_factory).sample, agent.origin
        )
        kinds = {name: attacks.find(name) for name in old.attacks}
        plans.append(
            Plan(agent, old, kinds, workspace, stored_agents.prepared(baseline.folder, old), [baseline.folder / REPLAY])
        )
    (out / CROSSED).unlink(missing_ok=True)
    run, errors = runner.measure(plans)
    publish(run)
    setup.raise_failures(errors, out)
    pairs: list[tuple[AgentRecord, AgentRecord | None]] = list(zip(olds, run.manifest.agents, strict=True))
    verdict = gate.compare(baseline, run, pairs, limits)

    # A luckier preparation is no regression: where the worst case fell, the baseline meets the new attacks too.
    crossed: list[EpisodeRow] = []
    warnings, final = [], []
    for plan, old, new in zip(plans, olds, run.manifest.agents, strict=True):
        fell = any(f.agent == old.label and f.kind is Check.WORST_CASE for f in verdict.failures)
        if fell and new.prepared and new.prepared != old.prepared:
            if predecessor := stored_agents.restore(baseline.folder, old, plan.agent):
                lent = Plan(predecessor, old, plan.attacks, workspace, stored_agents.prepared(out, new))
                crossed += (rows := runner.play_borrowed(lent))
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
) -> list[tuple[AgentRecord, zoo.Agent]]:
    """Each new agent with the baseline agent that it succeeds, whose name it takes."""
    entries = [entry for entry in baseline.manifest.agents if against in (None, entry.agent, entry.label)]
    if not entries:
        raise unknown("baseline agent", against, [entry.label for entry in baseline.manifest.agents])
    matched: dict[str, tuple[AgentRecord, zoo.Agent]] = {}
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


def _placed(context: Context, entries: Sequence[AgentRecord]) -> Context:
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
