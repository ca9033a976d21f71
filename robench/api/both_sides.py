"""Playing a baseline's agent and its successor again, wherever the gate asks for more episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from robench import runner
from robench.attacks import Search
from robench.gate.more_seeds import Played
from robench.gate.pairs import FROM_NEW
from robench.nn import weights
from robench.runner import Plan
from robench.storage.records import BORROWED, INCLUDED, EpisodeRow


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
        lent = {
            name
            for name, tensors in self.new.prepared.items()
            if weights.fingerprint(tensors) != weights.fingerprint(self.old.prepared.get(name, {}))
        }
        if not lent:
            return replayed
        plan = replace(self.old, prepared=self.new.prepared)
        searches = {name for name, kind in plan.attacks.items() if issubclass(kind, Search)} if thorough else set()
        if not searches:  # which would need the episodes of all other attacks
            needed = {name.removeprefix(INCLUDED) for name in lent}
            plan = replace(plan, attacks={name: kind for name, kind in plan.attacks.items() if name in needed})
        (played,) = runner.play_episodes([plan])
        rows = [row._replace(attack=row.attack + FROM_NEW) for row in played if row.attack in lent | searches]
        self.on_first_seeds += rows
        return [*replayed, *rows]

    def play(self, eps: Sequence[float], seeds: range) -> Played:
        old = replace(self.old, borrowed=self.new.prepared, lender=FROM_NEW.removeprefix(BORROWED))
        new = replace(self.new, borrowed=self.old.prepared)
        played = Played(*runner.play_episodes([_moved(plan, eps, seeds) for plan in (old, new)]))
        self.on_more_seeds += [("baseline", *row) for row in played.old] + [("new", *row) for row in played.new]
        return played


def _moved(plan: Plan, eps: Sequence[float], seeds: range) -> Plan:
    """The same plan on other seeds, and on some of its eps."""
    settings, threat = plan.workspace.settings, plan.threat
    budget = settings.budget.model_copy(update={"episodes": len(seeds)})
    return replace(
        plan,
        threat=threat.model_copy(update={"eps": tuple(eps), "prepared_eps": threat.prepared_eps or threat.eps}),
        workspace=replace(plan.workspace, settings=settings.model_copy(update={"seed": seeds.start, "budget": budget})),
    )
