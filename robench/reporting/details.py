"""The smaller tables of a run: what each attack cost, what a filter caught, and certified returns on average."""

from statistics import fmean
from typing import NamedTuple

from robench.reporting.grouping import grouped
from robench.specs.manifest import AgentRecord
from robench.storage.records import Run

ALL = "all"


class CostRow(NamedTuple):
    """Simulator steps beside the reported episodes, over the whole eps grid. `all` counts shared stages once."""

    env: str
    agent: str
    attack: str
    simulator_steps: int
    stages: str


class FilterRow(NamedTuple):
    """Over all batches and training seeds: the share of poisoned steps dropped, and of dropped steps poisoned."""

    env: str
    agent: str
    attack: str
    eps: float
    dropped_share: float
    recall: float | None
    precision: float | None


class ReturnMeans(NamedTuple):
    certified: float | None
    greedy: float | None
    exhaustive: int
    episodes: int
    note: str


def costs(run: Run) -> list[CostRow]:
    rows = []
    for entry in run.manifest.agents:
        shared = {stage: steps for stages in entry.costs.values() for stage, steps in stages.items()}
        for attack, stages in [*((attack, entry.costs.get(attack, {})) for attack in entry.played), (ALL, shared)]:
            listed = "; ".join(f"{stage} {steps}" for stage, steps in stages.items())
            rows.append(CostRow(*entry.key, attack, sum(stages.values()), listed))
    return [] if run.manifest.protocol.poisons else rows


def filters(run: Run) -> list[FilterRow]:
    recipes = {entry.key: entry.recipe or {} for entry in run.manifest.agents}
    sizes = {key: recipe["batch_size"] for key, recipe in recipes.items() if "sever" in recipe or "screen" in recipe}
    rows = []
    for key, batches in grouped(run.curves, lambda row: (row.env, row.agent, row.attack, row.eps)).items():
        poisoned = sum(batch.poisoned for batch in batches)
        dropped = sum(batch.dropped for batch in batches)
        caught = sum(batch.caught for batch in batches)
        if size := sizes.get(key[:2]):
            recall = caught / poisoned if poisoned else None
            precision = caught / dropped if poisoned and dropped else None
            rows.append(FilterRow(*key, dropped / (size * len(batches)), recall, precision))
    return rows


def certified_return(run: Run, entry: AgentRecord, eps: float) -> ReturnMeans | None:
    """A mean is given only if every episode has the figure."""
    if not (rows := run.returns_certified(entry, eps)):
        return None
    columns = [row.certified_return for row in rows], [row.greedy_worst_case for row in rows]
    certified, greedy = (None if None in column else fmean(value or 0 for value in column) for column in columns)
    note = next((row.note for row in rows if row.certified_return is None), "")
    return ReturnMeans(certified, greedy, sum(bool(row.exhaustive) for row in rows), len(rows), note)
