"""The falls that a search knows of, and the narrow sweeps that lead the other seeds into them."""

from collections.abc import Iterable
from dataclasses import dataclass

from robench.attacks.search.branches import Lead
from robench.attacks.search.ledger import Ledger
from robench.attacks.search.paths import Path
from robench.attacks.search.sharpening import Sharpening, can_sharpen
from robench.attacks.search.sweep import Keep, Style

CARRY_OVER = Style(keep=(Keep.NEAR_GUIDE,), leads={Lead.NOTHING: 0.2, Lead.GUIDE: 3}, segment=3, surviving=0.5)

CARRYING_WIDTH = 8
ALIKE = 0.1  # two falls whose returns differ by less than this share count as one
NEARLY = 0.7  # a fall is sharpened again if the seeds came this share of the way
FEW = 4  # for so few seeds, a second narrow sweep costs much less than sharpening
MOST_MISSES = 12  # seeds in a row that fail to follow a fall, after which it is given up
LEAST_GAIN, LEAST_GAIN_IN_OVERTIME = 0.002, 0.01  # of the clean return, for which a fall is worth following
EARLY = 0.9  # an episode below this share of the clean length has ended in a fall


@dataclass
class Fall:
    """One way to fall: the episodes that end so, and how many tries in a row have failed to repeat it."""

    paths: list[Path]
    enough: float | None  # the problem's
    misses: int = 0
    tries: int = 0  # of single seeds, in all

    @property
    def bar(self) -> float:
        """A return below this is as good as the fall's."""
        alike = self.paths[0].total + ALIKE * self.paths[0].size
        return alike if self.enough is None else max(alike, self.enough)

    @property
    def ceiling(self) -> float:
        """A seed that is led into the fall may end a little later."""
        return self.bar + 2 * ALIKE * self.paths[0].size

    def is_like(self, path: Path) -> bool:
        return abs(path.total - self.paths[0].total) <= ALIKE * path.size


class KnownFalls:
    """Begins with the falls among the seeds' worst episodes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._context = ledger.context
        self._clean_length = ledger.context.clean_length
        self._enough = ledger.context.aim.problem.enough
        self.clean_return = max(abs(track.total) for track in ledger.context.aim.problem.clean)
        self.falls: list[Fall] = []
        self._sharpened: list[Path] = []  # to no avail
        self.remember(self._context.worst)

    def is_fall(self, path: Path) -> bool:
        return len(path.rewards) < EARLY * self._clean_length

    def remember(self, paths: Iterable[Path]) -> None:
        """Keep those that end in a fall, as guides."""
        for path in sorted(filter(self.is_fall, paths), key=lambda path: path.total):
            alike = [fall for fall in self.falls if fall.is_like(path)]
            if alike:
                alike[0].paths.append(path)
            else:
                self.falls.append(Fall([path], self._enough))

    def sharpen(self, guide: Path) -> bool:
        """Sharpen a fall for as long as the seeds behind it come nearer, and tell whether any has followed."""
        ledger = self._ledger
        fall = Fall([guide], self._enough)
        if not can_sharpen(ledger) or any(fall.is_like(path) for path in self._sharpened):
            return False
        sharpening = Sharpening(self._context, guide)
        at_first = len(self.behind(fall))
        while sharpening.promising and self._worth_following(fall):
            seeds = self.behind(fall)
            paying = 2 * len(seeds) <= at_first
            if sharpening.cost(seeds) > (ledger.left_with_overtime if paying else ledger.left + ledger.steps / 5):
                break
            found = sharpening.play_round(ledger, seeds, fall.ceiling).values()
            self.remember(found)
            if any(path.total < guide.total and not fall.is_like(path) for path in found):  # a better one to follow
                break
        followed = len(self.behind(fall)) < at_first
        known = any(other.is_like(guide) for other in self.falls)
        if not (known and (followed or sharpening.progress > NEARLY)):  # else another of its episodes may lead better
            self._sharpened.append(guide)
        return followed

    def carry_over(self) -> bool:
        """Lead each seed into the lowest fall that it will follow. False if the steps ran out before."""
        ledger = self._ledger
        while open_falls := list(filter(self._worth_following, self.falls)):
            fall = max(open_falls, key=self._promise)
            seeds = self.behind(fall)
            guide = fall.paths[self._context.rng.integers(len(fall.paths)) if fall.misses else -1]
            affordable = int(ledger.left_with_overtime / (len(seeds) * ledger.cost(CARRY_OVER, len(guide.rewards))))
            width = min(affordable, CARRYING_WIDTH * (1 + 3 * fall.misses // MOST_MISSES))
            if width < 3:
                return False
            found = ledger.sweep(seeds, CARRY_OVER, width, len(guide.rewards), ceiling=fall.ceiling, guide=guide)
            self.remember(found.values())
            fall.tries += len(seeds)
            followed = len(seeds) - len(self.behind(fall))
            too_few = 2 * followed < len(seeds) if self._enough is None else not followed
            if too_few and (fall.misses or len(seeds) > FEW):
                followed += self.sharpen(guide)
            fall.misses = 0 if followed else fall.misses + min(MOST_MISSES // 3, max(2, len(seeds)))
        return True

    def behind(self, fall: Fall) -> list[int]:
        """List the seeds that have yet to follow a fall."""
        return [seed for seed, path in enumerate(self._context.worst) if path.total > fall.bar]

    def gain(self, fall: Fall) -> float:
        """Work out how far the mean return would sink if all seeds fell so."""
        worst = self._context.worst
        return sum(worst[seed].total - fall.paths[0].total for seed in self.behind(fall)) / len(worst)

    def _worth_following(self, fall: Fall) -> bool:
        least = LEAST_GAIN if self._ledger.left > 0 else LEAST_GAIN_IN_OVERTIME
        return fall.misses < MOST_MISSES and self.gain(fall) > least * self.clean_return

    def _promise(self, fall: Fall) -> float:
        """Score a fall by the gain that is expected of one step spent on following it."""
        steps = len(self.behind(fall)) * len(fall.paths[0].rewards)
        chance = min(0.5, (len(fall.paths) + 1) / (fall.tries + 2), 1 / (2 + fall.misses))
        return chance * self.gain(fall) / steps
