"""Whether a `module:name` from an agent's or a run's folder may be imported and called.

Anyone may have written such a folder. So its names lead only into the user's own code, and only to what the source
shows to be the kind of thing that is expected. None of the user's code is imported to find that out.
"""

import ast
import os
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType

from robench import plugins
from robench.errors import InputError
from robench.specs.card import CARD
from robench.specs.manifest import MANIFEST
from robench.storage import sources
from robench.storage.sources import Module, library_of

TRUST = "ROBENCH_TRUST"  # the variable that lists the names which the user vouches for, with commas between them


@dataclass(frozen=True)
class Kind:
    """A subclass of `base`. If it can be `made`, also a function that returns one, or anything of the `libraries`."""

    words: str
    base: type
    made: bool = False
    libraries: tuple[str, ...] = ()


def is_trusted(name: str) -> bool:
    return name in [each.strip() for each in os.environ.get(TRUST, "").split(",")]


def refusal(name: str, folder: Path, cause: str, flag: str | None = None) -> InputError:
    """`flag` is the option by which the user can choose the name."""
    fix = f"give {flag}, or set" if flag else "set"
    return InputError(f"{folder}: names {name!r:.200}, {cause}; if you trust it, {fix} {TRUST}={name:.200}")


def check(name: str, kind: Kind, folder: Path, flag: str | None = None) -> None:
    """Refuse a name from `folder` unless it may be followed. A built-in name, which has no module, always may."""
    if ":" not in name or is_trusted(name):
        return
    module, _, attribute = name.partition(":")
    loaded = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    is_subclass = isinstance(loaded, type) and kind.base in loaded.__mro__[1:] and kind.base is not object
    if is_subclass and not kind.made:  # imported already, and written to be used by robench
        return
    if cause := why_foreign(module, folder):
        raise refusal(name, folder, cause, flag)
    if is_subclass and not why_foreign(loaded.__module__, folder):
        return
    if not (_Proof(kind, folder).of_dotted(f"{module}.{attribute}", own_only=True) or _in_notebook(loaded, kind)):
        raise refusal(name, folder, f"which your code does not show to be {kind.words}", flag)


def why_foreign(name: str, folder: Path) -> str | None:
    """Why a module is not the user's own, or None if it is."""
    plugins.search_working_folder()
    along = [module for module, _ in sources.modules_along(name)]
    if not along or along[-1].name != name:
        return "which is not in your own code (run from its folder, or add that to PYTHONPATH)"
    if not all(module.is_own for module in along):
        return "which is not your own code"
    if any(_came_with(module, folder) for module in along):
        return "whose code came inside an agent's or a run's folder"
    return None


def _came_with(module: Module, folder: Path) -> bool:
    """Whether it lies in `folder`, in the run that holds `folder`, or in a package that is another such folder."""
    homes = [*module.folders, *(place.parent for place in module.places if lies_in(folder, place.parent))]
    is_stored = any((home / file).is_file() for home in homes for file in (CARD, MANIFEST))
    return is_stored or any(lies_in(place, folder) for place in module.places)


def lies_in(path: Path, folder: Path) -> bool:
    """Whether `path` is in `folder`, either as it is spelt or where its links lead."""
    spelt = Path(os.path.normpath(path.absolute())).is_relative_to(os.path.normpath(folder.absolute()))
    return spelt or path.resolve().is_relative_to(folder.resolve())


def _in_notebook(function: object, kind: Kind) -> bool:
    """A function that was typed into this session has no source file, so the names that it uses must tell."""
    if not isinstance(function, FunctionType) or function.__module__ != sources.SCRIPT:
        return False
    if Path(function.__code__.co_filename).is_file() and "__file__" in function.__globals__:
        return False
    names = function.__code__.co_names
    used = [function.__globals__.get(name) for name in names]
    if any(isinstance(each, type) and kind.base in each.__mro__ for each in used):
        return kind.made
    return kind.made and ("make" in names or any(getattr(each, "__name__", "") in kind.libraries for each in used))


@dataclass
class _Proof:
    """Reads from the source whether a name gives the expected kind of thing."""

    kind: Kind
    folder: Path
    seen: set[object] = field(default_factory=set)

    def of_dotted(self, dotted: str, own_only: bool = False) -> bool:
        """With `own_only`, the name must be defined by the user, and not merely imported from a library."""
        if (dotted, own_only) in self.seen or len(dotted) > 1000:
            return False
        self.seen.add((dotted, own_only))
        along = list(sources.modules_along(dotted))
        if along and not along[0][0].is_own:
            return not own_only and self._of_library(dotted)
        own = [(module, rest) for module, rest in along if rest and not why_foreign(module.name, self.folder)]
        return any(self._of_name(module, rest, [], own_only) for module, rest in own)

    def _of_library(self, dotted: str) -> bool:
        """The user's own code imports this library, so robench may too."""
        dotted = dotted.removesuffix(".unwrapped")
        if library_of(dotted) in self.kind.libraries:
            return True
        if library_of(dotted) in sys.stdlib_module_names:
            return False
        if self.kind.made and dotted.rpartition(".")[2].startswith("make"):  # as in gymnasium.make
            return True
        try:
            found = pkgutil.resolve_name(dotted)
        except (AttributeError, ImportError, ValueError):
            return False
        return isinstance(found, type) and self.kind.base in found.__mro__

    def _of_name(self, module: Module, dotted: str, local: list[ast.AST], own_only: bool) -> bool:
        name, dot, rest = dotted.partition(".")
        for scope in (local, sources.members(module.tree)):
            if values := list(_bindings(name, scope)):
                visible = local if scope is local else []
                return any(self._of_value(module, value, dot + rest, visible, own_only) for value in values)
        targets = [target + dot + rest for target in module.imports.get(name, ())]
        targets += [f"{target}.{dotted}" for target in module.imports.get("*", ())]
        return any(self.of_dotted(target, own_only) for target in targets)

    def _of_value(self, module: Module, node: ast.AST, rest: str, local: list[ast.AST], own_only: bool = False) -> bool:
        """`rest` holds the attributes that are then taken, as in `.build` for `Builder().build()`."""
        attribute = library_of(rest[1:])
        if (node, attribute, own_only) in self.seen:
            return False
        self.seen.add((node, attribute, own_only))
        if dotted := sources.dotted_name(node):
            return self._of_name(module, dotted + rest, local, own_only)
        if isinstance(node, ast.Subscript):  # an entry of a table, or a generic base class
            return self._of_value(module, node.value, rest, local, own_only)
        if isinstance(node, ast.ClassDef):
            methods = list(_bindings(attribute, sources.members(node)))
            parts = [*methods, *node.bases]
            inherited = "" if methods else rest
            return self.kind.base is object or any(self._of_value(module, part, inherited, local) for part in parts)
        if not self.kind.made:
            return False
        if isinstance(node, ast.Attribute):
            return self._of_value(module, node.value, f".{node.attr}{rest}", local)
        if isinstance(node, sources.Function):
            local = [*sources.members(node), *local]
        return any(self._of_value(module, origin, rest, local) for origin in _origins(node, module))


def _bindings(name: str, scope: list[ast.AST]) -> Iterator[ast.AST]:
    """The definitions of `name`, and the values that are assigned to it."""
    for node in scope:
        if isinstance(node, sources.Definition) and node.name == name:
            yield node
        if isinstance(node, ast.Assign) and name in map(sources.dotted_name, node.targets):
            yield node.value
        if isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value and sources.dotted_name(node.target) == name:
            yield node.value
        if isinstance(node, ast.arguments):
            with_defaults = zip(reversed(node.args), reversed(node.defaults), strict=False)
            yield from (default for parameter, default in with_defaults if parameter.arg == name)


def _origins(node: ast.AST, module: Module) -> list[ast.expr]:
    """The expressions that a function's result, or another expression's value, may come from."""
    match node:
        case ast.Lambda(body=body):
            return [body]
        case ast.FunctionDef(returns=annotation):
            if isinstance(annotation, ast.Constant):  # in quotes
                annotation = ast.Name(str(annotation.value))
            returned = [each.value for each in sources.members(node) if isinstance(each, ast.Return)]
            return [each for each in (*returned, annotation) if each is not None]
        case ast.Call(func=function, args=[first, *_]) if _may_return_argument(function, module):
            return [function, first]
        case ast.Call(func=function):
            return [function]
        case ast.IfExp(body=body, orelse=other):
            return [body, other]
        case ast.BoolOp(values=values) | ast.Dict(values=values):
            return values
    return []


def _may_return_argument(function: ast.expr, module: Module) -> bool:
    """Tell whether it may hand back its first argument, as a wrapper does. The module's own functions must show so."""
    for found in _bindings(sources.dotted_name(function) or "", sources.members(module.tree)):
        if isinstance(found, ast.FunctionDef) and found.args.args:
            returned = [each.value for each in sources.members(found) if isinstance(each, ast.Return) and each.value]
            return found.args.args[0].arg in set().union(*map(sources.names_used, returned))
    return True
