"""Messages and progress. They go to the logger `robench`, which shows them on stderr until a program says otherwise."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from typing import Any

TRUST = 0.2  # an expected time weighs as much as having timed this share of the work
LOG_SECONDS = 20  # between two lines of progress, where there is no terminal for a bar
DEPRECATIONS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
Report = Callable[[int, str], None]
Message = tuple[int, str]  # a logging level, and the text


class _DefaultHandler(logging.Handler):
    """Writes to stderr, unless the program has a handler on our logger, or one for stderr on the root logger."""

    @property
    def in_use(self) -> bool:
        inherited = logging.root.handlers if logger.propagate else []
        shown_by_root = any(getattr(handler, "stream", None) is sys.stderr for handler in inherited)
        return logger.handlers == [self] and not shown_by_root

    def emit(self, record: logging.LogRecord) -> None:
        if self.in_use:
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            print(prefix + self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("robench")
logger.addHandler(_DEFAULT_HANDLER := _DefaultHandler())
logger.setLevel(logger.level or logging.INFO)


def say(message: str) -> None:
    logger.info(message)


def warn(message: str) -> None:
    logger.warning(message)


@contextmanager
def _sent_only_to(handler: logging.Handler) -> Iterator[None]:
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


@contextmanager
def collected() -> Iterator[list[Message]]:
    """Hold messages back, for a worker to send to its driver. The list is filled when the block ends."""
    messages: list[Message] = []
    with _sent_only_to(kept := BufferingHandler(capacity=sys.maxsize)):
        yield messages
    messages += [(record.levelno, record.getMessage()) for record in kept.buffer]


def debugging() -> bool:
    return bool(os.environ.get("ROBENCH_DEBUG"))


@contextmanager
def hidden_deprecations() -> Iterator[None]:
    """Do not show other libraries' deprecation warnings, which a user cannot act on.

    A filter would not do: Gymnasium puts its own in front of all others when it is imported.
    """
    show = warnings.showwarning

    def show_the_rest(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if debugging() or not issubclass(category, DEPRECATIONS):
            show(message, category, *where, **more)

    warnings.showwarning = show_the_rest
    try:
        yield
    finally:
        warnings.showwarning = show


@contextmanager
def command_line() -> Iterator[None]:
    """The terminal of a command: robench's messages in their plain form, and no deprecation warnings."""
    with _sent_only_to(_DEFAULT_HANDLER), hidden_deprecations():
        yield


@contextmanager
def progress(title: str, total: int, done: int = 0, expected_seconds: float = 0) -> Iterator[Report]:
    """Yields a function to call with the amount done so far and a short status."""
    clock = _Clock(total, done, expected_seconds)
    if not (sys.stderr.isatty() and _DEFAULT_HANDLER.in_use and logger.isEnabledFor(logging.INFO)):
        yield _occasional_lines(title, clock)
        return
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[left]}"),
        bars.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=2,
        transient=True,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done, status="", left="")
        yield lambda amount, status: bar.update(task, completed=amount, status=status, left=clock.left(amount))


@dataclass
class _Clock:
    """The time left, from the pace so far. Early on that says little, so the expected time counts too."""

    total: int
    first: int
    expected_seconds: float
    began: float = field(default_factory=time.monotonic)

    def left(self, amount: int) -> str:
        share, weight = (amount - self.first) / max(1, self.total - self.first), TRUST if self.expected_seconds else 0
        if share + weight <= 0:
            return ""
        whole = (time.monotonic() - self.began + weight * self.expected_seconds) / (share + weight)
        minutes, seconds = divmod(round((1 - share) * whole), 60)
        return f"about {minutes}:{seconds:02} left"


def _occasional_lines(title: str, clock: _Clock) -> Report:
    last = time.monotonic()

    def report(amount: int, status: str) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= LOG_SECONDS and amount > clock.first:
            last = now
            say(f"{title}: {amount}/{clock.total}, {clock.left(amount)}  {status}")

    return report
