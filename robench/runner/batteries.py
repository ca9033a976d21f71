"""Playing a battery: each adversary is prepared, and then evaluated after those that it starts from.

Several chains may ask for the same adversary. They then share its jobs, each of which is done once.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from robench.certificates.maps import MapFiles
from robench.errors import RobenchError
from robench.nn import weights
from robench.policies import DiscretePolicy
from robench.runner.bracket import certify_returns
from robench.runner.cells import Adversary, Preparation
from robench.runner.certification import ReturnCertificates, certify_actions
from robench.runner.episodes import Episodes
from robench.runner.evaluation import evaluate, play_clean
from robench.runner.execution.jobs import Chain, together
from robench.runner.line_up import Battery, batteries_of
from robench.runner.plan import Plan
from robench.runner.preparation import prepare
from robench.specs.faced import BASELINE
from robench.threats.faults import Faults
from robench.threats.faults.chosen import Error
from robench.threats.faults.drift import Drift, is_slower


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
    known += yield from _of_slower_errors(plan, battery)
    rival = Episodes() if plan.rival is None else (yield from play_plan(plan.rival))
    lent = {played.cell.adversary.row.lent_by(None) for played in known if played.cell.adversary.row.lender}
    own = known.where(lambda played: not played.cell.adversary.row.lender)
    mapped = {} if rival and not lent else (yield from _maps(plan, battery, search, own))
    if not lent:
        return (yield from evaluate(plan, battery.cells(search, plan.seeds), known, rival, mapped))

    # The first search finds the same as in a run. What it finds depends much on the preparations that it starts from,
    # so a second starts from the borrowed ones. Only that one follows the rival.
    episodes = yield from evaluate(plan, battery.cells(search, plan.seeds), own, mapped=mapped)
    if episodes.repeatable:
        borrowed = known.where(lambda played: played.cell.adversary.row not in lent)
        episodes += yield from evaluate(plan, battery.cells(_as_lent(search), plan.seeds), borrowed, rival)
    return episodes


def _of_slower_errors(plan: Plan, battery: Battery) -> Chain[Episodes]:
    """Give the episodes of the plan's slower sensor errors as the battery's own, since it may make them too."""
    threat = battery.threat
    if not isinstance(threat, Faults) or threat.installed[0].kind not in (Drift, Error):
        return Episodes()
    chains = []
    for other in batteries_of(plan):
        if isinstance(other.threat, Faults) and is_slower(other.threat, threat):
            chains += [play_adversary(plan, other, adversary) for adversary in other.playable]
    slower = sum((yield from together(chains)), Episodes())
    return Episodes(tuple(replace(played, cell=replace(played.cell, threat=threat)) for played in slower))


def has_certified_return(plan: Plan) -> bool:
    return bool(plan.workspace.settings.bounds) and isinstance(plan.agent.policy, DiscretePolicy)


def certify_against_attacks(plan: Plan) -> Chain[ReturnCertificates]:
    """Certify the return after the attacks that the search starts from, so that the two share these jobs."""
    known = Episodes()
    for battery in (battery for battery in batteries_of(plan) if battery.faced.combined):
        searches = [each for each in battery.playable if each.searches and not each.row.included]
        with suppress(RobenchError):  # an attack that fails only leaves more to search
            known = yield from play_adversaries(plan, battery, searches[0].starts if searches else battery.playable)
    own = known.where(lambda played: not played.cell.adversary.row.lender)
    certificates, _ = yield from certify_returns(plan, plan.target.budget, own)
    return certificates


def _maps(plan: Plan, battery: Battery, search: Adversary, known: Episodes) -> Chain[MapFiles]:
    """Give what the certified return has explored. Where the bounds are in doubt, the search must not trust them."""
    if battery.faced.combined and has_certified_return(plan) and plan.deterministic:
        with suppress(RobenchError):  # the certificates report their own errors
            if not (yield from certify_actions(plan, plan.threat.eps)).falsified:
                _, mapped = yield from certify_returns(plan, search.budget, known)
                return mapped
    return {}


def _as_lent(adversary: Adversary) -> Adversary:
    """Put what was prepared for the baseline in the place of the adversary's own, and of its guides'."""
    preparation = Preparation(adversary.lent or adversary.tensors)
    guides = tuple(map(_as_lent, adversary.guides))
    return replace(adversary, row=adversary.row.lent_by(BASELINE), preparation=preparation, guides=guides)
