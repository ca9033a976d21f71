"""Withdrawing the certificates of an agent for which one has turned out false."""

from dataclasses import replace

from robench.specs.manifest import AgentRecord
from robench.storage.records import PAST_BOUNDS, PAST_RETURN, Run

NOTES = {"bounds": PAST_BOUNDS, "return": PAST_RETURN}


def withdraw_falsified(run: Run) -> Run:
    """Also checks every certified return against the episodes that were really played."""
    agents = tuple(
        record.model_copy(update={"falsified": "return"}) if not record.falsified and _undercut(run, record) else record
        for record in run.manifest.agents
    )
    notes = {record.key: NOTES[record.falsified] for record in agents if record.falsified}
    returns = [
        row._replace(certified_return=None, note=note) if (note := notes.get((row.env, row.agent))) else row
        for row in run.certified_returns
    ]
    return replace(run, manifest=run.manifest.model_copy(update={"agents": agents}), certified_returns=returns)


def _undercut(run: Run, record: AgentRecord) -> bool:
    """Whether an episode ended below the certified return of its seed, at its own eps or a larger one."""
    claims: dict[int, list[tuple[float, float]]] = {}
    for row in run.certified_returns:
        if (row.env, row.agent) == record.key and row.certified_return is not None:
            claims.setdefault(row.seed, []).append((row.eps, row.certified_return))
    return any(
        episode.eps <= eps and episode.total_reward + 1e-6 * (1 + abs(episode.total_reward)) < claimed
        for episode in run.episodes
        if (episode.env, episode.agent) == record.key
        for eps, claimed in claims.get(episode.seed, ())
    )
