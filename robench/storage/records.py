"""What a run measured, in memory and in its folder. Every table, plot and verdict is computed from this."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

from robench.errors import InputError
from robench.specs.base import validate
from robench.specs.faced import COMBINED, RowName
from robench.specs.facts import TaskFacts, value_of
from robench.specs.manifest import MANIFEST, AgentRecord, Manifest
from robench.storage import csvfile, falls, files, replacing, worst_case

CLEAN = "none"
WORST = "worst"
BEST_PUBLISHED = "published"  # the row of the most harmful of PUBLISHED
EPISODES, CERTIFICATES, LEADERBOARD = "episodes.csv", "certificates.csv", "leaderboard.csv"
CERTIFIED_RETURNS, CURVES = "certified_returns.csv", "learning_curves.csv"
EPISODE_COLUMNS = ("env", "agent", "train_seed", "attack", "eps", "seed", "return", "length", "truncated", "success")
EPISODES_HEADER = (*EPISODE_COLUMNS[:-1], "fell", "success")  # `fell` follows from the others
FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False, "": None}
LATER_COLUMNS = ("truncated", "success")  # which older runs lack
SEARCH = "search"
BREAKING = "breaking"  # the row of the worst episodes at each eps that was added to the grid
PGD = "pgd"  # the SA-MDP paper's attack on discrete actions. It has five for continuous ones
PUBLISHED = ("random", "critic", "action", "sarsa", "sarsa_action", PGD)

Row = TypeVar("Row")
Cell = tuple[str, float]  # an attack and an eps


class EpisodeRow(NamedTuple):
    env: str
    agent: str
    train_seed: int | None
    attack: str
    eps: float
    seed: int
    total_reward: float
    length: int
    truncated: bool | None = None  # whether it hit a step cap. Older runs do not tell
    success: bool | None = None  # as the task's info reported it at the last step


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


class ReturnRow(NamedTuple):
    """A lower bound on one episode's return under any attack; `exhaustive` tells that the search came to its end."""

    env: str
    agent: str
    eps: float
    seed: int
    certified_return: float | None = None
    exhaustive: bool | None = None
    greedy_worst_case: float | None = None
    nodes: int | None = None
    note: str = ""


class CurveRow(NamedTuple):
    """One batch of a training run of a poison suite. The return is that of its episodes, by their true rewards."""

    env: str
    agent: str
    train_seed: int
    attack: str
    eps: float
    batch: int
    true_return: float | None
    poisoned: int
    dropped: int
    caught: int
    delta: float | None


@dataclass(frozen=True)
class Run:
    """`unlisted` holds the (env, agent, attack, eps) for which a stored leaderboard has no finite mean."""

    manifest: Manifest
    episodes: Sequence[EpisodeRow]
    certificates: Sequence[CertificateRow]
    folder: Path
    unlisted: frozenset[tuple[str, str, str, float]] = field(default_factory=frozenset)
    certified_returns: Sequence[ReturnRow] = ()
    curves: Sequence[CurveRow] = ()

    @cached_property
    def _cells(self) -> dict[tuple[str, str, str, float], dict[tuple[int | None, int], EpisodeRow]]:
        cells: dict[tuple[str, str, str, float], dict[tuple[int | None, int], EpisodeRow]] = {}
        for row in self.episodes:
            trained = row.train_seed if self.manifest.protocol.poisons else None
            cells.setdefault((row.env, row.agent, row.attack, row.eps), {})[trained, row.seed] = row
        return cells

    @cached_property
    def _judges(self) -> dict[tuple[str, str], falls.Judge]:
        played: dict[tuple[str, str], list[EpisodeRow]] = {}
        for row in self.episodes:
            played.setdefault((row.env, row.agent), []).append(row)
        facts = {record.key: record.task_facts for record in self.manifest.agents}
        return {key: judge_of(facts.get(key, TaskFacts()), rows) for key, rows in played.items()}

    def reports_success(self, entry: AgentRecord) -> bool:
        return self._judges[entry.key].reports_success

    def failed(self, row: EpisodeRow) -> bool | None:
        """Tell whether an episode fell or missed its goal, or give None where the run does not show that."""
        return self._judges[row.env, row.agent].failed(row)

    def fell(self, row: EpisodeRow) -> bool | None:
        """Tell whether an episode failed before the time limit, or give None where the run does not show that."""
        return self._judges[row.env, row.agent].fell(row)

    def episode_table(self) -> list[tuple[object, ...]]:
        """List the rows under EPISODES_HEADER."""
        return [(*row[:-1], self.fell(row), row.success) for row in self.episodes]

    def rows(self, entry: AgentRecord, attack: str, eps: float) -> list[EpisodeRow]:
        """A cell's episodes. Those of COMBINED are each seed's worst case."""
        if attack != COMBINED:
            return list(self._cells.get((*entry.key, attack, eps), {}).values())
        if entry.train_seeds:  # the worst case is one cell, whichever training run an episode is from
            return self.rows(entry, *self._worst_cells(entry, eps, (), (), None)[0])
        chosen = zip(self._worst_cells(entry, eps, (), (), None), self.manifest.protocol.seeds, strict=True)
        return [self._cells[*entry.key, *cell][None, seed] for cell, seed in chosen]

    def rows_for_rates(self, entry: AgentRecord, attack: str, eps: float) -> list[EpisodeRow]:
        """Give the episodes whose failures count for a cell. Those of COMBINED are the worst by outcome, not by return.

        An attack can make an agent miss its goal at little cost in return, so the lowest episode may be a success.
        """
        lowest = self.rows(entry, attack, eps)
        if attack != COMBINED:
            return lowest
        candidates = [lowest, *(self.rows(entry, *cell) for cell in _cells_up_to(entry, eps, ()))]
        candidates = [sorted(rows, key=lambda row: (row.train_seed or 0, row.seed)) for rows in candidates]
        merit = {True: 0, None: 1, False: 2}
        merits = [[merit[self.failed(row)] for row in rows] for rows in candidates]
        chosen = worst_case.lowest(merits, bool(entry.deterministic))
        return [candidates[cell][index] for index, cell in enumerate(chosen)]

    def by_training(self, entry: AgentRecord, attack: str, eps: float, seeds: Sequence[int] = ()) -> list[list[float]]:
        """For each training run a cell's returns, in the order of the seeds, with NaN for a missing episode."""
        cell, seeds = self._cells.get((*entry.key, attack, eps), {}), seeds or self.manifest.protocol.seeds
        return [
            [cell[trained, seed].total_reward if (trained, seed) in cell else math.nan for seed in seeds]
            for trained in entry.train_seeds or [None]
        ]

    def returns(self, entry: AgentRecord, attack: str, eps: float, seeds: Sequence[int] = ()) -> list[float]:
        """A cell's independent samples: its episodes' returns, or in a poison suite its training runs' means."""
        runs = self.by_training(entry, attack, eps, seeds)
        return [sum(returns) / len(returns) for returns in runs] if entry.train_seeds else runs[0]

    def worst_attack(
        self, entry: AgentRecord, eps: float, among: Iterable[str] = (), seeds: Sequence[int] = ()
    ) -> str | None:
        """The attack with the lowest mean return, or None if none applied."""
        return min(among or entry.played, key=lambda a: math.fsum(self.returns(entry, a, eps, seeds)), default=None)

    def combined(
        self,
        entry: AgentRecord,
        eps: float,
        among: Iterable[str] = (),
        seeds: Sequence[int] = (),
        per_seed: bool | None = None,
    ) -> list[float]:
        """The worst case at `eps`, as samples like those of `returns`: over all attacks, and all eps up to this one.

        `per_seed` overrides which rule of `worst_case.lowest` applies, and `among` leaves out the other rows.
        """
        chosen = self._worst_cells(entry, eps, among, seeds, per_seed)
        returns = {cell: self.returns(entry, *cell, seeds) for cell in set(chosen)}
        return [returns[cell][index] for index, cell in enumerate(chosen)]

    def _worst_cells(
        self, entry: AgentRecord, eps: float, among: Iterable[str], seeds: Sequence[int], per_seed: bool | None
    ) -> list[Cell]:
        cells = _cells_up_to(entry, eps, list(among))
        returns = [self.returns(entry, *cell, seeds) for cell in cells]
        chosen = worst_case.lowest(returns, bool(entry.deterministic if per_seed is None else per_seed))
        return [cells[index] for index in chosen]

    def returns_certified(self, entry: AgentRecord, eps: float) -> list[ReturnRow]:
        return [row for row in self.certified_returns if (row.env, row.agent, row.eps) == (*entry.key, eps)]

    def certificates_of(self, entry: AgentRecord, eps: float) -> list[CertificateRow]:
        return [row for row in self.certificates if (row.env, row.agent, row.eps) == (*entry.key, eps)]

    def gaps(self, entry: AgentRecord) -> list[str]:
        """What the protocol promises of `entry` and the files do not hold as finite numbers."""
        found = [f"{what} failed ({cause})" for what, cause in entry.failed.items()]
        for attack, eps in [*_cells_of(entry), *((BREAKING, eps) for eps in entry.added_eps or ())]:
            seeds, runs = self.manifest.protocol.seeds, self.by_training(entry, attack, eps)
            bad = [seed for run in runs for seed, value in zip(seeds, run, strict=True) if not math.isfinite(value)]
            if bad and attack != WORST:
                found.append(f"{EPISODES} has no finite return for attack {attack} at eps {eps:g}, seed {bad[0]}")
            elif (*entry.key, attack, eps) in self.unlisted:
                found.append(f"{LEADERBOARD} has no finite mean for attack {attack} at eps {eps:g}")
        for eps in entry.eps:
            rows = self.certificates_of(entry, eps)
            answered = {row.method for row in rows if row.note or row.l2 is not None or row.certified_rate is not None}
            lacking = [method for method in self.manifest.protocol.bounds if method not in answered]
            found += [f"{CERTIFICATES} has no finite figure for {method} at eps {eps:g}" for method in lacking]
            searched = {
                row.seed for row in self.returns_certified(entry, eps) if row.certified_return is not None or row.note
            }
            if any(row.attained_rate is not None for row in rows) and not searched >= set(self.manifest.protocol.seeds):
                found.append(f"{CERTIFIED_RETURNS} lacks a seed at eps {eps:g}")
        return found

    def require_complete(self, entries: Iterable[AgentRecord]) -> None:
        for entry in entries:
            if gaps := self.gaps(entry):
                raise InputError(f"{self.folder}: for {entry.label}, {gaps[0]}; restore the file, or run robench again")

    def select(self, keep: Callable[[AgentRecord], bool] = bool) -> "Run":
        """The run with only some of its agents, and without attacks that were borrowed from another run."""
        entries = [self._with_own_attacks(entry) for entry in self.manifest.agents if keep(entry)]
        keys = {entry.key for entry in entries}
        own = replace(self, episodes=[row for row in self.episodes if not RowName.parse(row.attack).lender])
        return own._with(entries, lambda rows: [row for row in rows if (row.env, row.agent) in keys])

    def on_grid(self) -> "Run":
        """Leave out the eps that were added to the agents' grids."""
        entries = [entry.model_copy(update={"added_eps": None}) for entry in self.manifest.agents]
        own = replace(self, episodes=[row for row in self.episodes if row.attack != BREAKING])
        return own._with(entries, list)

    def _with(self, entries: Sequence[AgentRecord], change: Callable[[Sequence[Any]], list[Any]]) -> "Run":
        """Give the run other agents, and `change` the rows of each of its tables."""
        manifest = self.manifest.model_copy(update={"agents": tuple(entries)})
        tables = ("episodes", "certificates", "certified_returns", "curves")
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in tables}
        return replace(self, manifest=manifest, **changed)

    def _with_own_attacks(self, entry: AgentRecord) -> AgentRecord:
        """Drop the borrowed attacks, and the witnesses at each eps where one of them gave a worst episode."""
        attacks = tuple(attack for attack in entry.attacks if not RowName.parse(attack).lender)
        if attacks == entry.attacks:
            return entry
        prepared = {attack: names for attack, names in entry.prepared.items() if attack in attacks}
        own = entry.model_copy(update={"attacks": attacks, "prepared": prepared})
        unchanged = {eps for eps in entry.eps if self._endings(own, eps) == self._endings(entry, eps)}
        return own.model_copy(update={"witnesses": tuple(file for file in entry.witnesses if file.eps in unchanged)})

    def _endings(self, entry: AgentRecord, eps: float) -> list[tuple[object, ...]]:
        """List what each seed's witness must show."""
        if self.gaps(entry):
            return []
        return [(row.total_reward, row.length, row.truncated, row.success) for row in self.rows(entry, COMBINED, eps)]

    def renamed(self, names: Mapping[tuple[str, str], str]) -> "Run":
        """Give the agents of these keys new names."""

        def rename(rows: Sequence[Any]) -> list[Any]:
            return [row._replace(agent=names.get((row.env, row.agent), row.agent)) for row in rows]

        entries = [old.model_copy(update={"agent": names.get(old.key, old.agent)}) for old in self.manifest.agents]
        return replace(self._with(entries, rename), unlisted=frozenset())


def judge_of(facts: TaskFacts, rows: Sequence[EpisodeRow]) -> falls.Judge:
    """Make the judge of one agent's failures, from its episodes with the clean ones among them."""
    clean = [row for row in rows if row.attack == CLEAN]
    return falls.Judge.of(value_of(facts.termination), clean, rows)


def _cells_up_to(entry: AgentRecord, eps: float, among: Sequence[str]) -> list[Cell]:
    """List the cells of the worst case at `eps`, sorted so that a tie is broken alike in any order of the attacks."""
    cells = [(CLEAN, 0.0)]
    for attack in among or [*entry.played, BREAKING]:
        sizes = (entry.added_eps or ()) if attack == BREAKING else entry.eps
        cells += [(attack, size) for size in sizes if size <= eps]
    return sorted(cells)


def _cells_of(entry: AgentRecord) -> list[tuple[str, float]]:
    return [(CLEAN, 0.0), *entry.cells, *((WORST, eps) for eps in entry.eps if entry.played)]


def save(run: Run) -> None:
    """Write the records. The manifest goes last, so a folder that has one is complete."""
    csvfile.write(run.folder / EPISODES, EPISODES_HEADER, run.episode_table())
    csvfile.write(run.folder / CERTIFICATES, CertificateRow._fields, run.certificates)
    optional = (CERTIFIED_RETURNS, ReturnRow, run.certified_returns), (CURVES, CurveRow, run.curves)
    for name, kind, rows in optional:
        if rows:
            csvfile.write(run.folder / name, kind._fields, rows)
    files.write(run.folder / MANIFEST, json.dumps(run.manifest.plain(), indent=1) + "\n")


def load_manifest(folder: Path) -> Manifest:
    replacing.recover(folder)
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder}: no finished run here (it has no {MANIFEST}); make one with `robench run --out`")
    return validate(Manifest, files.read_json(folder / MANIFEST), folder / MANIFEST)


def _read(path: Path, manifest: Manifest, kinds: Mapping[str, type]) -> list[list[Any]]:
    """Read the columns `kinds`, each as its type. A figure that is not finite becomes None, but for a return."""
    numbers = [name for name, kind in kinds.items() if kind in (int, float)]
    texts = [name for name in kinds if name not in (*numbers, *LATER_COLUMNS)]
    grids = {entry.key: {0.0, *entry.curve_eps, *(eps for _, eps in entry.cells)} for entry in manifest.agents}
    rows = []
    for row in csvfile.read(path, texts, numbers, LATER_COLUMNS):
        grid = grids.get((row["env"], row["agent"]), ())
        close = [eps for eps in grid if math.isclose(eps, row["eps"], rel_tol=1e-4)]  # a spreadsheet rounds
        row["eps"] = min(close, key=lambda eps: abs(eps - row["eps"]), default=row["eps"])
        rows.append([_value(row, name, kind, path) for name, kind in kinds.items()])
    return rows


def _value(row: Mapping[str, Any], name: str, kind: type, path: Path) -> Any:
    value = row[name]
    if kind is bool:
        if value.lower() not in FLAGS:
            raise InputError(f"{path}: {name} is {value!r:.40}; write True or False, or restore the file")
        return FLAGS[value.lower()]
    return kind(value) if kind is str or name == "return" or math.isfinite(value) else None


def _rows(path: Path, manifest: Manifest, row_type: type[Row], columns: Sequence[str] = ()) -> list[Row]:
    """Read a file into rows whose annotations give the columns' types. By default their fields name the columns."""
    hints = get_type_hints(row_type)
    kinds = [(*get_args(hint), hint)[0] for hint in hints.values()]  # `int` for `int | None`
    return [row_type(*row) for row in _read(path, manifest, dict(zip(columns or hints, kinds, strict=True)))]


def load(folder: Path, with_leaderboard: bool = True) -> Run:
    """Open the run in `folder`, with whatever rows it has. `Run.gaps` tells what is missing."""
    manifest = load_manifest(folder)
    episodes = _rows(folder / EPISODES, manifest, EpisodeRow, EPISODE_COLUMNS)
    seen = set()
    for episode in episodes:
        trained = (episode.train_seed,) * manifest.protocol.poisons
        if (key := (episode.env, episode.agent, *trained, episode.attack, episode.eps, episode.seed)) in seen:
            raise InputError(f"{folder / EPISODES}: two rows for the episode {key}; remove one")
        seen.add(key)
    run = Run(manifest, episodes, _rows(folder / CERTIFICATES, manifest, CertificateRow), folder)
    if (folder / CERTIFIED_RETURNS).exists():
        run = replace(run, certified_returns=_rows(folder / CERTIFIED_RETURNS, manifest, ReturnRow))
    if (folder / CURVES).exists():
        run = replace(run, curves=_rows(folder / CURVES, manifest, CurveRow))
    if not with_leaderboard:
        return run
    means = _read(
        folder / LEADERBOARD, manifest, {"env": str, "agent": str, "attack": str, "eps": float, "mean": float}
    )
    listed = {tuple(cell) for *cell, mean in means if mean is not None}
    expected = {(*entry.key, *cell) for entry in manifest.agents for cell in _cells_of(entry)}
    return replace(run, unlisted=frozenset(cell for cell in expected if cell not in listed))
