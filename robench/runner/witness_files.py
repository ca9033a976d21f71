"""The jobs that store each seed's worst episode as a witness."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from robench.attacks import Target
from robench.envs.gym_stepper import GymStepper
from robench.envs.stepper import Array, Stepper
from robench.envs.steppers import open_stepper
from robench.runner import attacking
from robench.runner.execution.jobs import Attached, Chain
from robench.runner.plan import Plan, batches
from robench.runner.playing import StoredTrack
from robench.specs.manifest import WitnessFile
from robench.storage import witnesses
from robench.storage.records import worst_cells
from robench.storage.tracks import STATE_EVERY, Track

SEEDS_PER_FILE = 10


def store_witnesses(plan: Plan) -> Chain[tuple[WitnessFile, ...] | None]:
    """None if the task does not repeat the episodes, so that no witness could be checked."""
    results = (yield from attacking.play_all(plan)).values()
    played, repeatable = attacking.joined(results), all(result.repeatable for result in results)
    seeds, folder = plan.workspace.settings.seeds, witnesses.open_folder(plan.workspace.folder)
    returns: dict[tuple[str, float], list[float]] = {}
    stored: dict[tuple[str, float, int], StoredTrack] = {}
    for row, track in zip(played.rows, played.tracks, strict=True):
        returns.setdefault((row.attack, row.eps), []).append(row.total_reward)
        stored[row.attack, row.eps, row.seed] = track

    jobs, parts = [], []
    for eps in plan.threat.eps:
        cells = worst_cells(returns, eps, per_seed=plan.deterministic and not played.drew and repeatable)
        worst = {seed: stored[*cell, seed] for seed, cell in zip(seeds, cells, strict=True)}
        for part in batches(seeds, SEEDS_PER_FILE):
            arguments, key = (part, [worst[seed].load() for seed in part]), [part, [worst[seed].key for seed in part]]
            job = plan.job("witnesses", bool, _witness_batch, arguments, key)
            jobs.append(replace(job, attachment=folder / f"witness-{job.file.stem}.npz"))
            parts.append((eps, tuple(part)))
    if not all((yield jobs)):
        return None
    return tuple(
        WitnessFile(eps=eps, seeds=part, file=job.attachment.name, sha256=witnesses.sha256_of(job.attachment))
        for (eps, part), job in zip(parts, jobs, strict=True)
        if job.attachment
    )


def _witness_batch(target: Target, device: str, seeds: Sequence[int], tracks: Sequence[Track]) -> Attached:
    """Takes the tracks' actions again, for the simulator's states. The result is whether they earn the same."""
    episodes: dict[int, Track] = {}
    with closing(open_stepper(target.agent.make_env)) as stepper:
        # A user's task is played one seed at a time, as `verify` will: its copies may share a global generator.
        size = 1 if isinstance(stepper, GymStepper) else len(seeds)
        for some_seeds, some_tracks in zip(batches(seeds, size), batches(tracks, size), strict=True):
            if (states := _states(stepper, some_seeds, some_tracks)) is None:
                return Attached(False, b"")
            for seed, track, own in zip(some_seeds, some_tracks, states, strict=True):
                episodes[seed] = track._replace(states=own)
    return Attached(True, witnesses.pack(target.policy.observation_shape, episodes))


def _states(stepper: Stepper, seeds: Sequence[int], tracks: Sequence[Track]) -> list[Array] | None:
    """Each track's simulator states, or None if one ends at another step or with another return."""
    lengths, totals = np.array([len(track.actions) for track in tracks]), np.zeros(len(tracks))
    states: list[list[Array]] = [[] for _ in tracks]
    stepper.reset(np.arange(len(seeds)), seeds)
    for time in range(lengths.max()):
        rows = np.flatnonzero(time < lengths)
        for row in rows.tolist() if time % STATE_EVERY == 0 else ():
            states[row].append(stepper.physical_state(row))
        step = stepper.step(rows, np.array([tracks[row].actions[time] for row in rows.tolist()]))
        totals[rows] += step.rewards
        if not np.array_equal(step.ended, lengths[rows] == time + 1):
            return None
    return [np.array(own) for own in states] if totals.tolist() == [track.total for track in tracks] else None
