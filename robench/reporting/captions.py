"""What every table, plot and page says of its figures: their units, their task, and which kind of worst case."""

from collections.abc import Iterable

from robench.specs.faults import OWN_SCALE, TASK_SCALE
from robench.specs.manifest import AgentRecord, RunSettings
from robench.storage.records import CLEAN, PGD, SEARCH


def unit(settings: RunSettings) -> str:
    if settings.poisons:
        return "share of rewards"
    return OWN_SCALE if settings.units == "agent" else TASK_SCALE


def task_args(record: AgentRecord) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(record.task.args.items()))


def published_attacks(records: Iterable[AgentRecord]) -> str:
    has_pgd = any(PGD in record.played for record in records)
    return "published attacks, with PGD" if has_pgd else "five published attacks"


def unfinished(record: AgentRecord) -> list[str]:
    """The episodes that failed, without which the agent has no worst case."""
    return [attack for attack in (CLEAN, *record.attacks) if attack in record.failed]


def rule(record: AgentRecord) -> str:
    return "each seed's lowest episode" if record.deterministic else "the lowest mean"


def weakness(record: AgentRecord) -> str:
    """Why the agent's worst case is the weaker kind, if it is. A poison suite has no search to lack."""
    if SEARCH in record.played or record.train_seeds or not record.eps or unfinished(record):
        return ""
    return f"the weaker kind of worst case, without the search: {record.not_applicable.get(SEARCH, 'it was not run')}"


def convergence(record: AgentRecord, eps: float) -> str:
    gain = next((found.late_gain for found in record.convergence if found.eps == eps), None)
    if gain is None:
        return "replanned on fresh random draws"
    return f"the second half of its steps gained {gain:.4g}"
