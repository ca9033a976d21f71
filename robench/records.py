"""What a run measured, in memory and in its folder. Every table, plot and verdict is computed from this."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from robench import csvfile, files
from robench.errors import InputError
from robench.specs.base import validate
from robench.specs.manifest import MANIFEST, Entry, Manifest

CLEAN, WORST = "none", "worst"
EPISODES, CERTIFICATES, LEADERBOARD = "episodes.csv", "certificates.csv", "leaderboard.csv"
EPISODE_COLUMNS = ("env", "agent", "train_seed", "attack", "eps", "seed", "return", "length")
BORROWED = "@"  # as in sarsa@baseline: an attack that was prepared for another agent


class EpisodeRow(NamedTuple):
    env: str
    agent: str
    train_seed: int | None
    attack: str
    eps: float
    seed: int
    total_reward: float
    length: int


class CertificateRow(NamedTuple):
    """Means over `states` visited states; None where a figure does not apply."""

    env: str
    agent: str
    eps: float
    method: str
    states: int | None = None
    l1: float | None = None
    l2: float | None = None
    linf: float | None = None
    range: float | None = None
    attained_l2: float | None = None
    kl: float | None = None
    certified_rate: float | None = None
    attained_rate: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Run:
    """`unlisted` holds the (env, agent, attack, eps) for which a stored leaderboard has no finite mean."""

    manifest: Manifest
    episodes: Sequence[EpisodeRow]
    certificates: Sequence[CertificateRow]
    folder: Path
    unlisted: frozenset[tuple[str, str, str, float]] = field(default_factory=frozenset)

    @cached_property
    def _cells(self) -> dict[tuple[str, str, str, float], dict[int, float]]:
        cells: dict[tuple[str, str, str, float], dict[int, float]] = {}
        for row in self.episodes:
            cells.setdefault((row.env, row.agent, row.attack, row.eps), {})[row.seed] = row.total_reward
        return cells

    def returns(self, entry: Entry, attack: str, eps: float, seeds: Iterable[int] | None = None) -> list[float]:
        """A cell's returns in the order of the seeds, with NaN for an episode that is missing."""
        cell = self._cells.get((*entry.key, attack, eps), {})
        return [cell.get(seed, math.nan) for seed in seeds or self.manifest.protocol.seeds]

    def worst_attack(self, entry: Entry, eps: float) -> str | None:
        """The attack with the lowest mean return, or None if none applied."""
        return min(entry.played, key=lambda attack: math.fsum(self.returns(entry, attack, eps)), default=None)

    def certificates_of(self, entry: Entry, eps: float) -> list[CertificateRow]:
        return [row for row in self.certificates if (row.env, row.agent, row.eps) == (*entry.key, eps)]

    def gaps(self, entry: Entry) -> list[str]:
        """What the protocol promises of `entry` and the files do not hold as finite numbers."""
        found = []
        for attack, eps in _cells_of(entry):
            seeds, returns = self.manifest.protocol.seeds, self.returns(entry, attack, eps)
            bad = [seed for seed, value in zip(seeds, returns, strict=True) if not math.isfinite(value)]
            if bad and attack != WORST:
                found.append(f"{EPISODES} has no finite return for attack {attack} at eps {eps:g}, seed {bad[0]}")
            elif (*entry.key, attack, eps) in self.unlisted:
                found.append(f"{LEADERBOARD} has no finite mean for attack {attack} at eps {eps:g}")
        for eps in entry.eps:
            rows = self.certificates_of(entry, eps)
            sound = {row.method for row in rows if row.note or row.l2 is not None or row.certified_rate is not None}
            lacking = [method for method in self.manifest.protocol.bounds if method not in sound]
            found += [f"{CERTIFICATES} has no finite figure for {method} at eps {eps:g}" for method in lacking]
        return found

    def require_complete(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if gaps := self.gaps(entry):
                raise InputError(f"{self.folder}: for {entry.label}, {gaps[0]}; restore the file, or run robench again")

    def select(self, keep: Callable[[Entry], bool]) -> "Run":
        """The run with only some of its agents, and without attacks that were borrowed from another run."""
        entries = [_own_attacks(entry) for entry in self.manifest.agents if keep(entry)]
        keys = {entry.key for entry in entries}
        return Run(
            self.manifest.model_copy(update={"agents": tuple(entries)}),
            [row for row in self.episodes if (row.env, row.agent) in keys and BORROWED not in row.attack],
            [row for row in self.certificates if (row.env, row.agent) in keys],
            self.folder,
            self.unlisted,
        )


def _own_attacks(entry: Entry) -> Entry:
    own = tuple(attack for attack in entry.attacks if BORROWED not in attack)
    return entry.model_copy(update={"attacks": own, "prepared": {a: f for a, f in entry.prepared.items() if a in own}})


def _cells_of(entry: Entry) -> list[tuple[str, float]]:
    attacks = [*entry.played, WORST] if entry.played else []
    return [(CLEAN, 0.0), *((attack, eps) for eps in entry.eps for attack in attacks)]


def save(run: Run) -> None:
    """Write the records. The manifest goes last, so a folder that has one is complete."""
    (run.folder / MANIFEST).unlink(missing_ok=True)
    csvfile.write(run.folder / EPISODES, EPISODE_COLUMNS, run.episodes)
    csvfile.write(run.folder / CERTIFICATES, CertificateRow._fields, run.certificates)
    files.write(run.folder / MANIFEST, json.dumps(run.manifest.plain(), indent=1) + "\n")


def load_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder}: no finished run here (it has no {MANIFEST}); make one with `robench run --out`")
    return validate(Manifest, files.read_json(folder / MANIFEST), folder / MANIFEST)


def load(folder: Path, with_leaderboard: bool = True) -> Run:
    """The run in `folder`, with whatever rows it has; `Run.gaps` tells what is missing."""
    manifest = load_manifest(folder)
    grids = {entry.key: (0.0, *entry.eps) for entry in manifest.agents}

    def rows(name: str, texts: Sequence[str], numbers: Sequence[str]) -> list[dict[str, object]]:
        found = csvfile.read(folder / name, ["env", "agent", *texts], ["eps", *numbers])
        for row in found:  # a spreadsheet keeps only the digits that it shows
            nearest = min(grids.get((row["env"], row["agent"]), [0.0]), key=lambda eps: abs(eps - row["eps"]))
            row["eps"] = nearest if math.isclose(nearest, row["eps"], rel_tol=1e-4) else row["eps"]
        return found

    def tidy(row: dict[str, object], *whole: str) -> dict[str, object]:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
        return finite | {k: int(v) for k in whole if isinstance(v := finite[k], float)}

    episodes, seen = [], set()
    for row in rows(EPISODES, ["attack"], ["train_seed", "seed", "return", "length"]):
        values = tidy(row, "train_seed", "seed", "length") | {"return": row["return"]}
        episodes.append(episode := EpisodeRow._make(values[name] for name in EPISODE_COLUMNS))
        if (key := (episode.env, episode.agent, episode.attack, episode.eps, episode.seed)) in seen:
            raise InputError(f"{folder / EPISODES}: two rows for the episode {key}; remove one")
        seen.add(key)
    figures = CertificateRow._fields[4:-1]
    certificates = [
        CertificateRow._make(map(tidy(row, "states").get, CertificateRow._fields))
        for row in rows(CERTIFICATES, ["method", "note"], figures)
    ]
    if not with_leaderboard:
        return Run(manifest, episodes, certificates, folder)
    means = [row for row in map(tidy, rows(LEADERBOARD, ["attack"], ["mean"])) if row["mean"] is not None]
    listed = {(row["env"], row["agent"], row["attack"], row["eps"]) for row in means}
    expected = {(*entry.key, *cell) for entry in manifest.agents for cell in _cells_of(entry)}
    return Run(manifest, episodes, certificates, folder, frozenset(cell for cell in expected if cell not in listed))
