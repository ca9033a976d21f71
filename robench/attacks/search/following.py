"""Leading an agent into the worst episodes of another agent on the same task and seeds.

Whether a search finds a rare fall is partly luck. The gate compares two agents, so each must be tried on whatever was
found for the other.
"""

from contextlib import suppress

from robench.attacks.search.known_falls import CARRY_OVER, CARRYING_WIDTH, KnownFalls
from robench.attacks.search.ledger import Ledger
from robench.rollout.recording import DivergedError, play_again

WORTH_FOLLOWING = 0.03  # a rival's episode that is lower by less than this share is left alone


def follow(ledger: Ledger) -> None:
    """Try the agent on each of the problem's `rivals` that is lower than its own worst episode."""
    aim = ledger.context.aim
    worst = ledger.context.worst
    guides = []
    for seed, (episode, rival) in enumerate(zip(aim.problem.episodes, aim.problem.rivals, strict=True)):
        if rival.total >= worst[seed].total:
            continue
        (guide,) = aim.paths_of([episode], [rival])
        with suppress(DivergedError):  # where the two agents differ only by rounding, the episode is this one's too
            play_again(aim.target.policy, aim.target.agent.make_env, aim.problem.threat, [episode], [guide.script])
            worst[seed] = guide
        if aim.size and rival.total < worst[seed].total - WORTH_FOLLOWING * worst[seed].size:
            ledger.sweep([seed], CARRY_OVER, CARRYING_WIDTH, len(guide.rewards), guide=guide)
            guides.append(guide)
    if guides:
        falls = KnownFalls(ledger)
        falls.remember(guides)
        falls.carry_over()
