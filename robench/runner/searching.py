"""The jobs of the simulator search. Each eps starts from the worst that is known at it, or at a smaller one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from robench.attacks import Target
from robench.attacks.search.attack import find_worst
from robench.attacks.search.problem import Problem, Progress
from robench.nn import weights
from robench.nn.weights import Tensors
from robench.rollout import Episode
from robench.runner import devices
from robench.runner.execution.jobs import Attached, Chain, Job
from robench.runner.plan import Plan, batches
from robench.runner.playing import Batch, Played, StoredTrack, with_tracks
from robench.specs.manifest import Convergence
from robench.storage import tracks
from robench.storage.records import BORROWED
from robench.storage.tracks import Track

CLEAN_EPISODES = 2  # of each batch, which tell the search what the usual states are


class SearchedBatch(NamedTuple):
    batch: Batch
    progress: Progress | None
    repeatable: bool


class Searched(NamedTuple):
    played: Played
    convergence: tuple[Convergence, ...]
    repeatable: bool


def search(
    plan: Plan, name: str, before: Played, prepared: Mapping[str, Tensors], rival: Played | None = None
) -> Chain[Searched]:
    """`before` holds the clean episodes and those of the other attacks, and `rival` another agent's, to follow."""
    played, convergence, repeatable = Played(), [], True
    parts = batches(plan.workspace.settings.seeds, plan.workspace.searched_together)
    for eps in plan.threat.eps:
        jobs = [_job(plan, name, eps, seeds, before + played, prepared, rival) for seeds in parts]
        results: list[SearchedBatch] = yield jobs
        progress: list[Progress] = []  # one entry for each seed
        for seeds, job, result in zip(parts, jobs, results, strict=True):
            played.add(plan, name, [Episode(seed, eps) for seed in seeds], job, result.batch)
            progress += [] if result.progress is None else [result.progress] * len(seeds)
            repeatable &= result.repeatable
        if progress:
            gain, settled = fmean(each.late_gain for each in progress), all(each.settled for each in progress)
            convergence.append(Convergence(eps=eps, late_gain=gain, settled=settled))
    return Searched(played, tuple(convergence), repeatable)


def _lowest(played: Played, eps: float, seeds: Sequence[int], borrowed_too: bool) -> list[StoredTrack]:
    """Each seed's lowest episode at `eps` or below."""
    lowest: dict[int, tuple[float, StoredTrack]] = {}
    for row, track in zip(played.rows, played.tracks, strict=True):
        counts = row.eps <= eps and (borrowed_too or BORROWED not in row.attack)
        if counts and (row.seed not in lowest or row.total_reward < lowest[row.seed][0]):
            lowest[row.seed] = row.total_reward, track
    return [lowest[seed][1] for seed in seeds]


def _job(
    plan: Plan,
    name: str,
    eps: float,
    seeds: list[int],
    known: Played,
    prepared: Mapping[str, Tensors],
    rival: Played | None,
) -> Job:
    # A borrowed attack is no start, so that the search finds the same in a check as in a run.
    starts = _lowest(known, eps, seeds, borrowed_too=False)
    clean = _lowest(known, 0.0, seeds[:CLEAN_EPISODES], borrowed_too=False)
    rivals = [] if rival is None else _lowest(rival, eps, seeds, borrowed_too=True)
    deterministic = plan.deterministic and not known.drew and not (rival and rival.drew)
    problem = Problem(
        plan.target.threat, eps, seeds, _loaded(starts), _loaded(clean), prepared, deterministic, _loaded(rivals)
    )
    budget, guides = plan.target.budget.search, {attack: weights.fingerprint(prepared[attack]) for attack in prepared}
    key = [eps, seeds, [track.key for track in starts + clean + rivals], guides, deterministic, budget.plain()]
    job = plan.job(f"{name} at eps {eps:.4g}", SearchedBatch, _search_batch, [problem], key)
    job = with_tracks(job, plan.pace.searching(len(seeds), budget.steps))
    return replace(job, priority=job.priority + 1)  # the next eps waits for it


def _loaded(stored: Sequence[StoredTrack]) -> list[Track]:
    return [track.load() for track in stored]


def _search_batch(target: Target, device: str, problem: Problem) -> Attached:
    target, meter = devices.ready(target, device)
    found = find_worst(target, problem)
    outcomes = [track.outcome for track in found.tracks]
    batch = Batch(outcomes, meter.steps, found.drew)
    return Attached(SearchedBatch(batch, found.progress, found.repeatable), tracks.pack(found.tracks))
