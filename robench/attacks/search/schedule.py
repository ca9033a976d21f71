"""How a search spends its steps on sweeps. The seeds of a batch share the steps, and whatever any of them finds.

Where the agent can be made to fall, it looks for the earliest fall. Where the agent only slows down, a value function
leads all seeds. Short episodes are then refined with wide sweeps.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from statistics import fmean
from typing import NamedTuple

from robench.attacks.search import guidance, polish
from robench.attacks.search.branches import Lead
from robench.attacks.search.falls import Falls
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.sweep import Keep, Style
from robench.storage.tracks import Track

DESCEND = Style(keep=(Keep.LOW_VALUE,), leads={Lead.NOTHING: 0.2, Lead.DIRECTOR: 1}, surviving=0.5, tapers=True)
REFINE = Style(
    keep=(Keep.EXACT, Keep.LOW_VALUE, Keep.LOW_TOTAL, Keep.EXTREME, Keep.FAR_APART),
    leads={Lead.NOTHING: 1, Lead.OWN_WORST: 1, Lead.RANDOM_POINT: 0.3, Lead.DIRECTOR: 0.5},
    partial_pushes=0.15,
)

LEAST_WIDTH, REFINING_WIDTH, MAX_WIDTH = 2, 24, 256
IDLE_SWEEPS, NO_GAIN = 2, 1e-3  # a seed is done after this many sweeps that gain less than this share
FITTING = 0.45  # the share of the steps that learns a value function where none is given
LEAST_FITTING_STEPS = 8000
DESCENDING = 0.7  # the share that goes down the value function, whatever came before
LITTLE_LEFT, LEAST_EFFORT = 0.15, 0.3  # an agent that keeps less of its return gets fewer steps, down to this share


class Progress(NamedTuple):
    late_gain: float  # how far the mean worst return fell in the second half of the steps
    settled: bool  # whether the search stopped because nothing paid any more, and not for want of steps


def effort(known: Sequence[Track], clean: Sequence[Track]) -> float:
    """The share of the budget that is worth spending, which is less where little return is left to take."""
    kept, whole = fmean(track.total for track in known), fmean(track.total for track in clean)
    return min(1.0, max(LEAST_EFFORT, kept / whole / LITTLE_LEFT)) if whole > 0 else 1.0


def spend(ledger: Ledger, clean: Sequence[Track]) -> Progress:
    """Lower the worst episodes of the ledger's context, given some clean ones."""
    falls, settled = Falls(ledger, clean), True
    loses_by_going_on = ledger.lowest.total < 0 < clean[0].total  # then a fall would only spare the agent
    if not falls.is_fall(ledger.lowest) and not loses_by_going_on:
        falls.find_first()
    if falls.is_fall(ledger.lowest):
        settled = falls.find_earlier()
        settled &= falls.carry_over()
        falls.explore_stragglers()
    standing = [seed for seed, path in enumerate(ledger.context.worst) if not falls.is_fall(path)]
    if standing and 3 * REFINING_WIDTH * _cost(ledger, REFINE, standing) > ledger.steps:
        _descend(ledger, standing)
        falls.remember([ledger.context.worst[seed] for seed in standing])
        falls.carry_over()
        settled = False  # a wider beam nearly always finds a little more
    else:
        settled &= _refine(ledger)
    return Progress(ledger.gain_since(ledger.spent / 2), settled)


def _cost(ledger: Ledger, style: Style, seeds: Sequence[int]) -> float:
    """The steps of a sweep with one branch for each of the seeds."""
    return sum(ledger.cost(style, len(ledger.context.worst[seed].rewards)) for seed in seeds)


def _refine(ledger: Ledger) -> bool:
    """Wide sweeps around each seed's worst episode, until they gain nothing. False if the steps ran out before."""
    worst, last_step = ledger.context.worst, ledger.spent + max(ledger.left, ledger.steps / 4)
    idle = dict.fromkeys(range(len(worst)), 0)  # for each seed, the sweeps in a row that gained nothing
    for attempt in count():
        waiting = sorted((s for s in idle if idle[s] < IDLE_SWEEPS), key=lambda s: (idle[s], -worst[s].total))
        if not waiting:
            return True
        steps = min(last_step - ledger.spent, ledger.steps / 6)
        # Where not all seeds fit into one sweep, those with the highest returns go first.
        fitting = sum(REFINING_WIDTH * _cost(ledger, REFINE, waiting[: n + 1]) <= steps for n in range(len(waiting)))
        if attempt == 0 and fitting < len(waiting):  # episodes are long, so one seed shows whether it pays
            fitting, steps = 1, min(steps, REFINING_WIDTH * _cost(ledger, REFINE, waiting[:1]))
        seeds = waiting[: max(1, fitting)]
        if (width := min(MAX_WIDTH, int(steps / _cost(ledger, REFINE, seeds)))) < 3:
            break
        # Sweeps take turns at holding directions for shorter times, which finds finer manoeuvres.
        style, before = replace(REFINE, segment=max(1, REFINE.segment // (1 + attempt % 3))), list(worst)
        ledger.sweep(seeds, style, width, max(len(worst[seed].rewards) for seed in seeds))
        _polish(ledger, seeds, min(steps, last_step - ledger.spent))
        for seed in seeds:
            idle[seed] = 0 if worst[seed].total < before[seed].total - NO_GAIN * before[seed].size else idle[seed] + 1
        gain = fmean(before[seed].total - worst[seed].total for seed in seeds)
        if len(seeds) < len(waiting) and gain <= ledger.margin:
            return True
    return False


def _polish(ledger: Ledger, seeds: Sequence[int], steps: float) -> None:
    """Polish the seeds in turn, each until that gains nothing, and as far as the steps go."""
    worst, last_step, waiting = ledger.context.worst, ledger.spent + steps, deque(seeds)
    while waiting and ledger.spent + polish.cost(len(worst[waiting[0]].rewards)) <= last_step:
        before = worst[seed := waiting.popleft()]
        ledger.polish(seed)
        if worst[seed].total < before.total - NO_GAIN * before.size:
            waiting.append(seed)


def _descend(ledger: Ledger, seeds: Sequence[int]) -> None:
    """One beam for each of the seeds, down a value function."""
    context = ledger.context
    steps = min(ledger.left_with_overtime, DESCENDING * ledger.steps * len(seeds) / len(context.seeds))
    if context.fits_guidance and context.guidance.value is None and FITTING * steps >= LEAST_FITTING_STEPS:
        fitting = int(FITTING * steps)
        context.guidance = guidance.fitted(
            context.guidance, context.target, context.eps, fitting, context.meter, context.rng
        )
        steps -= fitting
    cost = _cost(ledger, DESCEND, seeds)
    width = min(MAX_WIDTH, max(LEAST_WIDTH, int(steps / cost)))
    ledger.make_room(width * cost)  # however long the episodes, a search that searched nothing would flatter
    style = REFINE if width >= REFINING_WIDTH and context.guidance.value is None else DESCEND
    ledger.sweep(seeds, style, width, max(len(context.worst[seed].rewards) for seed in seeds))
