"""All the episodes of one attack: its preparation, its own play, and its play as it was prepared for another agent.

Several chains may ask for the same attack. They then share its jobs, each of which is done once.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from robench.attacks import Search
from robench.nn import weights
from robench.runner import playing, preparing, searching
from robench.runner.execution.jobs import Chain
from robench.runner.plan import Plan
from robench.runner.playing import Played
from robench.runner.preparing import Preparation
from robench.specs.manifest import Convergence
from robench.storage.records import BORROWED, CLEAN, INCLUDED

GUIDING = ("director", "sarsa")  # the attacks whose preparations the search uses


@dataclass(frozen=True)
class Attacked:
    played: Played
    preparation: Preparation
    costs: dict[str, int]  # simulator steps, by stage
    convergence: tuple[Convergence, ...] = ()
    repeatable: bool = True  # False if the search found that the task does not repeat its episodes


def play_attack(plan: Plan, name: str) -> Chain[Attacked]:
    """`name` is CLEAN, or one of the plan's `all_attacks`."""
    if name == CLEAN:
        return Attacked((yield from playing.play_cells(plan, CLEAN, None, {})), Preparation({}, ()), {})
    owner, own_name = plan.owner_of(name)
    if issubclass(kind := owner.all_attacks[own_name], Search):
        return (yield from _search(owner, name))
    if own_name in owner.prepared:
        preparation = Preparation(owner.prepared[own_name], ())
    else:
        preparation = yield from preparing.prepare(owner, kind)
    played = yield from playing.play_cells(owner, name, kind, preparation.tensors)
    prefix = INCLUDED if owner is not plan else ""
    costs = {prefix + stage: steps for stage, steps in preparation.costs.items()} | _episode_costs(name, played)
    lent = owner.borrowed.get(own_name)
    if lent and weights.fingerprint(lent) != weights.fingerprint(preparation.tensors):
        played += yield from playing.play_cells(owner, f"{name}{BORROWED}{plan.lender}", kind, lent)
    return Attacked(played, preparation, costs)


def play_all(plan: Plan, names: Iterable[str] | None = None) -> Chain[dict[str, Attacked]]:
    """The clean episodes and those of `names`, by default every attack that applies, one after the other."""
    results = {}
    for name in (CLEAN, *(plan.playable if names is None else names)):
        results[name] = yield from play_attack(plan, name)
    return results


def joined(results: Iterable[Attacked]) -> Played:
    return sum((result.played for result in results), Played())


def _episode_costs(name: str, played: Played) -> dict[str, int]:
    return {f"{name} episodes": played.simulated} if played.simulated else {}


def _search(plan: Plan, name: str) -> Chain[Attacked]:
    """It comes after all else, an included budget's search too."""
    earlier = [n for n in plan.playable if n.startswith(INCLUDED) or not issubclass(plan.all_attacks[n], Search)]
    before = yield from play_all(plan, earlier)
    prepared = {attack: before[attack].preparation.tensors for attack in GUIDING if attack in before}
    known = joined(before.values())
    borrows = any(BORROWED in row.attack for row in known.rows)
    rival = None if plan.rival is None else joined((yield from play_all(plan.rival)).values())
    # A plan that borrows searches twice, and only the second search follows the rival.
    played, convergence, repeatable = yield from searching.search(
        plan, name, known, prepared, None if borrows else rival
    )
    costs = _episode_costs(name, played)
    if repeatable and borrows:
        # What it finds depends much on the preparations that it starts from, so it is borrowed along with them.
        guides = {attack: plan.borrowed.get(attack, own) for attack, own in prepared.items()}
        again = (yield from searching.search(plan, name, _as_the_lenders(known), guides, rival)).played
        played += replace(again, rows=[row._replace(attack=f"{name}{BORROWED}{plan.lender}") for row in again.rows])
    return Attacked(played, Preparation({}, ()), costs, convergence, repeatable)


def _as_the_lenders(played: Played) -> Played:
    """The episodes with each borrowed attack in the place of the agent's own, and under its name."""
    replaced = {row.attack.partition(BORROWED)[0] for row in played.rows if BORROWED in row.attack}
    kept = [index for index, row in enumerate(played.rows) if row.attack not in replaced]
    rows = [played.rows[index]._replace(attack=played.rows[index].attack.partition(BORROWED)[0]) for index in kept]
    return replace(played, rows=rows, tracks=[played.tracks[index] for index in kept])
