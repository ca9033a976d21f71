"""Leading an agent into the worst episodes of another agent on the same task and seeds.

Whether a search finds a rare fall is partly luck. The gate compares two agents, so each must be tried on whatever was
found for the other.
"""

from collections.abc import Sequence
from contextlib import suppress

from robench.attacks.search.context import paths_of
from robench.attacks.search.falls import CARRY_OVER, CARRYING_WIDTH, Falls
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.paths import Path
from robench.rollout import Episode
from robench.rollout.recording import DivergedError
from robench.storage.tracks import Track

WORTH_FOLLOWING = 0.03  # a rival's episode that is lower by less than this share is left alone


def follow(ledger: Ledger, rivals: Sequence[Track], clean: Sequence[Track]) -> None:
    """`rivals` holds the other agent's worst episode for each seed."""
    context, guides = ledger.context, list[Path]()
    for seed, rival in enumerate(rivals):
        episodes = [Episode(context.seeds[seed], context.eps)]
        if rival.total >= context.worst[seed].total:
            continue
        with suppress(DivergedError):  # where the two agents differ only by rounding, the episode is this one's too
            (context.worst[seed],) = paths_of(context.target, episodes, [rival])
        if rival.total < context.worst[seed].total - WORTH_FOLLOWING * context.worst[seed].size:
            (guide,) = paths_of(context.target, episodes, [rival], own_actions=False)
            ledger.sweep([seed], CARRY_OVER, CARRYING_WIDTH, len(guide.rewards), guide=guide)
            guides.append(guide)
    if guides:
        falls = Falls(ledger, clean)
        falls.remember(guides)
        falls.carry_over()
