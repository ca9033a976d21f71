"""Finding the agent, the eps and the seed that a user names within a finished run."""

from collections.abc import Sequence

from robench.errors import InputError, unknown
from robench.specs.base import parse_eps
from robench.specs.manifest import AgentRecord
from robench.storage.records import Run


def agent_of(run: Run, name: str | None) -> AgentRecord:
    """By its name or as `<env>/<name>`. Without a name, the run's only agent."""
    records = run.manifest.agents
    if len(named := [record for record in records if name in (None, record.agent, record.label)]) != 1:
        raise InputError(f"{run.folder}: give --agent, one of: {', '.join(record.label for record in records)}")
    return named[0]


def eps_of(record: AgentRecord, eps: float | str | None) -> float:
    """The run's value that `eps` stands for, as far as tables print it. Without one, the largest."""
    return max(record.eps, default=0) if eps is None and record.eps else _nearest(eps, record.curve_eps)


def _nearest(eps: float | str | None, values: Sequence[float]) -> float:
    try:
        wanted = parse_eps(eps or 0)
    except ValueError as error:
        raise InputError(str(error)) from None
    nearest = min(values, key=lambda own: abs(own - wanted), default=None)
    if nearest is None or abs(nearest - wanted) > 1e-3 * nearest:
        raise unknown("eps", eps, set(map(str, values)))
    return nearest


def fault_cells(record: AgentRecord, fault: str | None, level: float | str | None) -> list[tuple[str, float]]:
    """The faults and levels of a run that fit what is given."""
    if not record.faults:
        raise InputError(f"{record.label} was not played under faults; leave out {fault}")
    if not (cells := [cell for cell in record.cells if fault in (None, cell[0])]):
        raise unknown("fault", fault, record.played)
    wanted = None if level is None else _nearest(level, [own for _, own in cells])
    return [cell for cell in cells if wanted in (None, cell[1])]


def seed_of(run: Run, seed: int | None) -> int:
    seeds = run.manifest.protocol.seeds
    if seed is not None and seed not in seeds:
        raise InputError(f"{run.folder} has no episode of seed {seed}; give one from {seeds[0]} to {seeds[-1]}")
    return seeds[0] if seed is None else int(seed)
