"""The jobs that store the episodes which stand for a threat, at each level, as witnesses."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from robench.attacks import Target
from robench.envs.gym_stepper import GymStepper
from robench.envs.steppers import open_stepper
from robench.runner.batteries import play_adversaries
from robench.runner.episodes import Episodes
from robench.runner.execution.jobs import Attached, Chain
from robench.runner.line_up import Battery
from robench.runner.plan import Plan, batches
from robench.specs.manifest import WitnessFile
from robench.storage import witnesses
from robench.storage.tracks import Track

SEEDS_PER_FILE = 10


def store_witnesses(plan: Plan, battery: Battery, added: Episodes) -> Chain[list[WitnessFile] | None]:
    """Store them, at the levels of `added` too. None if the task does not repeat, so that none could be checked."""
    episodes = added + (yield from play_adversaries(plan, battery, battery.playable))
    per_seed = plan.deterministic and not episodes.drew and episodes.repeatable
    folder = witnesses.open_folder(plan.workspace.folder)
    fault = battery.faced.witness_name
    stored = []
    for level in (*battery.faced.levels, *(played.cell.level for played in added)):
        for part in batches(battery.result(episodes, level, per_seed), SEEDS_PER_FILE):
            tracks = {episode.seed: episode.track() for episode in part}
            if not all(track.packed_shown for track in tracks.values()):  # the observations were too large to keep
                continue
            job = plan.job("witnesses", bool, _pack, [tracks], [(episode.seed, episode.key) for episode in part])
            path = folder / f"witness-{job.file.stem}.npz"
            (repeated,) = yield [replace(job, attachment=path)]  # one at a time, since a waiting job holds its tracks
            if not repeated:
                return None
            sha256 = witnesses.sha256_of(path)
            stored.append(WitnessFile(eps=level, seeds=tuple(tracks), file=path.name, sha256=sha256, fault=fault))
    return stored


def _pack(target: Target, device: str, tracks: dict[int, Track]) -> Attached:
    """Make the file's content. The result is whether the tracks repeat."""
    plain = [(seed, track) for seed, track in tracks.items() if track.fault is None]
    if plain and not _repeat(target, plain):
        return Attached(False, b"")
    return Attached(True, witnesses.pack(target.policy.observation_shape, tracks))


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
