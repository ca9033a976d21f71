"""A baseline's agent beside its successor, and the cells in which their episodes are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from robench.gate.evidence import Samples
from robench.gate.verdict import ROUNDING, Check
from robench.reporting import levels
from robench.specs.faced import NEW, SEARCHED_TOGETHER, FacedThreat, RowName
from robench.specs.manifest import AgentRecord, changed_files
from robench.storage.falls import Judge
from robench.storage.records import BREAKING, CLEAN, SEARCH, EpisodeRow, Run, judge_of

Key = tuple[str, float]  # a threat's name and its level
UNHARMED = (CLEAN, 0.0)


class Row(NamedTuple):
    """A figure of both agents, for each seed."""

    old: Samples
    new: Samples


@dataclass(frozen=True)
class Cell:
    """Two agents' episodes on the same seeds, under one threat at one level."""

    agent: str
    check: str
    threat: str
    levels: tuple[float, ...]  # its own is the last. An adversary may also use those below it
    returns: Row
    failures: Row  # 1 where the episode failed, 0 where it did not, and NaN where robench cannot tell
    clean_mean: float  # the baseline's
    batched: int  # how many of the first seeds were searched in batches. Any others were searched alone
    trainings: bool  # whether the figures are the means of training runs
    same_weights: bool  # and the same code around them
    same_agent: bool  # whether all that the agent is made of has the baseline's hash
    same_simulator: bool
    rows: Sequence[Row] = ()  # where the worst case is the row of the lowest mean, all that it was chosen from
    detail: str = ""
    unsearched: Samples | None = None  # the new agent's worst case before the search, where seeds are independent

    @property
    def key(self) -> Key:
        return self.threat, self.levels[-1]

    @property
    def kind(self) -> Check:
        return Check.CLEAN if self.threat == CLEAN else Check.WORST_CASE

    @property
    def seeds(self) -> int:
        return len(self.returns.old)

    @property
    def searched_on(self) -> bool:
        """Whether further seeds were searched for it."""
        return 0 < self.batched < self.seeds

    @property
    def sample_count(self) -> int:
        return len(self.samples(self.returns.new))

    @property
    def candidates(self) -> Sequence[Row]:
        """The returns of which any could be the new agent's worst case."""
        return self.rows or [self.returns]

    @property
    def unchanged(self) -> bool:
        """Whether the agent has the baseline's weights, and did no worse on any seed."""
        drops = np.array([row.old - row.new for row in self.candidates])
        # Training runs keep no weights, so only equal returns show that they are the baseline's.
        lost = np.max(np.abs(drops) if self.trainings else drops) > ROUNDING
        return self.same_weights and not lost and not np.any(self.failures.new > self.failures.old)

    def samples(self, values: Samples) -> Samples:
        """Independent samples from a value for each seed: the mean of each search's seeds, and every other seed.

        Values that are not known are left out.
        """
        starts = [*range(0, self.batched, SEARCHED_TOGETHER), *range(self.batched, len(values))]
        known = np.isfinite(values)
        sums = np.add.reduceat(np.where(known, values, 0), starts)
        counts = np.add.reduceat(known.astype(float), starts)
        return np.asarray(sums[counts > 0] / counts[counts > 0])


@dataclass(frozen=True)
class Side:
    """One agent, and the run that holds its episodes."""

    run: Run
    record: AgentRecord

    @property
    def episodes(self) -> list[EpisodeRow]:
        return [row for row in self.run.episodes if (row.env, row.agent) == self.record.key]

    def with_episodes(self, rows: Sequence[EpisodeRow]) -> "Side":
        """Add episodes. Where it has one of the same attack, eps and seed already, that one stays."""
        episodes = {(row.attack, row.eps, row.seed): row for row in [*rows, *self.episodes]}
        attacks = dict.fromkeys([*self.record.attacks, *(row.attack for row in rows if row.attack != CLEAN)])
        record = self.record.model_copy(update={"attacks": tuple(attacks)})
        return Side(replace(self.run, episodes=list(episodes.values())), record)

    def returns(self, key: Key, seeds: range) -> Samples:
        return np.array(self.run.returns(self.record, *key, seeds))

    def failures(self, keys: Sequence[Key], seeds: range, judge: Judge, per_seed: bool = True) -> Samples:
        """Whether each seed failed in any of these cells, or unless `per_seed`, in the cell that fails most."""
        table = np.array([self._failures(key, seeds, judge) for key in keys])
        if per_seed:
            return np.asarray(np.fmax.reduce(table))
        return np.asarray(table[np.nansum(table, axis=1).argmax()])

    def _failures(self, key: Key, seeds: range, judge: Judge) -> Samples:
        """For each seed, or in a poison suite as a share for each training run."""
        rows = self.run.rows(self.record, *key)
        if self.record.train_seeds:
            runs = [[judge.failed(row) for row in rows if row.train_seed == seed] for seed in self.record.train_seeds]
            return np.array([np.array(failed, dtype=float).mean() for failed in runs])
        by_seed = {row.seed: judge.failed(row) for row in rows if row.seed in seeds}
        return np.array([by_seed.get(seed) for seed in seeds], dtype=float)


@dataclass(frozen=True)
class Pair:
    """`seed_counts` gives, for each cell, how many seeds both sides have played, once that has grown."""

    old: Side
    new: Side
    same_simulator: bool = True
    seed_counts: dict[Key, int] = field(default_factory=dict)

    def seeds(self, key: Key) -> range:
        first = self.old.run.manifest.protocol.seeds
        return range(first.start, first.start + self.seed_counts.get(key, len(first)))

    @cached_property
    def cells(self) -> list[Cell]:
        """The clean cell, and one for each level of each threat that the baseline's agent met."""
        record = self.old.record
        cells = [self._cell("clean return", CLEAN, (0.0,), self._figures(UNHARMED), searched=False)]
        for threat in record.threats(self.old.run.manifest.protocol):
            if set(threat.sources) & set(record.played):
                make = self._worst_case if threat.combined else self._own_episodes
                cells += [make(threat, level) for level in threat.levels]
        return cells

    @cached_property
    def _judge(self) -> Judge:
        """One judge of failures for both agents. It goes by the baseline's episodes, as the new ones may all fail."""
        return judge_of(self.new.record.task_facts, self.old.episodes)

    def _cell(self, check: str, threat: str, grid: tuple[float, ...], figures: tuple[Row, Row], searched: bool) -> Cell:
        """Make a cell of the returns and failures in `figures`, with what is known of the two agents."""
        old = self.old.record
        new = self.new.record
        returns, failures = figures
        same_code = not changed_files(old.policy_code or {}, new.policy_code or {})
        same_weights = _weights(old) == _weights(new) and same_code and str(old.task) == str(new.task)
        return Cell(
            agent=old.label,
            check=check,
            threat=threat,
            levels=grid,
            returns=returns,
            failures=failures,
            clean_mean=float(self.old.returns(UNHARMED, self.seeds(UNHARMED)).mean()),
            batched=len(self.old.run.manifest.protocol.seeds) if searched else 0,
            trainings=bool(old.train_seeds),
            same_weights=same_weights,
            same_agent=same_weights and old.stored is not None and old.stored == new.stored,
            same_simulator=self.same_simulator,
        )

    def _figures(self, key: Key) -> tuple[Row, Row]:
        """The returns and failures of a row that has one episode for each seed."""
        seeds = self.seeds(key)
        returns = Row(self.old.returns(key, seeds), self.new.returns(key, seeds))
        return returns, Row(self.old.failures([key], seeds, self._judge), self.new.failures([key], seeds, self._judge))

    def _own_episodes(self, threat: FacedThreat, level: float) -> Cell:
        """The cell of a threat that is played in one way only."""
        searched = threat.about.searched and level > 0
        grid = tuple(other for other in threat.levels if other <= level) if searched else (level,)
        check = f"return under {threat.name} at {levels.amount(threat.about, level)}"
        return self._cell(check, threat.name, grid, self._figures((threat.name, level)), searched)

    def _worst_case(self, threat: FacedThreat, eps: float) -> Cell:
        """The cell of the worst case, over the attacks and eps that both sides faced."""
        old = self.old
        new = self.new
        seeds = self.seeds((threat.name, eps))
        grid = tuple(size for size in threat.levels if size <= eps)
        faced = [adversary for adversary in threat.adversaries if adversary.text in old.record.played]
        kinds = {_kind(adversary.text) for adversary in faced}
        attacks = [row for row in new.record.played if _kind(row) in kinds]
        old_keys = [UNHARMED, *((attack, size) for size in grid for attack in old.record.played)]
        new_keys = [UNHARMED, *((attack, size) for size in grid for attack in attacks)]

        # One definition of the worst case serves both sides, although an old baseline may not know which applies.
        known = {old.record.deterministic, new.record.deterministic}
        per_seed = True in known and False not in known
        on_old_grid = new.record.model_copy(update={"eps": old.record.eps})
        added = [BREAKING] if old.record.added_eps == new.record.added_eps else []
        old_returns = old.run.combined(old.record, eps, [*old.record.played, *added], seeds, per_seed)
        new_returns = new.run.combined(on_old_grid, eps, [*attacks, *added], seeds, per_seed)
        before = old.run.worst_attack(old.record, eps, (), seeds)
        after = new.run.worst_attack(new.record, eps, attacks, seeds)
        searched = any(adversary.attack == SEARCH for adversary in faced)
        others = [row for row in attacks if RowName.parse(row).attack != SEARCH]
        unsearched = None
        if searched and others:
            unsearched = np.array(new.run.combined(on_old_grid, eps, others, seeds, per_seed))
        old_failures = old.failures(old_keys, seeds, self._judge, per_seed)
        new_failures = new.failures(new_keys, seeds, self._judge, per_seed)
        figures = Row(np.array(old_returns), np.array(new_returns)), Row(old_failures, new_failures)
        return replace(
            self._cell(f"worst-case return at eps {eps:.4g}", threat.name, grid, figures, searched),
            rows=[] if per_seed else [self._row(key, seeds) for key in new_keys],
            detail=f"strongest attack {after}" + ("" if before == after else f", was {before}"),
            unsearched=unsearched,
        )

    def _row(self, key: Key, seeds: range) -> Row:
        """The new agent's returns under an attack, beside the baseline's under the same preparation if it met that."""
        attack, eps = key
        row = RowName.parse(attack)
        counterpart = row.lent_by(None).text
        if row.lender is None and row.lent_by(NEW).text in self.old.record.played:
            counterpart = row.lent_by(NEW).text
        return Row(self.old.returns((counterpart, eps), seeds), self.new.returns(key, seeds))


def _kind(row: str) -> tuple[str, bool]:
    """The attack of a row, whomever it was prepared for."""
    adversary = RowName.parse(row)
    return adversary.attack, adversary.included


def _weights(record: AgentRecord) -> tuple[object, ...]:
    """The weights, any smoothing, and how they are put together: by a user's own module, or by the stored layers."""
    return record.weights_sha256, record.smoothing, record.structure or record.stored
