"""A baseline's agent beside its successor, and the cells in which their returns are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

from robench.gate.rules import Cell, Row
from robench.gate.verdict import Check
from robench.reporting import levels
from robench.specs.manifest import AgentRecord
from robench.storage.records import BORROWED, CLEAN, INCLUDED, SEARCH, EpisodeRow, Run

FROM_BASELINE, FROM_NEW = f"{BORROWED}baseline", f"{BORROWED}new"  # whom a borrowed attack was prepared for


@dataclass(frozen=True)
class Side:
    """One agent, and the run that holds its episodes."""

    run: Run
    record: AgentRecord

    def with_episodes(self, rows: Sequence[EpisodeRow]) -> "Side":
        """With these episodes too. They replace any of the same attack, eps and seed."""
        own = (row for row in self.run.episodes if (row.env, row.agent) == self.record.key)
        episodes = {(row.attack, row.eps, row.seed): row for row in [*own, *rows]}
        attacks = dict.fromkeys([*self.record.attacks, *(row.attack for row in rows if row.attack != CLEAN)])
        record = self.record.model_copy(update={"attacks": tuple(attacks)})
        return Side(replace(self.run, episodes=list(episodes.values())), record)


@dataclass(frozen=True)
class Pair:
    """`seed_counts` gives, by fault and eps, how many seeds both sides have played, once it has grown."""

    old: Side
    new: Side
    same_simulator: bool = True
    seed_counts: dict[tuple[str, float], int] = field(default_factory=dict)

    @property
    def eps(self) -> tuple[float, ...]:
        """The eps of each cell, with 0 for the clean return."""
        return (0.0, *self.old.record.eps) if self.old.record.played else (0.0,)

    def seeds(self, eps: float, fault: str = "") -> range:
        first = self.old.run.manifest.protocol.seeds
        return range(first.start, first.start + self.seed_counts.get((fault, eps), len(first)))

    @property
    def per_seed(self) -> bool:
        """One definition of the worst case serves both sides, although an old baseline may not know which applies."""
        known = {self.old.record.deterministic, self.new.record.deterministic}
        return True in known and False not in known

    @cached_property
    def cells(self) -> list[Cell]:
        faults = [self._fault(*cell) for cell in self.old.record.cells] if self.old.record.faults else []
        return [*(self._worst_case(eps) if eps else self._clean() for eps in self.eps), *faults]

    def _fault(self, name: str, level: float) -> Cell:
        seeds, clean = self.seeds(level, name), self._clean()
        return clean._replace(
            check=f"return under {name} at {levels.amount(self.old.record.faults[name], level)}",
            old=self.old.run.returns(self.old.record, name, level, seeds),
            new=self.new.run.returns(self.new.record, name, level, seeds),
            kind=Check.WORST_CASE,
            eps=level,
            clean_mean=fmean(clean.old),
            fault=name,
        )

    def _clean(self) -> Cell:
        old, new, row = self.old.record, self.new.record, self._row(CLEAN, 0.0, self.seeds(0.0))
        return Cell(
            old.label,
            "clean return",
            row.old,
            row.new,
            trainings=bool(old.train_seeds),
            same_weights=(old.weights_sha256, old.structure) == (new.weights_sha256, new.structure),
            same_simulator=self.same_simulator,
        )

    def _worst_case(self, eps: float) -> Cell:
        """Over the attacks and eps that both sides faced."""
        old, new, seeds = self.old, self.new, self.seeds(eps)
        faced = {attack.partition(BORROWED)[0] for attack in old.record.played}
        attacks = [attack for attack in new.record.played if attack.partition(BORROWED)[0] in faced]
        on_old_grid = new.record.model_copy(update={"eps": old.record.eps})
        clean = self._row(CLEAN, 0.0, seeds)
        rows = [self._row(attack, size, seeds) for size in old.record.eps if size <= eps for attack in attacks]
        before, after = (
            old.run.worst_attack(old.record, eps, (), seeds),
            new.run.worst_attack(new.record, eps, attacks, seeds),
        )
        return self._clean()._replace(
            check=f"worst-case return at eps {eps:.4g}",
            old=old.run.combined(old.record, eps, (), seeds, self.per_seed),
            new=new.run.combined(on_old_grid, eps, attacks, seeds, self.per_seed),
            detail=f"strongest attack {after}" + ("" if before == after else f", was {before}"),
            kind=Check.WORST_CASE,
            eps=eps,
            rows=[clean, *rows],
            per_seed=self.per_seed,
            clean_mean=fmean(clean.old),
        )

    def _row(self, attack: str, eps: float, seeds: range) -> Row:
        """The new agent's returns under `attack`, beside the baseline's under the same preparation if it met that."""
        old, new = self.old, self.new
        name = attack.partition(BORROWED)[0]
        if attack == name + FROM_BASELINE:
            counterpart, alike = name, True
        elif name + FROM_NEW in old.record.played:
            counterpart, alike = name + FROM_NEW, True
        elif name.removeprefix(INCLUDED) == SEARCH:  # it starts from the other attacks
            counterpart, alike = name, old.record.prepared == new.record.prepared
        else:
            counterpart, alike = name, old.record.prepared.get(name) == new.record.prepared.get(name)
        before = old.run.returns(old.record, counterpart, eps, seeds)
        return Row(attack, eps, before, new.run.returns(new.record, attack, eps, seeds), alike)
