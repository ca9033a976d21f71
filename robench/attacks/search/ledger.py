"""The account of one search: the steps that its sweeps have taken, and what they gained."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from robench.attacks.search.context import Context
from robench.attacks.search.paths import Path
from robench.attacks.search.sweep import Style, Sweep
from robench.envs.gym_stepper import Copying

OVERTIME = 1.5  # a search that keeps gaining may take this many times its budget
LEAST_SEGMENTS = 16  # in an episode, however short
MATTERS = 0.01  # a gain below this share of the return is none


class LowEnough(Exception):
    """Ends a search whose problem asks for no lower return."""


class Ledger:
    """`steps` is the budget of the whole batch of seeds."""

    def __init__(self, context: Context, steps: int, copying: Copying) -> None:
        self.context = context
        self.steps = steps
        self.replays = copying is Copying.REPLAY
        self._first_step = context.meter.steps
        self._history = [(0, self.mean)]  # the steps spent, and the mean worst return by then

    @property
    def spent(self) -> int:
        return self.context.meter.steps - self._first_step

    @property
    def left(self) -> int:
        return self.steps - self.spent

    @property
    def left_with_overtime(self) -> int:
        return int(OVERTIME * self.steps) - self.spent

    @property
    def mean(self) -> float:
        return fmean(path.total for path in self.context.worst)

    @property
    def margin(self) -> float:
        """The least difference in the mean return that matters."""
        return MATTERS * fmean(path.size for path in self.context.worst)

    def make_room(self, steps: float) -> None:
        """Raise the budget, if that is needed for a sweep of about `steps` to reach its end."""
        self.steps = max(self.steps, math.ceil((self.spent + 1.25 * steps) / OVERTIME))

    def gain_since(self, spent: float) -> float:
        """Measure how far the mean worst return has fallen since that many steps were spent."""
        return [mean for then, mean in self._history if then <= spent][-1] - self.mean

    def _segment(self, style: Style, length: int) -> int:
        if self.replays:  # each fork costs the steps so far, so there must be few
            return max(1, length // 12)
        return max(1, min(style.segment, length // LEAST_SEGMENTS))

    def cost(self, style: Style, length: int) -> float:
        """Estimate the steps that one branch takes in an episode of this length."""
        replayed = length / self._segment(style, length) / 3 if self.replays else 0
        return length * (1 + replayed)

    def sweep(
        self,
        seeds: Sequence[int],
        style: Style,
        width: int,
        length: int,
        steps: float = math.inf,
        ceiling: float = math.inf,
        guide: Path | None = None,
        boost: float = 1.0,
        model: int = 0,
    ) -> dict[int, Path]:
        """Run a `Sweep` of at most `steps` on episodes of about `length`, and keep what it finds within the level."""
        context = self.context
        segment = self._segment(style, length)
        last_step = context.meter.steps + min(steps, self.left_with_overtime)
        found = Sweep(context, seeds, style, width, segment, last_step, ceiling, guide, boost, model=model).run()
        self.enter(found if boost == 1 else {})
        return found

    def enter(self, found: Mapping[int, Path]) -> None:
        """Make these episodes their seeds' worst."""
        for seed, path in found.items():
            self.context.worst[seed] = path
        self.note_gains()

    def note_gains(self) -> None:
        """Enter the mean worst return as it is now, and end the search if that is enough."""
        self._history.append((self.spent, self.mean))
        enough = self.context.aim.problem.enough
        if enough is not None and self.mean < enough:
            raise LowEnough
