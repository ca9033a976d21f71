"""Keys that change with a user's own code, so that an edit is not answered from old results."""

import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from robench.storage import files

PINNED = ("robench", "torch", "gymnasium", "ale_py", "builtins", "typing")  # a package version stands for these


def _is_own(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] not in PINNED


def of_files(*things: object) -> str:
    """For the files that define these functions and classes."""
    names = sorted({str(getattr(thing, "__module__", "")) for thing in things if _is_own(thing)})
    paths = [Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in names]
    return files.digest([path.read_bytes().hex() for path in paths if path.is_file()]) if names else ""


def of_values(*things: object) -> str:
    """For plain values, arrays, and the bytecode of functions and classes, which a notebook has no file for."""
    return files.digest([_described(thing, 6) for thing in things])


def of_code(*things: object) -> str:
    own = [thing for thing in things if _is_own(thing)]
    return of_files(*own) + of_values(*own) if own else ""


def of_bound(function: object) -> str:
    """For the values that a partial or a closure carries."""
    if isinstance(function, partial):
        return of_values(function.args, function.keywords, of_bound(function.func))
    return of_values(*(cell.cell_contents for cell in getattr(function, "__closure__", None) or ()))


def _described(thing: Any, depth: int) -> object:
    inner = partial(_described, depth=depth - 1)
    if thing is None or isinstance(thing, bool | int | float | str):
        return thing
    if depth == 0:
        return None
    if isinstance(thing, Mapping):
        return [[str(key), inner(value)] for key, value in thing.items() if not str(key).startswith("__")]
    if isinstance(thing, list | tuple):
        return list(map(inner, thing))
    if isinstance(thing, CodeType):
        return [thing.co_code.hex(), thing.co_names, inner(thing.co_consts)]
    if isinstance(thing, FunctionType):
        return [inner(thing.__code__), inner(thing.__defaults__)]
    if isinstance(thing, classmethod | staticmethod):
        return inner(thing.__func__)
    if isinstance(thing, type):
        return [thing.__qualname__, [inner(dict(vars(base))) for base in thing.__mro__ if _is_own(base)]]
    return repr(thing.tolist()) if hasattr(thing, "tolist") else type(thing).__qualname__
