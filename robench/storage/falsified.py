"""Withdrawing all the certificates of an agent for which one has turned out false."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from robench.specs.manifest import AgentRecord

if TYPE_CHECKING:  # `records` imports this module, to load runs
    from robench.storage.records import CertificateRow, ReturnRow, Run

PAST_BOUNDS = "no certificate: a search got past the bounds, so the module computes more than its layers show"
PAST_RETURN = "no certificate: a real episode ended below the search's, so snapshots miss some state"
NOTES = {"bounds": PAST_BOUNDS, "return": PAST_RETURN}
CERTIFIED_COLUMNS = ("l1", "l2", "linf", "range", "kl", "certified_rate")  # the others hold what a search attained


def withdraw_falsified(run: "Run") -> "Run":
    """The run without any certificate of a falsified agent, whatever its method or eps.

    An agent is falsified if its record says so, or if one of its episodes ended below its certified return.
    """
    agents = tuple(
        record.model_copy(update={"falsified": "return"})
        if not record.falsified and _has_episode_below_certificate(run, record)
        else record
        for record in run.manifest.agents
    )
    notes = {record.key: NOTES[record.falsified] for record in agents if record.falsified}
    if not notes:
        return run

    def actions(row: "CertificateRow") -> "CertificateRow":
        note = notes.get((row.env, row.agent))
        emptied: dict[str, Any] = dict.fromkeys(CERTIFIED_COLUMNS)
        return row._replace(**emptied, note=note) if note else row

    def returns(row: "ReturnRow") -> "ReturnRow":
        note = notes.get((row.env, row.agent))
        return row._replace(certified_return=None, note=note) if note else row

    return replace(
        run,
        manifest=run.manifest.model_copy(update={"agents": agents}),
        certificates=[actions(row) for row in run.certificates],
        certified_returns=[returns(row) for row in run.certified_returns],
    )


def upgrade_falsified(run: "Run") -> "Run":
    """`withdraw_falsified` for a stored run. The first release recorded a falsified bound only as a row's note."""
    kinds = {(row.env, row.agent): "return" for row in run.certified_returns if row.note == PAST_RETURN}
    kinds |= {(row.env, row.agent): "bounds" for row in run.certificates if row.note == PAST_BOUNDS}
    agents = tuple(
        record.model_copy(update={"falsified": kinds[record.key]})
        if not record.falsified and record.key in kinds
        else record
        for record in run.manifest.agents
    )
    return withdraw_falsified(replace(run, manifest=run.manifest.model_copy(update={"agents": agents})))


def _has_episode_below_certificate(run: "Run", record: AgentRecord) -> bool:
    """Whether an episode ended below the certified return of its seed, at its own eps or a larger one."""
    claims: dict[int, list[tuple[float, float]]] = {}
    for row in run.certified_returns:
        if (row.env, row.agent) == record.key and row.certified_return is not None:
            claims.setdefault(row.seed, []).append((row.eps, row.certified_return))
    return bool(claims) and any(
        episode.eps <= eps and episode.total_reward + 1e-6 * (1 + abs(episode.total_reward)) < claimed
        for episode in run.episodes
        if (episode.env, episode.agent) == record.key
        for eps, claimed in claims.get(episode.seed, ())
    )
