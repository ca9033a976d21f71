"""Playing a battery: each adversary is prepared, and then evaluated after those that it starts from.

Several chains may ask for the same adversary. They then share its jobs, each of which is done once.
"""

from collections.abc import Sequence
from dataclasses import replace

from robench.nn import weights
from robench.runner.cells import Adversary, Cell, Preparation
from robench.runner.episodes import Episodes
from robench.runner.evaluation import evaluate
from robench.runner.execution.jobs import Chain, together
from robench.runner.line_up import Battery, batteries_of
from robench.runner.plan import Plan
from robench.runner.preparation import prepare
from robench.specs.faced import BASELINE, RowName
from robench.storage.records import CLEAN


def play_clean(plan: Plan, seeds: range) -> Chain[Episodes]:
    nobody = Adversary(RowName(CLEAN), None, plan.target.budget)
    return (yield from evaluate(plan, [Cell(plan.target.threat, 0.0, nobody, seeds)]))


def play_plan(plan: Plan) -> Chain[Episodes]:
    """Play the clean episodes, and every adversary of every threat."""
    chains = [play_adversary(plan, battery, each) for battery in batteries_of(plan) for each in battery.playable]
    return sum((yield from together([play_clean(plan, plan.seeds), *chains])), Episodes())


def play_adversaries(plan: Plan, battery: Battery, adversaries: Sequence[Adversary]) -> Chain[Episodes]:
    """Play the clean episodes, and those of some adversaries of one battery."""
    episodes = yield from play_clean(plan, plan.seeds)
    for adversary in adversaries:
        episodes += yield from play_adversary(plan, battery, adversary)
    return episodes


def play_adversary(plan: Plan, battery: Battery, adversary: Adversary) -> Chain[Episodes]:
    """Play one adversary at each level, and again as it was prepared for the baseline, where that differs."""
    adversary = yield from prepare(plan, adversary)
    if adversary.searches:
        return (yield from _play_search(plan, battery, adversary))
    episodes = yield from evaluate(plan, battery.cells(adversary, plan.seeds))
    if adversary.lent and weights.fingerprint(adversary.lent) != weights.fingerprint(adversary.tensors):
        episodes += yield from evaluate(plan, battery.cells(_as_lent(adversary), plan.seeds))
    return episodes


def _play_search(plan: Plan, battery: Battery, search: Adversary) -> Chain[Episodes]:
    known = yield from play_adversaries(plan, battery, search.starts)
    rival = Episodes() if plan.rival is None else (yield from play_plan(plan.rival))
    lent = {played.cell.adversary.row.lent_by(None) for played in known if played.cell.adversary.row.lender}
    if not lent:
        return (yield from evaluate(plan, battery.cells(search, plan.seeds), known, rival))

    # The first search finds the same as in a run. What it finds depends much on the preparations that it starts from,
    # so a second starts from the borrowed ones. Only that one follows the rival.
    own = known.where(lambda played: not played.cell.adversary.row.lender)
    episodes = yield from evaluate(plan, battery.cells(search, plan.seeds), own)
    if episodes.repeatable:
        borrowed = known.where(lambda played: played.cell.adversary.row not in lent)
        episodes += yield from evaluate(plan, battery.cells(_as_lent(search), plan.seeds), borrowed, rival)
    return episodes


def _as_lent(adversary: Adversary) -> Adversary:
    """Put what was prepared for the baseline in the place of the adversary's own, and of its guides'."""
    preparation = Preparation(adversary.lent or adversary.tensors)
    guides = tuple(map(_as_lent, adversary.guides))
    return replace(adversary, row=adversary.row.lent_by(BASELINE), preparation=preparation, guides=guides)
