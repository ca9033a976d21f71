"""Storing the facts with a run, whose episodes can show more than a short probe."""

from collections.abc import Sequence
from dataclasses import replace

from robench.runner import policy_facts
from robench.runner.plan import Plan
from robench.specs.facts import TaskFacts, proved, unknown
from robench.specs.manifest import AgentRecord
from robench.storage.records import Run


def with_facts(run: Run, plans: Sequence[Plan], tasks: Sequence[TaskFacts]) -> Run:
    """Give each agent of the run the facts about its task and its policy."""
    records = []
    for record, plan, probed in zip(run.manifest.agents, plans, tasks, strict=True):
        certificates = [row for row in run.certificates if (row.env, row.agent) == record.key]
        task = _as_played(probed, plan, run, record)
        policy = policy_facts.gather(plan.target, certificates)
        records.append(record.model_copy(update={"task_facts": task, "policy_facts": policy}))
    return replace(run, manifest=run.manifest.model_copy(update={"agents": tuple(records)}))


def _as_played(probed: TaskFacts, plan: Plan, run: Run, record: AgentRecord) -> TaskFacts:
    changes = {}
    if any(row.success is not None for row in run.episodes if (row.env, row.agent) == record.key):
        changes["reports_success"] = proved(True, "the info of its steps")
    if plan.deterministic and not record.deterministic:
        changes["random_after_reset"] = unknown("an episode drew at random or did not repeat, so it counts as random")
    return probed.model_copy(update=changes)
