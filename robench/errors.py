"""The errors that robench explains to its user, each with its exit code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

EXTRAS = {"cluster": ["distributed"], "onnx": ["onnx", "onnxruntime"]}  # the modules that each brings


class RobenchError(Exception):
    """An error whose message names the cause and the fix, and needs no traceback."""

    exit_code = 3


class InputError(RobenchError):
    """A file, name or setting that cannot be used as given. A command then exits with 2."""

    exit_code = 2


class NotComparableError(InputError):
    """Two runs that did not measure the same thing."""


class UnsupportedNetworkError(InputError):
    """A network that the bound engine cannot bound."""


class RunError(RobenchError):
    """Work that began on valid input and could not finish. A command then exits with 3."""


class UnstableError(RunError):
    """A simulation that diverged, so that its episode has no return."""


def describe(error: BaseException) -> str:
    """One line for any exception, with its type unless it is one of ours."""
    text = " ".join(str(error).split())
    return text if isinstance(error, RobenchError) else f"{type(error).__name__}: {text}".rstrip(": ")


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`."""
    return InputError(f"unknown {kind} {name!r}; choose from: {', '.join(sorted(known))}")


def require_extra(extra: str, needed_by: str) -> None:
    """Refuse to go on unless an extra is installed. `needed_by` begins the message."""
    if not all(map(find_spec, EXTRAS[extra])):
        raise InputError(f"{needed_by} needs the extra `{extra}`; in robench's checkout, run: pip install '.[{extra}]'")


@contextmanager
def blamed_on(part: object) -> Iterator[None]:
    """An exception in a user's fault, regulariser or adversary becomes one line that names its class."""
    try:
        yield
    except Exception as error:
        name = type(part).__name__
        raise RunError(f"{name} failed ({describe(error):.200}); set ROBENCH_DEBUG=1 to see where") from error
