"""Playing a baseline's agent and its successor again, wherever the gate asks for more episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from robench import runner
from robench.attacks import Search
from robench.gate.more_seeds import Played
from robench.gate.pairs import FROM_NEW
from robench.nn import weights
from robench.runner import Plan
from robench.specs.faults import FaultRecord
from robench.storage.records import INCLUDED, EpisodeRow


@dataclass
class BothSides:
    """Each plan holds its own agent's `prepared` attacks, so nothing is prepared anew. The episodes are kept."""

    old: Plan
    new: Plan
    stale: bool = False  # whether the baseline's episodes come from another robench, whose attacks may be weaker
    on_first_seeds: list[EpisodeRow] = field(default_factory=list)
    on_more_seeds: list[tuple[object, ...]] = field(default_factory=list)

    def replay(self) -> Sequence[EpisodeRow]:
        """The baseline's own episodes, played again with today's software."""
        (rows,) = runner.play_episodes([self.old])
        self.on_first_seeds += rows
        self.stale = False
        return rows

    def cross(self, thorough: bool) -> Sequence[EpisodeRow]:
        replayed = self.replay() if self.stale and thorough else []
        if self.old.threat.faults:  # each agent's adversary is its own
            return replayed
        rows = _under_the_new_attacks(self.old, replace(self.new, borrowed=self.old.prepared), searching=thorough)
        self.on_first_seeds += rows
        return [*replayed, *rows]

    def play(self, eps: Sequence[float], seeds: range) -> Played:
        old, new = (_with_faults(plan.moved(eps, seeds), {}) for plan in (self.old, self.new))
        new = replace(new, borrowed=old.prepared, rival=_as_rival(old, new))
        own, new_rows = runner.play_episodes([old, new])
        played = Played([*own, *(_under_the_new_attacks(old, new, searching=True) if eps else ())], new_rows)
        return self._noted(played)

    def play_fault(self, name: str, levels: Sequence[float], seeds: range) -> Played:
        faults = {name: self.old.threat.faults[name].at(tuple(levels))}
        plans = [_with_faults(plan.moved((), seeds), faults) for plan in (self.old, self.new)]
        return self._noted(Played(*runner.play_episodes(plans)))

    def _noted(self, played: Played) -> Played:
        self.on_more_seeds += [("baseline", *row) for row in played.old] + [("new", *row) for row in played.new]
        return played


def _with_faults(plan: Plan, faults: dict[str, FaultRecord]) -> Plan:
    return replace(plan, threat=plan.threat.model_copy(update={"faults": faults}))


def _as_rival(plan: Plan, other: Plan) -> Plan | None:
    """`plan`, if the other agent can be led into its episodes."""
    return plan if plan.agent.card.task == other.agent.card.task else None


def _under_the_new_attacks(old: Plan, new: Plan, searching: bool) -> list[EpisodeRow]:
    """The old agent's episodes under what was prepared for the new one, and led into the new one's worst episodes."""
    names = {
        name
        for name, tensors in new.prepared.items()
        if weights.fingerprint(tensors) != weights.fingerprint(old.prepared.get(name, {}))
    }
    if searching and (names or old.identity != new.identity):
        names |= {name for name in old.playable if issubclass(old.all_attacks[name], Search)}
    if not names:
        return []
    plan = replace(old, prepared=new.prepared, rival=_as_rival(new, old))
    if not searching or (plan.rival and plan.deterministic):  # a search that explores starts from all other attacks
        needed = {name.removeprefix(INCLUDED) for name in names}
        plan = replace(plan, attacks={name: kind for name, kind in plan.attacks.items() if name in needed})
    (played,) = runner.play_episodes([plan])
    return [row._replace(attack=row.attack + FROM_NEW) for row in played if row.attack in names]
