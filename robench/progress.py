"""Progress and warnings on stderr: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_SECONDS = 20
Report = Callable[[int, str], None]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Report]:
    """Yields a function to call with the amount done so far and a short status."""
    if not sys.stderr.isatty():
        yield _logger(title, total, done)
        return
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=2,
        speed_estimate_period=300,
        transient=True,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done, status="")
        yield lambda amount, status: bar.update(task, completed=amount, status=status)


def _logger(title: str, total: int, first: int) -> Report:
    began = last = time.monotonic()

    def report(amount: int, status: str) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= LOG_SECONDS and amount > first:
            last = now
            left = round((now - began) * (total - amount) / (amount - first))
            say(f"{title}: {amount}/{total}, about {left // 60}:{left % 60:02} left  {status}")

    return report
