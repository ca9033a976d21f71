"""The eps that a run adds to its grid, to find where an agent breaks.

Each added eps is played by the strongest attack of the grid, and then by the search. Both stop once the agent is shown
to break, so only an eps at which it holds costs a whole search.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from robench.errors import RobenchError
from robench.progress import warn
from robench.reporting import shares
from robench.reporting.breaking import KEEP, bracket
from robench.reporting.trials import has_something_to_keep
from robench.runner import Adversary, Cell, Episodes, Plan, evaluate
from robench.runner.batteries import play_adversaries
from robench.runner.episodes import Played
from robench.runner.execution.jobs import Chain
from robench.runner.line_up import Battery
from robench.runner.random_policy import random_level
from robench.specs.faced import RowName
from robench.storage.records import BREAKING, CLEAN, SEARCH

PRECISION = 1.5  # the eps that holds and the eps that breaks are at most this factor apart
STEP_DOWN = 2.2  # so that one more eps halves the last step to within `PRECISION`, rounding included
STEPS_OF_A_SIZE = 4  # the steps down grow after each so many
MOST_STEPS_DOWN = 8
HIGHEST_MULTIPLE = 4  # of the grid's largest eps
USUAL_LEVELS = 3  # for the estimate of the time left, the whole searches that the added eps cost together


def can_be_found(battery: Battery) -> bool:
    return any(adversary.row == RowName(SEARCH) for adversary in battery.playable)


def next_eps(held: float, broken: float | None, grid: Sequence[float], added: int) -> float | None:
    """Choose the next eps, from the largest that has held and the smallest that has broken. None ends the work.

    The steps down are small, since each fall guides the search at the next lower eps.
    """
    if broken is None:
        return 2 * held if held < HIGHEST_MULTIPLE * max(grid) else None
    if held == 0:
        factor = STEP_DOWN ** (1 + added // STEPS_OF_A_SIZE)
        return _rounded_up(broken / factor) if added < MOST_STEPS_DOWN else None
    if broken <= PRECISION * held * (1 + 1e-9):
        return None
    return float(f"{math.sqrt(held * broken):.3g}")


def _rounded_up(eps: float) -> float:
    """Round to two digits that are no smaller."""
    unit = 10.0 ** (math.floor(math.log10(eps)) - 1)
    return float(f"{math.ceil(eps / unit - 1e-9) * unit:.2g}")


def play_added_eps(plan: Plan, battery: Battery) -> Chain[Episodes]:
    """Give the worst episodes at each added eps, as the row `BREAKING`."""
    known = yield from play_adversaries(plan, battery, battery.playable)
    random = yield from random_level(plan)
    clean = known.of_cell(CLEAN, 0.0)
    if not known.repeatable or not has_something_to_keep(Episodes((clean,)).rows(plan.subject), random):
        return Episodes()
    least = fmean(shares.least_returns(clean.returns, random, KEEP))
    grid = battery.faced.levels
    added: list[Played] = []
    while True:
        means = {eps: _worst_case(plan, known, eps).mean for eps in (*grid, *(each.cell.level for each in added))}
        held, broken = bracket(means, least)
        if (eps := next_eps(held, broken, grid, len(added))) is None:
            break
        try:
            added.append((yield from _play(plan, battery, known, eps, broken, least)))
        except RobenchError as error:  # such as a simulation that becomes unstable far above the grid
            warn(f"{plan.agent.origin}: its breaking eps is known less closely, since eps {eps:g} failed ({error})")
            break
        known += Episodes((added[-1],))
    return Episodes(tuple(sorted(added, key=lambda played: played.cell.level)))


def _play(
    plan: Plan, battery: Battery, known: Episodes, eps: float, broken: float | None, least: float
) -> Chain[Played]:
    """Attack at `eps` until the mean return is below `least`, or the search has used its steps."""
    spent = Episodes()
    if attack := _strongest_attack(known, eps, battery.faced.levels):
        spent += yield from evaluate(plan, [Cell(battery.threat, eps, attack, plan.seeds)])
    if _worst_case(plan, known + spent, eps).mean >= least:
        search = known.of_row(SEARCH).played[0].cell.adversary
        above = None if broken is None else _worst_case(plan, known, broken)
        cell = Cell(battery.threat, eps, search, plan.seeds, enough=least)
        spent += yield from evaluate(plan, [cell], known + spent, above=above)
    return replace(_worst_case(plan, known + spent, eps), simulated=sum(played.simulated for played in spent))


def _strongest_attack(known: Episodes, eps: float, grid: Sequence[float]) -> Adversary | None:
    """Find the attack, other than the search, that does most harm at the grid's nearest eps."""
    nearest = min(grid, key=lambda own: abs(math.log(own / eps)))
    cells = [played for played in known if played.cell.level == nearest and not played.cell.adversary.searches]
    return min(cells, key=lambda played: played.mean).cell.adversary if cells else None


def _worst_case(plan: Plan, known: Episodes, eps: float) -> Played:
    """Gather the worst case at `eps` into one cell."""
    per_seed = plan.deterministic and not known.drew and known.repeatable
    cell = Cell(plan.target.threat, eps, Adversary(RowName(BREAKING), None, plan.target.budget), plan.seeds)
    return Played(cell, known.in_table_order().worst_case(eps, per_seed), known.drew, repeatable=known.repeatable)
