"""Finding and reading Python modules without importing them, and telling the user's own from installed ones."""

import ast
import importlib.util
import json
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

PINNED = ("robench", "torch", "gymnasium", "ale_py", "builtins", "typing")  # a package version stands for these
SCRIPT = "__main__"
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom


@dataclass(frozen=True)
class Module:
    """`folders` hold a package's submodules. A namespace package has no `file`, and nor has a notebook."""

    name: str
    file: Path | None
    folders: tuple[Path, ...] = ()

    @property
    def places(self) -> tuple[Path, ...]:
        return (self.file,) if self.file else self.folders

    @property
    def label(self) -> str:
        """What its file is called on any machine."""
        if self.name == SCRIPT:
            return "the running script"
        return self.name.replace(".", "/") + ("/__init__.py" if self.folders else ".py")

    @property
    def package(self) -> str:
        """What its relative imports start from."""
        return self.name if self.folders else self.name.rpartition(".")[0]

    @cached_property
    def is_own(self) -> bool:
        """Whether it is the user's code, and not Python's, robench's or an installed package's."""
        if library_of(self.name) in PINNED:
            return False
        if not self.places:
            return self.name == SCRIPT
        return not any(map(_is_installed, self.places)) or library_of(self.name) in _installed_from(Path.cwd())

    @cached_property
    def source(self) -> bytes:
        has_source = self.file is not None and self.file.suffix == ".py" and self.file.is_file()
        return self.file.read_bytes() if self.file and has_source else b""

    @property
    def tree(self) -> ast.Module:
        return _parsed(self.source)

    @cached_property
    def imports(self) -> dict[str, list[str]]:
        """What each name is imported as, anywhere in the module. The modules of star imports are under `*`."""
        table: dict[str, list[str]] = {}
        for node in _imports_in(self.tree):
            for name, target in self.bound_by(node):
                table.setdefault(name, []).append(target)
        return table

    def bound_by(self, node: Import) -> Iterator[tuple[str, str]]:
        """Each name that an import binds, with the dotted name that it stands for."""
        for alias, target in zip(node.names, self.imported_by(node), strict=True):
            if alias.asname or isinstance(node, ast.ImportFrom):
                yield alias.asname or alias.name, target
            else:
                yield library_of(target), library_of(target)

    def imported_by(self, node: Import) -> list[str]:
        """The full dotted name of each thing that an import asks for."""
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        start = self.package.rsplit(".", node.level - 1)[0] if node.level else ""
        base = ".".join(filter(None, (start, node.module)))
        return [base if alias.name == "*" else f"{base}.{alias.name}" for alias in node.names]


def library_of(dotted: str) -> str:
    """The top-level package of a dotted name."""
    return dotted.partition(".")[0]


@cache
def _python_folders() -> list[Path]:
    return [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib", "scripts")]


def _is_installed(path: Path) -> bool:
    path = path.resolve()
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(map(path.is_relative_to, [*_python_folders(), Path(__file__).resolve().parents[1]]))


@cache
def _installed_from(folder: Path) -> set[str]:
    """Name the packages that were installed from the project in or above `folder`, as by `pip install .`."""
    projects = {each.as_uri() for each in (folder, *folder.parents)}
    names: set[str] = set()
    for installed in metadata.distributions():
        if json.loads(installed.read_text("direct_url.json") or "{}").get("url") in projects:
            names.update(file.parts[0].removesuffix(".py") for file in installed.files or ())
    return names


@lru_cache(maxsize=512)
def _parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # whoever imports it is told what is wrong
        return ast.Module([], [])


@lru_cache(maxsize=512)
def _imports_in(tree: ast.Module) -> list[Import]:
    return [node for node in ast.walk(tree) if isinstance(node, Import)]


def find(name: str) -> Module | None:
    """The module that importing `name` would give."""
    if (loaded := sys.modules.get(name)) is not None:
        attributes = getattr(loaded, "__dict__", {})
        file = attributes.get("__file__")
        return Module(name, Path(file) if file else None, tuple(map(Path, attributes.get("__path__", ()))))
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    package, _, last = name.rpartition(".")
    parent = find(package)
    folders = [str(folder) for folder in parent.folders] if parent else []
    spec = PathFinder.find_spec(last, folders) if package else importlib.util.find_spec(name)  # neither imports
    if spec is None:
        return None
    file = spec.origin if spec.has_location else None
    return Module(name, Path(file) if file else None, tuple(map(Path, spec.submodule_search_locations or ())))


def modules_along(dotted: str) -> Iterator[tuple[Module, str]]:
    """Each module that a dotted name leads through, with the rest of the name."""
    parts = dotted.split(".")
    for count in range(1, len(parts) + 1):
        if (module := find(".".join(parts[:count]))) is None:
            return
        yield module, ".".join(parts[count:])


def dotted_name(node: ast.AST) -> str | None:
    """`a.b.c` for that expression, and None for any that is no chain of names."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (start := dotted_name(node.value)):
        return f"{start}.{node.attr}"
    return None


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and all within it, but for the insides of the functions and classes that it defines."""
    yield node
    if not isinstance(node, Definition | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from in_scope(child)


def members(node: ast.AST) -> list[ast.AST]:
    """All nodes in the scope of a module, a class or a function."""
    return [each for child in ast.iter_child_nodes(node) for each in in_scope(child)]


def names_used(node: ast.AST) -> set[str]:
    """The dotted names that `node` takes from its module or from an import."""
    if name := dotted_name(node):
        return {name}
    used = set().union(*map(names_used, ast.iter_child_nodes(node)))
    if not isinstance(node, Function):
        return used
    body = members(node)
    local = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    local |= {each.id for each in body if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    local -= {name for each in body if isinstance(each, ast.Global) for name in each.names}
    return {name for name in used if library_of(name) not in local} | names_used(node.args)
