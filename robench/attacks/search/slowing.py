"""The search where model-based directors slow the agent down: their own episodes, and then beams around them."""

from collections.abc import Sequence
from dataclasses import replace

from robench.attacks.search.branches import Lead
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.sweep import Keep, Style

FOLLOW = Style(keep=(Keep.LOW_TOTAL,), leads={Lead.MODEL: 1}, deviations=(0.0,))
DEVIATE = replace(FOLLOW, keep=(Keep.LOW_VALUE,), deviations=(0.0, 0.3, 0.6, 1.0), surviving=0.5, tapers=True)
LEAST_WIDTH, MAX_WIDTH = 2, 256
FEW_SEEDS = 4  # that sweep together where the search may stop once the mean is low enough
FOR_ALL = 0.6  # the share of the steps that goes to all seeds. The rest is for the highest third


def follow_director(ledger: Ledger, seeds: Sequence[int], model: int) -> None:
    """Let one director play the seeds."""
    length = ledger.context.longest
    ledger.make_room(len(seeds) * length)
    ledger.sweep(seeds, FOLLOW, 1, length, model=model)


def descend(ledger: Ledger, seeds: Sequence[int], steps: float) -> None:
    """Run a beam for each seed down the value of the director that does most harm, and the others' for the highest.

    The first director must have played the seeds. Another takes its place if that one lowers most of them.
    """
    worst = ledger.context.worst
    models = [0]
    for model in range(1, len(ledger.context.aim.guidance.models)):
        before = list(worst)
        follow_director(ledger, seeds, model)
        lowered = sum(worst[seed] is not before[seed] for seed in seeds)
        models.insert(0 if 2 * lowered > len(seeds) else len(models), model)
    best, *others = models
    mean_before = ledger.mean
    _beams(ledger, seeds, best, FOR_ALL * steps)
    for model in others:
        if ledger.context.aim.problem.below is not None and mean_before - ledger.mean <= ledger.margin:
            return  # what lower levels have found is hard to beat
        mean_before = ledger.mean
        highest = sorted(seeds, key=lambda seed: -worst[seed].total)[: (len(seeds) + 2) // 3]
        _beams(ledger, highest, model, (1 - FOR_ALL) * steps / len(others))


def _beams(ledger: Ledger, seeds: Sequence[int], model: int, steps: float) -> None:
    length = ledger.context.longest
    cost = len(seeds) * ledger.cost(DEVIATE, length)
    width = min(MAX_WIDTH, max(LEAST_WIDTH, int(steps / cost)))
    ledger.make_room(width * cost)
    may_end_early = ledger.context.aim.problem.enough is not None
    together = FEW_SEEDS if may_end_early else len(seeds)
    for first in range(0, len(seeds), together):
        ledger.sweep(seeds[first : first + together], DEVIATE, width, length, model=model)
