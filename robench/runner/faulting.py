"""The jobs that play an agent under a fault, one level after the other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from robench.attacks import Sarsa, Target
from robench.attacks.search.attack import find_worst
from robench.attacks.search.problem import Problem, Progress
from robench.nn import weights
from robench.reporting import audit
from robench.rollout import Episode, Outcome, record
from robench.runner import devices, installing, playing, preparing
from robench.runner.execution.jobs import Attached, Chain, Job
from robench.runner.plan import Plan, batches
from robench.runner.preparing import Preparation
from robench.runner.searching import CLEAN_EPISODES
from robench.specs.faults import FaultRecord
from robench.specs.manifest import WitnessFile
from robench.storage import code_fingerprint, files, witnesses
from robench.storage.records import CLEAN, EpisodeRow
from robench.storage.tracks import Track
from robench.storage.witnesses import Witness
from robench.threats.faults import Faults

FROM_THE_PRESENT = "the episode is random, so the adversary chose from the present state alone, which is weaker"


class FaultBatch(NamedTuple):
    """One job's result. Its episodes are attached as a witness file, unless they are too large."""

    outcomes: list[Outcome]
    drew: bool
    simulated: int  # the steps that an adversary took beside the episodes' own
    progress: Progress | None = None


@dataclass(frozen=True)
class Level:
    """A fault's episodes at one level, in the variant with the lowest mean."""

    level: float
    seeds: Sequence[Sequence[int]]  # of each batch
    jobs: Sequence[Job]
    batches: Sequence[FaultBatch]
    note: str
    unconverged: bool = False  # whether its search was still gaining when its steps ran out

    @property
    def returns(self) -> list[float]:
        return [outcome.total_reward for batch in self.batches for outcome in batch.outcomes]

    @property
    def drew(self) -> bool:
        return any(batch.drew for batch in self.batches)

    def witnesses(self, batch: int) -> list[Witness]:
        path = self.jobs[batch].attachment
        assert path is not None
        content = files.read_bytes(path, witnesses.MAX_BYTES)
        return [witnesses.unpack(content, self.level, seed, path) for seed in self.seeds[batch] if content]

    def rows(self, plan: Plan, name: str) -> list[EpisodeRow]:
        train_seed, rows = plan.agent.card.known_train_seed, []
        for seeds, batch in zip(self.seeds, self.batches, strict=True):
            for seed, outcome in zip(seeds, batch.outcomes, strict=True):
                cell = (*plan.names, train_seed, name, self.level)
                rows.append(EpisodeRow(*cell, seed, *outcome))
        return rows


@dataclass
class Faulting:
    """All that was played of one fault."""

    levels: list[Level] = field(default_factory=list)
    preparation: Preparation = field(default_factory=lambda: Preparation({}, ()))
    simulated: int = 0

    def rows(self, plan: Plan, name: str) -> list[EpisodeRow]:
        return [row for level in self.levels for row in level.rows(plan, name)]

    def keep_witnesses(self, plan: Plan, name: str) -> list[WitnessFile]:
        """Copy the levels' episodes into the run's folder of witnesses."""
        folder, kept = witnesses.open_folder(plan.workspace.folder), []
        for level in self.levels:
            for seeds, job in zip(level.seeds, level.jobs, strict=True):
                assert job.attachment is not None
                if content := files.read_bytes(job.attachment, witnesses.MAX_BYTES):
                    files.write(path := folder / f"witness-{job.file.stem}.npz", content)
                    sha256 = witnesses.sha256_of(path)
                    kept.append(
                        WitnessFile(eps=level.level, seeds=tuple(seeds), file=path.name, sha256=sha256, fault=name)
                    )
        return kept


def play_fault(plan: Plan, name: str, fault: FaultRecord, lower: Level | None = None) -> Chain[Faulting]:
    """An adversary may use less than its level, so each starts from the one before, and the first from `lower`."""
    faults, done = installing.install(plan.agent, plan.threat, fault, plan.own_faults), Faulting()
    if not fault.searched:
        ways = [[_unsteered(plan, name, fault, way) for way in _ways(faults, level)] for level in fault.levels]
        yield [job for level in ways for _, jobs in level for job in jobs]  # all levels side by side
        for level, variants in zip(fault.levels, ways, strict=True):
            done.levels.append((yield from _lowest(faults.at(level), variants, done)))
        return done

    clean = yield from playing.play_cells(plan, CLEAN, None, {})
    if faults.steers_actions and not Sarsa.obstacle(plan.target):
        done.preparation = yield from preparing.prepare(plan, Sarsa)
    for level in fault.levels:
        variants = [
            _steered(plan, name, fault, way, clean, lower, done.preparation)
            if level and way.steered
            else _unsteered(plan, name, fault, way)
            for way in _ways(faults, level)
        ]
        found = yield from _lowest(faults.at(level), variants, done)
        if lower and fmean(lower.returns) < fmean(found.returns):
            found = replace(lower, level=level)
        done.levels.append(_with_convergence(found, fmean(row.total_reward for row in clean.rows)))
        lower = found if level else None
    return done


def _with_convergence(found: Level, clean: float) -> Level:
    gains = [each.progress.late_gain for each in found.batches if each.progress and not each.progress.settled]
    if sum(gains) / len(found.batches) <= audit.notable_gain(fmean(found.returns), clean):
        return found
    if found.unconverged:  # it is a lower level's
        return found
    return replace(found, note="; ".join(filter(None, [found.note, audit.GAINING])), unconverged=True)


def _ways(faults: Faults, level: float) -> list[Faults]:
    return [faults.at(level, variant) for variant in range(len(faults.at(level).variants) if level else 1)]


Batched = tuple[list[list[int]], list[Job]]  # the seeds of each batch, and its job


def _lowest(faults: Faults, variants: Sequence[Batched], done: Faulting) -> Chain[Level]:
    yield [job for _, jobs in variants for job in jobs]
    played = []
    for (seeds, jobs), way in zip(variants, _ways(faults, faults.level), strict=True):
        results: list[FaultBatch] = yield jobs
        done.simulated += sum(result.simulated for result in results)
        blind = way.steered and faults.level and any(result.progress is None for result in results)
        remarks = [str(way.variants[way.variant]) if faults.level else "", FROM_THE_PRESENT if blind else ""]
        played.append(Level(faults.level, seeds, jobs, results, "; ".join(filter(None, remarks))))
    return min(played, key=lambda level: math.fsum(level.returns))


def _key(fault: FaultRecord, faults: Faults) -> list[object]:
    code = [code_fingerprint.of_code(*part.kind.__mro__) for part in faults.installed]
    return [[part.plain() for part in fault.parts], code, faults.level, faults.variant]


def _unsteered(plan: Plan, name: str, fault: FaultRecord, faults: Faults) -> Batched:
    """In the batches of the clean episodes, so that level 0 has their last bits."""
    parts, jobs = batches(plan.workspace.settings.seeds, playing.batch_size(plan, None)), []
    for seeds in parts:
        job = plan.job(_title(name, faults), FaultBatch, _play_batch, (faults, seeds), [_key(fault, faults), seeds])
        jobs.append(playing.with_tracks(job, plan.pace.playing(len(seeds), attacked=False)))
    return parts, jobs


def _steered(
    plan: Plan,
    name: str,
    fault: FaultRecord,
    faults: Faults,
    clean: playing.Played,
    lower: Level | None,
    preparation: Preparation,
) -> Batched:
    parts, jobs = batches(plan.workspace.settings.seeds, plan.workspace.searched_together), []
    budget, deterministic = plan.target.budget.search, plan.deterministic and not clean.drew
    prepared = {"sarsa": preparation.tensors}
    clean_tracks = {row.seed: track for row, track in zip(clean.rows, clean.tracks, strict=True)}
    for seeds in parts:
        usual = [clean_tracks[seed] for seed in seeds[:CLEAN_EPISODES]]
        # A seed may keep its lower episode only if that did not depend on the luck of a draw.
        known = lower.seeds.index(seeds) if lower and not lower.drew and seeds in lower.seeds else None
        starts = [] if lower is None or known is None else [each.track for each in lower.witnesses(known)]
        loaded = [track.load() for track in usual]
        problem = Problem(faults, faults.level, seeds, starts, loaded, prepared, deterministic)
        earlier = [lower.jobs[known].file.name if lower and known is not None else None, [track.key for track in usual]]
        key = [
            _key(fault, faults),
            seeds,
            earlier,
            weights.fingerprint(preparation.tensors),
            deterministic,
            budget.plain(),
        ]
        job = plan.job(_title(name, faults), FaultBatch, _search_batch, [problem], key)
        job = playing.with_tracks(job, plan.pace.searching(len(seeds), budget.steps))
        jobs.append(replace(job, priority=job.priority + 1))  # the next level waits for it
    return parts, jobs


def _title(name: str, faults: Faults) -> str:
    return f"{name} at {faults.level:.4g}"


def expected_cost(plan: Plan, fault: FaultRecord) -> float:
    episodes = len(plan.workspace.settings.seeds) * len(fault.levels)
    if fault.searched:
        return plan.pace.searching(episodes, plan.target.budget.search.steps)
    return plan.pace.playing(episodes, attacked=False)


def _play_batch(target: Target, device: str, faults: Faults, seeds: Sequence[int]) -> Attached:
    target, _ = devices.ready(target, device)
    episodes = [Episode(seed, faults.level) for seed in seeds]
    played, drew = record(target.policy, target.agent.make_env, faults, None, episodes, target.stochastic)
    return Attached(FaultBatch([track.outcome for track in played], drew, 0), _packed(target, seeds, played))


def _search_batch(target: Target, device: str, problem: Problem) -> Attached:
    target, meter = devices.ready(target, device)
    found = find_worst(target, problem)
    batch = FaultBatch([track.outcome for track in found.tracks], found.drew, meter.steps, found.progress)
    return Attached(batch, _packed(target, problem.seeds, found.tracks))


def _packed(target: Target, seeds: Sequence[int], played: Sequence[Track]) -> bytes:
    episodes = {seed: track for seed, track in zip(seeds, played, strict=True) if track.packed_shown}
    return witnesses.pack(target.policy.observation_shape, episodes) if episodes else b""
