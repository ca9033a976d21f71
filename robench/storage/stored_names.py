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
from types import FunctionType, ModuleType

from robench import plugins
from robench.errors import InputError
from robench.specs.card import CARD
from robench.specs.manifest import MANIFEST
from robench.storage import sources
from robench.storage.sources import Module, library_of

TRUST = "ROBENCH_TRUST"  # the variable that lists the names which the user vouches for, with commas between them


@dataclass(frozen=True)
class Kind:
    """A subclass of `base`. With `makers`, also a function that returns what such a class or library makes."""

    words: str
    base: type
    makers: tuple[str, ...] = ()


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
    if is_subclass and not kind.makers:  # imported already, and written to be used by robench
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
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    if any(isinstance(each, ModuleType) and each.__name__ in kind.makers for each in used):
        return True
    return bool(kind.makers) and any(isinstance(each, type) and kind.base in each.__mro__ for each in used)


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
        if library_of(dotted) in self.kind.makers:
            return True
        if library_of(dotted) in sys.stdlib_module_names:
            return False
        if self.kind.makers and dotted.rpartition(".")[2].startswith("make"):  # as in safety_gymnasium.make
            return True
        try:
            found = pkgutil.resolve_name(dotted)
        except (AttributeError, ImportError, ValueError):
            return False
        return isinstance(found, type) and self.kind.base in found.__mro__

    def _of_name(self, module: Module, dotted: str, local: list[ast.AST], own_only: bool) -> bool:
        name, dot, rest = dotted.partition(".")
        for scope in (local, list(sources.in_scope(module.tree))):
            if values := list(_bindings(name, scope)):
                return any(self._of_value(module, value, scope if scope is local else [], own_only) for value in values)
        targets = [target + dot + rest for target in module.imports.get(name, ())]
        targets += [f"{target}.{dotted}" for target in module.imports.get("*", ())]
        return any(self.of_dotted(target, own_only) for target in targets)

    def _of_value(self, module: Module, node: ast.AST, local: list[ast.AST], own_only: bool = False) -> bool:
        if (node, own_only) in self.seen:
            return False
        self.seen.add((node, own_only))
        if dotted := sources.dotted_name(node):
            return self._of_name(module, dotted, local, own_only)
        if isinstance(node, ast.ClassDef):
            return self.kind.base is object or any(self._of_value(module, base, local) for base in node.bases)
        if isinstance(node, sources.Function):
            body = [*sources.body_of(node), *local]
            return bool(self.kind.makers) and any(self._of_value(module, each, body) for each in _results(node))
        if isinstance(node, ast.Subscript):  # an entry of a table, or a generic base class
            return self._of_value(module, node.value, local, own_only)
        if isinstance(node, ast.Call | ast.Attribute | ast.keyword | ast.IfExp | ast.BoolOp | ast.Dict):
            parts = ast.iter_child_nodes(node)
            return bool(self.kind.makers) and any(self._of_value(module, part, local) for part in parts)
        return False


def _bindings(name: str, scope: list[ast.AST]) -> Iterator[ast.AST]:
    """The definitions of `name`, and the values that are assigned to it."""
    for node in scope:
        if isinstance(node, sources.Definition) and node.name == name:
            yield node
        if isinstance(node, ast.Assign) and name in map(sources.dotted_name, node.targets):
            yield node.value
        if isinstance(node, ast.AnnAssign) and node.value and sources.dotted_name(node.target) == name:
            yield node.value


def _results(function: sources.Function) -> list[ast.AST]:
    """What a function returns, and its annotation of that."""
    if isinstance(function, ast.Lambda):
        return [function.body]
    returned = [node.value for node in sources.body_of(function) if isinstance(node, ast.Return)]
    return [node for node in (*returned, function.returns) if node is not None]
