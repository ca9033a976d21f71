"""Which episodes were failures. Gymnasium ends an episode in the same way whether the agent failed or was done."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from robench.specs.task import Termination


class Ending(Protocol):
    @property
    def total_reward(self) -> float: ...
    @property
    def truncated(self) -> bool | None: ...
    @property
    def success(self) -> bool | None: ...


class Judge(NamedTuple):
    """Tells one agent's failures. `termination` is what the task means by ending an episode, if that is known."""

    termination: Termination | None
    reports_success: bool
    survivors_return: float | None  # the best clean return, if every clean episode lasted until the time limit

    @classmethod
    def of(cls, termination: Termination | None, clean: Sequence[Ending], every: Sequence[Ending]) -> "Judge":
        """Make the judge from the agent's `clean` episodes, and from `every` one that it played."""
        reports_success = any(episode.success is not None for episode in every)
        survives = bool(clean) and all(episode.truncated for episode in clean)
        best = max(episode.total_reward for episode in clean) if survives else None
        return cls(termination, reports_success, best)

    def failed(self, episode: Ending) -> bool | None:
        """Tell whether an episode fell or missed its goal, or give None where nothing shows that."""
        if self.reports_success:
            return not episode.success
        if episode.truncated is None:
            return None
        if self.termination is not None:
            return episode.truncated == (self.termination == "success")
        if self.survivors_return is None:
            return None
        if episode.truncated:
            return False
        # Left alone, the agent never ends an episode. So an end that also costs return is a failure.
        return True if episode.total_reward < self.survivors_return else None

    def fell(self, episode: Ending) -> bool | None:
        """Tell whether an episode failed before the time limit."""
        return False if episode.truncated else self.failed(episode)
