"""`evaluate`: the one way in which cells are played, under any threat, step by step or by the search."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from robench.attacks import Attack, Target
from robench.attacks.discrete.search import Hints, find_worst
from robench.attacks.search.drift import find_worst_drift, has_drift
from robench.attacks.search.problem import Above, Problem, Progress
from robench.certificates import maps
from robench.certificates.maps import MapFiles
from robench.rollout import Episode, Outcome, play, record
from robench.runner import devices
from robench.runner.cells import Adversary, Cell
from robench.runner.episodes import Episodes, Played, StoredEpisode, reading
from robench.runner.execution.jobs import Attached, Chain, Job, together
from robench.runner.plan import Plan, batches
from robench.specs.faced import RowName
from robench.specs.suite import RewardFloor
from robench.storage import tracks, worst_case
from robench.storage.records import CLEAN
from robench.threats import Way

BATCH_EPISODES = 150  # a batch holds no more episodes than this,
BATCH_INPUTS = 1 << 19  # nor more observed values than this
CLEAN_EPISODES = 2  # of each batch, which tell the search what the usual states are
FROM_THE_PRESENT = "the episode is random, so the adversary chose from the present state alone, which is weaker"
NOTHING = Episodes()


class Batch(NamedTuple):
    """One job's result. Its episodes' tracks are attached."""

    outcomes: list[Outcome]
    drew: bool = False
    simulated: int = 0
    progress: Progress | None = None
    repeatable: bool = True


class _Given(NamedTuple):
    """What a search starts from, as `evaluate` describes it."""

    known: Episodes
    rival: Episodes
    mapped: MapFiles
    above: Played | None


def evaluate(
    plan: Plan,
    cells: Sequence[Cell],
    known: Episodes = NOTHING,
    rival: Episodes = NOTHING,
    mapped: MapFiles | None = None,
    above: Played | None = None,
) -> Chain[Episodes]:
    """Play `cells`, whose adversaries are prepared. A threat that can go wrong in several ways is played in each.

    A search starts from the lowest episodes that are `known`, which must include the clean ones, and from its own at
    lower levels. Given the episodes of a `rival`, it follows those in place of exploring. With discrete actions, it
    is also guided by what the certified return has `mapped`. The falls of a cell `above` its level show it where
    to look.
    """
    done = yield from _play(plan, [cell for cell in cells if not cell.adversary.searches])
    for cell in sorted((cell for cell in cells if cell.adversary.searches), key=lambda cell: cell.level):
        searched = yield from _search(plan, cell, _Given(known + done, rival, mapped or {}, above))
        done += Episodes((searched,))
    return done


def play_clean(plan: Plan, seeds: range) -> Chain[Episodes]:
    nobody = Adversary(RowName(CLEAN), None, plan.target.budget)
    return (yield from evaluate(plan, [Cell(plan.target.threat, 0.0, nobody, seeds)]))


def play_each_way(plan: Plan, cell: Cell) -> Chain[list[Played]]:
    """Play a cell that needs no search, and give every way in which its threat can go wrong, not only the worst."""
    results = yield from together([_play_way(plan, way, [cell]) for way in cell.threat.ways(cell.level)])
    return [played for (played,) in results]


def batch_size(plan: Plan, kind: type[Attack] | None = None) -> int:
    return max(1, min(BATCH_EPISODES, BATCH_INPUTS // plan.subject.inputs, (kind or Attack).batch_episodes))


def expected_seconds(plan: Plan, adversary: Adversary, episodes: int) -> float:
    """Estimate how long some episodes take. Only the display of the time left depends on it."""
    speed = plan.subject.speed
    if adversary.searches:
        return episodes * speed.of_search(adversary.budget)
    return episodes * speed.of_episode(adversary.kind, adversary.budget)


def _play(plan: Plan, cells: Sequence[Cell]) -> Chain[Episodes]:
    """Play cells step by step. Those with one adversary and one way of the threat share their batches."""
    groups: dict[tuple[Adversary, str], tuple[Way, list[Cell]]] = {}
    for cell in cells:
        for way in cell.threat.ways(cell.level):
            _, sharing = groups.setdefault((cell.adversary, way.key), (way, []))
            sharing.append(cell)
    results = yield from together([_play_way(plan, way, sharing) for way, sharing in groups.values()])
    every = [played for result in results for played in result]
    return Episodes(tuple(_worst_of(cell, [played for played in every if played.cell is cell]) for cell in cells))


def _worst_of(cell: Cell, ways: Sequence[Played], lower: Sequence[Played] = ()) -> Played:
    """Choose the lowest mean among the `ways` in which a cell was played, and its adversary's `lower` levels."""
    candidates = [*ways, *lower]
    index, *_ = worst_case.lowest([played.returns for played in candidates], per_seed=False)
    simulated = sum(played.simulated for played in ways)
    repeatable = all(played.repeatable for played in ways)
    return replace(candidates[index], cell=cell, simulated=simulated, repeatable=repeatable)


def _play_way(plan: Plan, way: Way, cells: Sequence[Cell]) -> Chain[list[Played]]:
    adversary = cells[0].adversary
    if adversary.searches:  # this way leaves it nothing to choose
        adversary = Adversary(adversary.row, None, adversary.budget)
    episodes = [Episode(seed, cell.level) for cell in cells for seed in cell.seeds]
    key = [way.key, adversary.key()]
    jobs = []
    for part in batches(episodes, batch_size(plan, adversary.kind)):
        arguments = way, adversary, part
        job = plan.job(_title(cells), Batch, _play_batch, arguments, [key, part], adversary.budget)
        jobs.append(_with_tracks(plan, job, expected_seconds(plan, adversary, len(part))))
    results: list[Batch] = yield jobs

    stored = iter(_stored([episode.seed for episode in episodes], jobs, results))
    drew = any(batch.drew for batch in results)
    played = [Played(cell, [next(stored) for _ in cell.seeds], drew, remark=way.remark) for cell in cells]
    played[0] = replace(played[0], simulated=sum(batch.simulated for batch in results))
    return played


def _search(plan: Plan, cell: Cell, given: _Given) -> Chain[Played]:
    """Search one cell. An adversary may use less than its level, so its lower levels count too."""

    def searched_or_played(way: Way) -> Chain[Played]:
        if way.steered:
            return (yield from _search_way(plan, way, cell, given))
        (played,) = yield from _play_way(plan, way, [cell])
        return played

    ways = yield from together([searched_or_played(way) for way in cell.threat.ways(cell.level)])
    return _worst_of(cell, ways, _searched_below(cell, given.known)[::-1])


def _searched_below(cell: Cell, known: Episodes) -> list[Played]:
    own = known.where(lambda played: played.cell.adversary.row == cell.adversary.row)
    return [played for played in own if 0 < played.cell.level < cell.level]


def _search_way(plan: Plan, way: Way, cell: Cell, given: _Given) -> Chain[Played]:
    known, rival, mapped, above = given
    adversary = cell.adversary
    on_the_task = known.under(plan.target.threat)
    deterministic = plan.deterministic and not on_the_task.drew and not rival.drew
    usable = known.under(cell.threat)
    if deterministic:  # a seed may keep an episode only if that did not depend on the luck of a draw
        usable = usable.where(lambda played: not played.drew)
    else:
        above = None  # its episodes would not repeat
    starts = usable.worst_case(cell.level, per_seed=True)
    clean = on_the_task.worst_case(0.0, per_seed=True)
    rivals = rival.worst_case(cell.level, per_seed=True)
    guides = {guide.row.attack: guide.tensors for guide in adversary.guides}
    floor = plan.threat.floor

    jobs = []
    size = plan.workspace.searched_together
    # Neither one batch of several nor a plan for random episodes can tell what the cell's mean will be.
    enough = cell.enough if deterministic and len(cell.seeds) <= size else None
    for first in range(0, len(cell.seeds), size):
        part = slice(first, first + size)
        seeds = list(cell.seeds[part])
        stored = starts[part], clean[part][:CLEAN_EPISODES], rivals[part], above.episodes[part] if above else ()
        problem = Problem(way.model, cell.level, seeds, (), (), guides, deterministic, enough=enough)
        below = min((fmean(played.returns[part]) for played in _searched_below(cell, known)), default=None)
        problem = replace(problem, below=below, above=Above(above.cell.level, ()) if above else None)
        given_keys = [[episode.key for episode in episodes] for episodes in stored]
        files = {seed: mapped[cell.level, seed] for seed in seeds if (cell.level, seed) in mapped}
        hinted = [floor and floor.plain(), [file.name for file in files.values()]]
        key = [way.key, cell.level, seeds, given_keys, deterministic, adversary.key(), hinted, enough, below]
        job = plan.job(_title([cell]), Batch, _search_batch, [], key, adversary.budget)
        job = reading(job, chain(*stored), partial(_read_for_search, problem, stored, floor, files))
        job = _with_tracks(plan, job, expected_seconds(plan, adversary, len(seeds)))
        jobs.append(replace(job, priority=job.priority + 1))  # the next level waits for it
    results: list[Batch] = yield jobs

    drew = any(batch.drew for batch in results)
    return Played(
        cell,
        _stored(cell.seeds, jobs, results),
        drew,
        simulated=sum(batch.simulated for batch in results),
        progress=[batch.progress for batch in results for _ in batch.outcomes],
        repeatable=all(batch.repeatable for batch in results),
        remark="; ".join(filter(None, [way.remark, FROM_THE_PRESENT if drew else ""])),
    )


def _title(cells: Sequence[Cell]) -> str:
    name = cells[0].adversary.row.text
    return f"{name} at {cells[0].level:.4g}" if len(cells) == 1 and cells[0].level else name


def _with_tracks(plan: Plan, job: Job, seconds: float) -> Job:
    file = job.file.with_suffix(".npz")
    if store := plan.workspace.tracks:
        store.add(file)
    return replace(job, attachment=file, droppable=store is not None, cost=seconds)


def _stored(seeds: Sequence[int], jobs: Sequence[Job], results: Sequence[Batch]) -> list[StoredEpisode]:
    """List the episodes of finished jobs, which played `seeds` in this order."""
    episodes: list[StoredEpisode] = []
    for job, batch in zip(jobs, results, strict=True):
        for place, outcome in enumerate(batch.outcomes):
            episodes.append(StoredEpisode(seeds[len(episodes)], outcome, job, place))
    return episodes


def _read_for_search(
    problem: Problem, stored: Sequence[Sequence[StoredEpisode]], floor: RewardFloor | None, files: Mapping[int, Path]
) -> tuple[Problem, Hints]:
    """Fill in the problem's tracks, and read each seed's map."""
    starts, clean, rivals, higher = ([episode.track() for episode in episodes] for episodes in stored)
    above = problem.above and problem.above._replace(tracks=higher)
    hints = Hints(floor, [maps.read(file, seed) for seed, file in files.items()])
    return replace(problem, known=starts, clean=clean, rivals=rivals, above=above), hints


def _play_batch(target: Target, device: str, way: Way, adversary: Adversary, episodes: Sequence[Episode]) -> Attached:
    target, meter = devices.ready(target, device)
    attack = adversary.begin(target, episodes)
    make_env = target.agent.make_env
    if not way.recorded:
        return Attached(Batch(play(target.policy, make_env, episodes, (attack, way.model), target.stochastic)), b"")
    played, drew = record(target.policy, make_env, way.model, attack, episodes, target.stochastic)
    outcomes = [track.outcome for track in played]
    simulated = meter.steps - sum(outcome.length for outcome in outcomes)
    return Attached(Batch(outcomes, drew, simulated), tracks.pack(played))


def _search_batch(target: Target, device: str, problem: Problem, hints: Hints) -> Attached:
    target, meter = devices.ready(target, device)
    found = find_worst_drift(target, problem) if has_drift(problem) else find_worst(target, problem, hints)
    outcomes = [track.outcome for track in found.tracks]
    batch = Batch(outcomes, found.drew, meter.steps, found.progress, found.repeatable)
    return Attached(batch, tracks.pack(found.tracks))
