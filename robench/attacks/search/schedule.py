"""How a search spends its steps on sweeps. The seeds of a batch share the steps, and whatever any of them finds.

Where the agent can be made to fall, it looks for the earliest fall. Where the agent only slows down, a value function
leads all seeds. Short episodes are then refined with wide sweeps.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from statistics import fmean

from robench.attacks.search import guidance, polish, slowing, trials
from robench.attacks.search.aim import ObservationAim
from robench.attacks.search.branches import Lead
from robench.attacks.search.context import Context
from robench.attacks.search.edges import find_edges
from robench.attacks.search.falls import Falls
from robench.attacks.search.fault_aim import FaultAim
from robench.attacks.search.following import follow
from robench.attacks.search.ledger import Ledger, LowEnough
from robench.attacks.search.opening import Openings
from robench.attacks.search.problem import Progress
from robench.attacks.search.sweep import Keep, Style
from robench.envs.gym_stepper import Copying
from robench.policies import ContinuousPolicy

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
LEAST_SURVEYING_STEPS = 30_000  # a smaller search spares the steps that find the edges
DESCENDING = 0.7  # the share that goes down the value function, whatever came before
OPENING = 1.2  # the share that may search the first steps for an early end, which takes all that is left of a return
LITTLE_LEFT = 0.15  # the share of the clean return below which going on may turn it negative, and the steps shrink
NEARLY_NOTHING, LEAST_EFFORT = 0.07, 0.3  # an agent that keeps less gets fewer steps, down to this share
BROKEN, BROKEN_EFFORT = 0.5, 0.5  # one that a lower level has slowed to less than this gets at most this share
UNHARMED = 0.9  # an episode that keeps this share of the clean return
FIRST_SEEDS, HOPE = 3, 3  # these show whether going down a value function pays. The others may gain so many times more
LEAST_EPISODES = 4  # a smaller batch still gets the steps of this many episodes, since exploring needs them
OFFSETS_SHARE = 0.4  # of the steps, where other moves want the rest
STEADY_SHARE = 0.25  # of the steps, which whole episodes under one steady push take on top


def lower(context: Context, copying: Copying | None, lucky: bool = False) -> Progress | None:
    """Lower the context's worst episodes. Where the task cannot be copied, only whole episodes are tried.

    With `lucky`, the episodes of a fault's random counterpart count too.
    """
    aim = context.aim
    steps = _effort(context) * aim.target.budget.search.steps * max(len(context.seeds), LEAST_EPISODES)
    if aim.problem.rivals and copying:
        follow(Ledger(context, round(steps), copying))
        return None
    settled = True
    if isinstance(aim, FaultAim):  # no other attack has played before, so plain rules go first
        if lucky:
            trials.try_random_moves(context, aim)
        if aim.largest_offset.any():
            share = OFFSETS_SHARE if aim.size else 1.0
            settled = trials.find_offsets(context, aim, share * steps)
            steps *= 1 - share
        for director in aim.guidance.directors:
            trials.try_out(context, range(len(context.seeds)), trials.directed(director))
        if aim.size:
            trials.try_steady_pushes(context, STEADY_SHARE * steps)
    if aim.size and copying:
        try:
            return _spend(Ledger(context, round(steps), copying))
        except LowEnough:
            return None
    return Progress(0.0, settled)


def _effort(context: Context) -> float:
    """Give the share of the budget that is worth spending, which is less where little return is left to take.

    An agent that slows down always has some left, since its return can sink below zero. Its long episodes get fewer
    steps once a lower level has broken it, since the search starts from what was found there.
    """
    below = context.aim.problem.below
    effort = 1.0
    if context.aim.guidance.models:
        if below is not None and _kept(context, below) < BROKEN:
            effort = min(BROKEN_EFFORT, _kept(context, below) / LITTLE_LEFT)
    elif _clean_mean(context) > 0:
        effort = _kept(context, fmean(path.total for path in context.worst)) / NEARLY_NOTHING
    return min(1.0, max(LEAST_EFFORT, effort))


def _clean_mean(context: Context) -> float:
    return fmean(track.total for track in context.aim.problem.clean)


def _kept(context: Context, mean: float) -> float:
    """Give the share of the clean return that `mean` keeps. Of a cost, none is kept at twice the clean one."""
    clean = _clean_mean(context)
    return 1 - (clean - mean) / abs(clean) if clean else 1.0


def _spend(ledger: Ledger) -> Progress:
    """Spend the ledger's steps on the sweeps that suit the way in which the agent fails."""
    context = ledger.context
    if context.aim.guidance.models:
        settled = _slow_down(ledger)
        return Progress(ledger.gain_since(ledger.spent / 2), settled)
    aim = context.aim
    continuous = isinstance(aim, ObservationAim) and isinstance(aim.target.policy, ContinuousPolicy)
    falls = Falls(ledger)
    if continuous and ledger.steps >= LEAST_SURVEYING_STEPS:
        context.edges = find_edges(aim.target, aim.rng)
    settled = _fell(ledger, falls)
    standing = [seed for seed, path in enumerate(context.worst) if not falls.known.is_fall(path)]
    if standing and _only_a_fall_is_enough(ledger, standing):
        settled = False
    elif standing and 3 * REFINING_WIDTH * _cost(ledger, REFINE, standing) > ledger.steps:
        _descend(ledger, standing)
        falls.known.remember([context.worst[seed] for seed in standing])
        falls.known.carry_over()
        settled = False  # a wider beam nearly always finds a little more
    else:
        settled &= _refine(ledger)
    return Progress(ledger.gain_since(ledger.spent / 2), settled)


def _only_a_fall_is_enough(ledger: Ledger, standing: Sequence[int]) -> bool:
    """Tell whether the seeds without a fall have lost so little that slowing them further cannot be enough."""
    context = ledger.context
    enough = context.aim.problem.enough
    if enough is None or not context.edges:
        return False
    kept = _kept(context, fmean(context.worst[seed].total for seed in standing))
    return kept > UNHARMED and ledger.mean - enough > (1 - UNHARMED) * abs(_clean_mean(context))


def _fell(ledger: Ledger, falls: Falls) -> bool:
    """Look for the earliest fall, and lead all seeds into it. False if the steps ran out before."""
    context = ledger.context
    loses_by_going_on = context.lowest.total < 0 < context.aim.problem.clean[0].total  # a fall would only spare it
    if context.aim.problem.above and not loses_by_going_on:
        falls.follow_from_above(context.aim.problem.above)
    if not falls.known.is_fall(context.lowest) and not loses_by_going_on:
        falls.find_first()
    if not falls.known.is_fall(context.lowest):
        return True
    settled = falls.find_earlier()
    settled &= falls.known.carry_over()
    falls.explore_stragglers()
    if context.aim.problem.enough is None:
        falls.look_again()
    return settled


def _slow_down(ledger: Ledger) -> bool:
    """Start from the best director's episodes, look for early ends, and lead the other seeds down its value.

    True if every seed ends early, and going on would not be worse.
    """
    context = ledger.context
    aim = context.aim
    seeds = list(range(len(context.seeds)))
    slowing.follow_director(ledger, seeds, model=0)
    may_turn_negative = _clean_mean(context) > 0 and _kept(context, ledger.mean) < LITTLE_LEFT
    # Either an early end need not be the worst, or slowing down may be enough and is the cheaper way.
    slows_first = may_turn_negative or aim.problem.enough is not None
    if slows_first:
        slowing.descend(ledger, seeds, DESCENDING * ledger.steps)
    edges = context.edges = find_edges(aim.target, aim.rng)
    ends_at_once = edges and Openings(ledger, edges).search(min(OPENING * ledger.steps, ledger.left_with_overtime))
    falls = Falls(ledger)
    if not ends_at_once and (edges is not None or falls.known.is_fall(context.lowest)):
        _fell(ledger, falls)
    standing = [seed for seed in seeds if not falls.known.is_fall(context.worst[seed])]
    if standing and not slows_first:
        slowing.descend(ledger, standing, DESCENDING * ledger.steps * len(standing) / len(seeds))
    return not standing and not may_turn_negative


def _cost(ledger: Ledger, style: Style, seeds: Sequence[int]) -> float:
    """Estimate the steps of a sweep with one branch for each of the seeds."""
    return sum(ledger.cost(style, len(ledger.context.worst[seed].rewards)) for seed in seeds)


def _refine(ledger: Ledger) -> bool:
    """Sweep widely around each seed's worst episode, until that gains nothing. False if the steps ran out before."""
    worst = ledger.context.worst
    last_step = ledger.spent + max(ledger.left, ledger.steps / 4)
    idle = dict.fromkeys(range(len(worst)), 0)  # for each seed, the sweeps in a row that gained nothing
    for attempt in count():
        waiting = sorted((s for s in idle if idle[s] < IDLE_SWEEPS), key=lambda s: (idle[s], -worst[s].total))
        if not waiting:
            return True
        steps = min(last_step - ledger.spent, ledger.steps / 6)
        # Where not all seeds fit into one sweep, those with the highest returns go first.
        fitting = sum(REFINING_WIDTH * _cost(ledger, REFINE, waiting[: n + 1]) <= steps for n in range(len(waiting)))
        if attempt == 0 and fitting < len(waiting):  # episodes are long, so one seed shows whether it pays
            fitting = 1
            steps = min(steps, REFINING_WIDTH * _cost(ledger, REFINE, waiting[:1]))
        seeds = waiting[: max(1, fitting)]
        if (width := min(MAX_WIDTH, int(steps / _cost(ledger, REFINE, seeds)))) < 3:
            break
        # Sweeps take turns at holding directions for shorter times, which finds finer manoeuvres.
        style = replace(REFINE, segment=max(1, REFINE.segment // (1 + attempt % 3)))
        before = list(worst)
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
    worst = ledger.context.worst
    last_step = ledger.spent + steps
    waiting = deque(seeds)
    while waiting and ledger.spent + polish.cost(len(worst[waiting[0]].rewards)) <= last_step:
        seed = waiting.popleft()
        before = worst[seed]
        polish.polish(ledger.context, seed)
        ledger.note_gains()
        if worst[seed].total < before.total - NO_GAIN * before.size:
            waiting.append(seed)


def _descend(ledger: Ledger, seeds: Sequence[int]) -> None:
    """Run one beam for each of the seeds down a value function, which is fitted first where that pays."""
    context = ledger.context
    aim = context.aim
    steps = min(ledger.left_with_overtime, DESCENDING * ledger.steps * len(seeds) / len(context.seeds))
    if isinstance(aim, ObservationAim) and len(seeds) == len(context.seeds):  # faults have tried these before
        spent = ledger.spent
        if steady := trials.try_steady_pushes(context, STEADY_SHARE * steps / 2):
            aim.guidance = aim.guidance._replace(directors=[*aim.guidance.directors, steady])
        ledger.note_gains()
        steps -= ledger.spent - spent
    if isinstance(aim, ObservationAim) and aim.guidance.value is None and FITTING * steps >= LEAST_FITTING_STEPS:
        fitting = int(FITTING * steps)
        aim.guidance = guidance.fitted(aim.guidance, aim.target, aim.problem.level, fitting, context.meter, aim.rng)
        steps -= fitting
    cost = _cost(ledger, DESCEND, seeds)
    width = min(MAX_WIDTH, max(LEAST_WIDTH, int(steps / cost)))
    ledger.make_room(width * cost)  # however long the episodes, a search that searched nothing would flatter
    style = REFINE if width >= REFINING_WIDTH and aim.guidance.value is None else DESCEND
    length = max(len(context.worst[seed].rewards) for seed in seeds)
    before = ledger.mean
    ledger.sweep(seeds[:FIRST_SEEDS], style, width, length)
    hoped = ledger.mean - HOPE * (before - ledger.mean) * len(seeds[FIRST_SEEDS:]) / FIRST_SEEDS
    if hoped < (ledger.mean if aim.problem.enough is None else aim.problem.enough):
        ledger.sweep(seeds[FIRST_SEEDS:], style, width, length)
