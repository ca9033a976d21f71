"""One attack or fault, played at any level and on any seeds. Tolerances and explanations are made of such plays."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Protocol, Self

import numpy as np

from robench.attacks import Search
from robench.reporting import levels
from robench.runner import attacking, faulting, playing, preparing, searching
from robench.runner.execution.jobs import Chain, together
from robench.runner.faulting import Level
from robench.runner.plan import Plan
from robench.runner.playing import Played
from robench.specs.faults import FaultRecord
from robench.storage.records import CLEAN, COMBINED, SEARCH, EpisodeRow, worst_cells
from robench.storage.witnesses import Witness


class Probe(Protocol):
    plan: Plan
    name: str
    fault: FaultRecord  # its usual levels, its unit, and whether it is searched

    def play(self, level: float, seeds: range, enough: float = -np.inf) -> Chain[list[EpisodeRow]]:
        """Play each seed. What was found at lower levels is used, and a search may stop at a mean of `enough`."""

    def episodes(self, level: float, seeds: range) -> list[Witness]:
        """The witnesses of those that `play` gave, unless they are too large to keep."""


def clean_episodes(plan: Plan, seeds: range) -> Chain[list[EpisodeRow]]:
    played = yield from playing.play_cells(plan.moved((), seeds), CLEAN, None, {})
    return played.rows


class FaultProbe:
    def __init__(self, plan: Plan, name: str, fault: FaultRecord | None = None) -> None:
        self.plan, self.name, self.fault = plan, name, fault or plan.threat.faults[name]
        self._played: dict[range, dict[float, Level]] = {}

    def play(self, level: float, seeds: range, enough: float = -np.inf) -> Chain[list[EpisodeRow]]:
        known = self._played.setdefault(seeds, {})
        lower = known.get(max((other for other in known if other < level), default=0.0))
        done = yield from faulting.play_fault(self.plan.moved((), seeds), self.name, self.fault.at((level,)), lower)
        (known[level],) = done.levels
        return known[level].rows(self.plan, self.name)

    def episodes(self, level: float, seeds: range) -> list[Witness]:
        played = self._played[seeds][level]
        return [witness for batch in range(len(played.jobs)) for witness in played.witnesses(batch)]

    def limited(self, kind: str, affected: Sequence[bool], places: Sequence[int]) -> Self:
        """With its `affected` parts kept to these places of the sensors or the motors."""
        parts = []
        for part, changes in zip(self.fault.parts, affected, strict=True):
            own = getattr(part, kind)
            kept = tuple(place for place in places if own is None or place in own)
            parts.append(part.model_copy(update={kind: kept}) if changes else part)
        return type(self)(self.plan, self.name, self.fault.model_copy(update={"parts": tuple(parts)}))


class AttackProbe:
    """The worst case over all of the plan's attacks. They are prepared once, for the plan's own grid."""

    def __init__(self, plan: Plan, name: str) -> None:
        self.plan, self.name = plan, name
        self._searches = SEARCH in plan.playable
        self._others = [
            own for own in plan.playable if own in plan.attacks and not issubclass(plan.attacks[own], Search)
        ]
        self._known: dict[range, Played] = {}
        unplayable = plan.not_applicable.get(name) or (None if plan.playable else "no attack applies")
        words = levels.of_attack(name, plan.workspace.settings.unit)
        changes = {"levels": plan.threat.eps, "searched": self._searches, "why_not_applicable": unplayable}
        self.fault = words.model_copy(update=changes)

    def play(self, level: float, seeds: range, enough: float = -np.inf) -> Chain[list[EpisodeRow]]:
        unprepared = [name for name in self._others if name not in self.plan.prepared]
        found = yield from together([preparing.prepare(self.plan, self.plan.attacks[name]) for name in unprepared])
        prepared = {**self.plan.prepared, **{name: own.tensors for name, own in zip(unprepared, found, strict=True)}}
        self.plan = replace(self.plan, prepared=prepared)
        plan = self.plan.moved((level,), seeds)
        names = self._others if seeds in self._known else [CLEAN, *self._others]
        attacked = yield from together([attacking.play_attack(plan, name) for name in names])
        self._known[seeds] = self._known.get(seeds, Played()) + attacking.joined(attacked)
        if self._searches and fmean(row.total_reward for row in self._rows(level, seeds)) > enough:
            guides = {name: prepared[name] for name in attacking.GUIDING if name in prepared}
            searched = yield from searching.search(plan, SEARCH, self._known[seeds], guides)
            self._known[seeds] += searched.played
        return self._rows(level, seeds)

    def _worst(self, level: float, seeds: range) -> list[int]:
        """For each seed, the place of its episode among the known ones."""
        known = self._known[seeds]
        places = {(row.attack, row.eps, row.seed): index for index, row in enumerate(known.rows)}
        if self.name not in (SEARCH, COMBINED):
            return [places[self.name, level, seed] for seed in seeds]
        cells = {(attack, eps) for attack, eps, _ in places}
        returns = {cell: [known.rows[places[*cell, seed]].total_reward for seed in seeds] for cell in cells}
        chosen = worst_cells(returns, level, self.plan.deterministic and not known.drew)
        return [places[*cell, seed] for cell, seed in zip(chosen, seeds, strict=True)]

    def _rows(self, level: float, seeds: range) -> list[EpisodeRow]:
        return [self._known[seeds].rows[place] for place in self._worst(level, seeds)]

    def episodes(self, level: float, seeds: range) -> list[Witness]:
        shape, found = self.plan.agent.policy.observation_shape, []
        for seed, place in zip(seeds, self._worst(level, seeds), strict=True):
            track = self._known[seeds].tracks[place].load()
            found.append(Witness(track.shown(shape), track.actions, track.total, seed, level, np.zeros(0)))
        return found

    def limited(self, places: Sequence[int]) -> Self:
        """With the threat kept to these inputs."""
        scale = self.plan.threat.scale
        state = np.isin(np.arange(self.plan.inputs), places) * np.array(scale.state)
        threat = self.plan.threat.model_copy(
            update={"scale": scale.model_copy(update={"state": tuple(state.tolist())})}
        )
        return type(self)(replace(self.plan, threat=threat), self.name)
