"""The jobs that store the episodes which stand for a threat, at each level, as witnesses."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from enum import StrEnum, auto

from robench.attacks import Target
from robench.envs.gym_stepper import GymStepper
from robench.envs.steppers import open_stepper
from robench.runner.batteries import play_adversaries
from robench.runner.episodes import Episodes, StoredEpisode, reading
from robench.runner.execution.jobs import Attached, Chain, Job
from robench.runner.line_up import Battery
from robench.runner.plan import Plan, batches
from robench.specs.manifest import WitnessFile
from robench.storage import witnesses
from robench.storage.tracks import Track

SEEDS_PER_FILE = 10


class Packed(StrEnum):
    """What came of some tracks."""

    STORED = auto()
    TOO_LARGE = auto()  # their observations were not kept
    UNREPEATABLE = auto()


def store_witnesses(plan: Plan, battery: Battery, added: Episodes) -> Chain[list[WitnessFile] | None]:
    """Store them, at the levels of `added` too. None if the task does not repeat, so that none could be checked."""
    episodes = added + (yield from play_adversaries(plan, battery, battery.playable))
    per_seed = plan.deterministic and not episodes.drew and episodes.repeatable
    witnesses.open_folder(plan.workspace.folder)
    fault = battery.faced.witness_name
    levels = (*battery.faced.levels, *(played.cell.level for played in added))
    worst = {level: battery.result(episodes, level, per_seed) for level in levels}
    parts = _each_once(worst.values())
    jobs = [_job(plan, part) for part in parts]
    results: list[Packed] = yield jobs
    if Packed.UNREPEATABLE in results:
        return None

    stored = []
    for part, job, result in zip(parts, jobs, results, strict=True):
        if result is Packed.TOO_LARGE:
            continue
        assert job.attachment is not None
        name = job.attachment.name
        sha256 = witnesses.sha256_of(job.attachment)
        keys = {episode.key for episode in part}
        if plan.workspace.tracks:
            plan.workspace.tracks.add_witnessed(keys, name, sha256)
        for level, chosen in worst.items():
            if seeds := tuple(episode.seed for episode in chosen if episode.key in keys):
                stored.append(WitnessFile(eps=level, seeds=seeds, file=name, sha256=sha256, fault=fault))
    return sorted(stored, key=lambda entry: levels.index(entry.eps))


def _each_once(by_level: Iterable[Sequence[StoredEpisode]]) -> list[list[StoredEpisode]]:
    """Share the episodes out among files. One that is the worst at several levels goes with the first of them."""
    parts = []
    seen: set[str] = set()
    for episodes in by_level:
        parts += batches([episode for episode in episodes if episode.key not in seen], SEEDS_PER_FILE)
        seen.update(episode.key for episode in episodes)
    return parts


def _job(plan: Plan, episodes: Sequence[StoredEpisode]) -> Job:
    job = plan.job("witnesses", Packed, _pack, [], [(episode.seed, episode.key) for episode in episodes])
    job = reading(job, episodes, lambda: [{episode.seed: episode.track() for episode in episodes}])
    return replace(job, attachment=witnesses.bring_back(plan.workspace.folder, f"witness-{job.file.stem}.npz"))


def _pack(target: Target, device: str, tracks: dict[int, Track]) -> Attached:
    """Make the file's content."""
    if not all(track.packed_shown for track in tracks.values()):
        return Attached(Packed.TOO_LARGE, b"")
    plain = [(seed, track) for seed, track in tracks.items() if track.fault is None]
    if plain and not _repeat(target, plain):
        return Attached(Packed.UNREPEATABLE, b"")
    return Attached(Packed.STORED, witnesses.pack(target.policy.observation_shape, tracks))


def _repeat(target: Target, tracks: Sequence[tuple[int, Track]]) -> bool:
    """Take the tracks' actions again one seed at a time, as `verify` will: copies of a task may share a generator."""
    with closing(open_stepper(target.agent.make_env)) as stepper:
        if not isinstance(stepper, GymStepper):  # the rows of the fast path share nothing
            return True
        for seed, track in tracks:
            stepper.reset([0], [seed])
            total = 0.0
            for time in range(len(track.actions)):
                step = stepper.step([0], track.actions[time : time + 1])
                total += float(step.rewards[0])
                if step.ended[0] != (time + 1 == len(track.actions)):
                    return False
            if total != track.total:
                return False
    return True
