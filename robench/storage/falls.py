"""Which episodes ended in a fall. A task ends an episode in the same way whether the agent failed or was done."""

from typing import Protocol

from robench.specs.task import family

# Gymnasium's tasks that end an episode only when the agent has failed.
FALLING = ("Ant", "CartPole", "Hopper", "Humanoid", "InvertedDoublePendulum", "InvertedPendulum", "Walker2d")


class Ending(Protocol):
    @property
    def total_reward(self) -> float: ...
    @property
    def length(self) -> int: ...
    @property
    def truncated(self) -> bool | None: ...


def fell(env: str, episode: Ending, best_clean: Ending | None) -> bool | None:
    """On any other task, a fall ends sooner and with a lower return than the agent's best clean episode.

    None if the run does not tell.
    """
    if episode.truncated is None or episode.length is None or best_clean is None or best_clean.length is None:
        return None
    worse = episode.length < best_clean.length and episode.total_reward < best_clean.total_reward
    return not episode.truncated and (family(env) in FALLING or worse)
