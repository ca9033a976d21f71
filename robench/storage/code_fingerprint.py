"""Keys that change with a user's own code, so that an edit is not answered from old results."""

import ast
import hashlib
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from robench.storage import files, sources
from robench.storage.used_code import UsedCode

MODEL_SUFFIXES = (".xml", ".mjcf", ".urdf")
PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_first_read: dict[str, tuple[object, bytes]] = {}  # each imported module's spec, which a reload renews, and source


class Code(NamedTuple):
    """What some functions and classes use of the user's code. All parts are empty if they use none."""

    files: dict[str, str]  # a key for each file, which is the same on any machine
    key: str  # for jobs: it also covers what this process holds in memory
    models: Sequence[Path] = ()  # the model files that it spells out


def is_pinned(thing: object) -> bool:
    """Whether a package's version stands for this function's or class's code."""
    return thing is None or sources.library_of(str(getattr(thing, "__module__", ""))) in sources.PINNED


def used_by(roots: Iterable[object], carried: Iterable[object] = (), imported: Iterable[str] = ()) -> Code:
    """The code of `roots`, even if it is installed, and the user's own among the values that are `carried` along.

    What the `imported` modules do on import counts too, such as registering a task.
    """
    roots = [thing for thing in roots if not is_pinned(thing)]
    used = UsedCode(sources.library_of(getattr(root, "__module__", None) or "") for root in roots)
    things = list(_within([*roots, *carried], 6))
    without_source = {}
    for thing in things:
        if isinstance(thing, ModuleType):
            used.add_name(thing.__name__)
        elif isinstance(thing, FunctionType | type) and not used.add(thing) and thing.__module__ == sources.SCRIPT:
            without_source[f"{thing.__qualname__} (in {PYTHON})"] = of_values(thing)
    for module in imported:
        used.add_import(module)
    used.add_texts(thing for thing in things if isinstance(thing, str))
    found = used.digests() | without_source
    for path in used.files_named((".py",)):  # which are run by their path, and not imported
        found.setdefault(path.name, files.digest(path.read_bytes().replace(b"\r\n", b"\n").hex()))
    key = files.digest(found, _settings(used), _outdated(used)) if found else ""
    return Code(found, key, used.files_named(MODEL_SUFFIXES))


def _within(thing: Any, depth: int) -> Iterator[object]:
    """`thing`, and what it holds: a container's items, a function's bound values, and an object's class."""
    yield thing
    held: list[object] = []
    if isinstance(thing, Mapping):
        held = list(thing.values())
    elif isinstance(thing, list | tuple):
        held = list(thing)
    elif isinstance(thing, partial | FunctionType):
        held = [getattr(thing, "func", None), getattr(thing, "__wrapped__", None), *bound_values(thing)]
    elif isinstance(thing, MethodType):
        held = [thing.__func__, thing.__self__]
    elif isinstance(thing, type):
        held = [base for base in thing.__bases__ if not is_pinned(base)]
    elif not is_pinned(type(thing)):
        held = [type(thing), getattr(thing, "__wrapped__", None)]
    for each in held if depth else ():
        yield from _within(each, depth - 1)


def bound_values(function: object) -> list[object]:
    """The values that a partial or a closure carries."""
    if isinstance(function, partial):
        return [*function.args, function.keywords, *bound_values(function.func)]
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    return values


def data_in(thing: Any, depth: int = 5) -> object:
    """Give the numbers and texts that `thing` holds, as JSON. Code is left out, and so are absolute paths."""
    inner = partial(data_in, depth=depth - 1)
    if isinstance(thing, bool | int | float):
        return thing
    if isinstance(thing, str | Path):
        return None if Path(thing).is_absolute() else str(thing)
    if depth == 0 or isinstance(thing, type):
        return None
    if isinstance(thing, Mapping):
        return {str(key): inner(value) for key, value in thing.items() if not str(key).startswith("__")}
    if isinstance(thing, list | tuple):
        return list(map(inner, thing))
    if hasattr(thing, "tobytes"):  # an array, which may be as large as a replay buffer
        return hashlib.sha256(thing.tobytes()).hexdigest()
    home = sources.find(type(thing).__module__)
    is_settings = is_dataclass(thing) or isinstance(thing, Namespace | SimpleNamespace) or (home and home.is_own)
    return inner(getattr(thing, "__dict__", None)) if is_settings else None


def _settings(used: UsedCode) -> list[object]:
    """The modules' plain values that their source does not show: read from a file, say, or set from outside."""
    found: list[object] = []
    for name, dotted in sorted(used.names):
        variable = sources.library_of(dotted)
        value = getattr(sys.modules.get(name), "__dict__", {}).get(variable)
        is_plain = type(value) in (bool, int, float, str, tuple, dict) and not variable.startswith("__")
        if is_plain and _is_hidden_setting(used.modules[name].tree, variable, value):
            found.append([name, variable, _described(value, 6)])
    return found


def _is_hidden_setting(tree: ast.Module, variable: str, value: object) -> bool:
    """Whether the module assigns `variable`, but not this value. A counter or a table that it updates is no setting."""
    is_assigned = False
    for node in ast.walk(tree):
        if isinstance(node, ast.Global) and variable in node.names:
            return False
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == variable:
            is_assigned = True
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            with suppress(TypeError, ValueError):  # it is no literal
                if sources.dotted_name(target) == variable and _is_literally(node.value, value):
                    return False
    return is_assigned


def _is_literally(node: ast.expr, value: object) -> bool:
    literal = ast.literal_eval(node)
    return isinstance(literal, dict) or bool(literal == value)


def _outdated(used: UsedCode) -> list[str]:
    """The earlier source of each module that was edited and not reloaded, since this process still runs that."""
    earlier = []
    for name, module in sorted(used.modules.items()):
        if name not in sys.modules:
            continue
        spec = getattr(sys.modules[name], "__spec__", None)
        if name not in _first_read or _first_read[name][0] is not spec:
            _first_read[name] = spec, module.source
        if _first_read[name][1] != module.source:
            earlier.append(files.digest(_first_read[name][1].hex()))
    return earlier


def of_files(*things: object) -> str:
    """For the files that define these functions and classes."""
    names = sorted({str(getattr(thing, "__module__", "")) for thing in things if not is_pinned(thing)})
    paths = [Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in names]
    return files.digest([path.read_bytes().hex() for path in paths if path.is_file()]) if names else ""


def of_values(*things: object) -> str:
    """For plain values, arrays, and the bytecode of functions and classes, which a notebook has no file for."""
    return files.digest([_described(thing, 6) for thing in things])


def of_definitions(*things: object) -> str:
    """For the files and the bytecode of functions and classes. It is empty for robench's own."""
    own = [thing for thing in things if not is_pinned(thing)]
    return of_files(*own) + of_values(*own) if own else ""


def of_code(*things: object) -> str:
    """For functions and classes with all the code that they use. It is empty for robench's own."""
    return of_definitions(*things) + used_by(things).key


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
        return [thing.__qualname__, [inner(dict(vars(base))) for base in thing.__mro__ if not is_pinned(base)]]
    return repr(thing.tolist()) if hasattr(thing, "tolist") else type(thing).__qualname__
