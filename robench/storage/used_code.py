"""The statements of a user's modules that a task, a policy or an attack uses.

They are read from the source, so it does not matter whether a module has been imported yet. A definition counts if
its name is used, and so a task and a policy can share a file. What a module does to others on import always counts.
"""

import ast
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from robench.storage import files, sources
from robench.storage.sources import SCRIPT, Definition, Import, Module, library_of

_DYNAMIC_IMPORTS = ("import_module", "__import__")
_REFLECTION = ("globals", "eval", "exec")


class UsedCode:
    """Grows with each `add`. It covers the user's own modules, and those of the installed `packages`."""

    def __init__(self, packages: Iterable[str] = ()) -> None:
        self.modules: dict[str, Module] = {}
        self.names: set[tuple[str, str]] = set()  # each module with a dotted name that is used in it
        self.libraries: set[str] = set()  # the dotted names that are used of all other packages
        self._packages = set(packages) - set(sources.PINNED) - sys.stdlib_module_names
        self._nodes: dict[str, set[ast.AST]] = {}
        self._texts: set[str] = set()
        self._imports_by_text = False

    def digests(self) -> dict[str, str]:
        """A key for each file that is used. Comments, layout, line ends and Python's version do not change it."""
        found = {}
        for name, module in sorted(self.modules.items()):
            nodes = sorted(self._nodes[name], key=lambda node: (vars(node)["lineno"], vars(node)["col_offset"]))
            used = {library_of(dotted) for owner, dotted in self.names if owner == name}
            imports = {local: sorted(set(module.imports[local])) for local in used & module.imports.keys()}
            if nodes or imports:
                found[module.label] = files.digest(_plain(nodes), imports)
        if found:  # a script has another name once it is imported, so its list is compared only with a script's
            name = "the list of the files that it uses" + (" from a script" if SCRIPT in self.modules else "")
            found[name] = files.digest(sorted(found))
        return found

    def files_named(self, suffixes: tuple[str, ...]) -> list[Path]:
        """The files of these kinds that the code spells out, from the working folder or from beside a module."""
        folders = [Path(), *(module.file.parent for module in self.modules.values() if module.file)]
        names = [text for text in sorted(self._texts) if text.endswith(suffixes) and len(text) < 200]
        return [folder / name for name in names for folder in folders if (folder / name).is_file()]

    def add(self, thing: object) -> bool:
        """Add a function or a class, and return whether its source was found."""
        module = sources.find(str(getattr(thing, "__module__", "")))
        if module is None or not self._covers(module):
            return False
        self.add_import(module.name)
        name = getattr(thing, "__qualname__", "")
        nodes = list(_definitions_of(thing, module))
        for node in nodes:
            self._take(module, node)
        if name.isidentifier():  # later statements may change it, or it was made by a call
            self._use(module, name)
        return bool(nodes)

    def add_import(self, dotted: str) -> None:
        """Add what importing `dotted` does."""
        for module, _ in self._covered_along(dotted):
            if module.name in self.modules:
                continue
            self.modules[module.name] = module
            self._nodes[module.name] = set()
            if module.name == SCRIPT:  # most of a script is the work that calls robench
                continue
            for statement in _statements(module):
                if _acts(statement, module):
                    self._take(module, statement)
                elif module.is_own:
                    self._take_imports(module, sources.in_scope(statement))

    def add_name(self, dotted: str) -> None:
        """Add a whole module, or one name in it."""
        self.add_import(dotted)
        along = self._covered_along(dotted)
        if not along:
            self.libraries.add(dotted)
        for module, rest in along:
            self._use(self.modules[module.name], rest)

    def add_texts(self, texts: Iterable[str]) -> None:
        """Add texts that the code is given. Where it imports by a computed name, they may name modules."""
        self._texts.update(texts)
        followed: set[str] = set()
        while self._imports_by_text and (waiting := sorted(self._texts - followed)):
            followed.update(waiting)
            for text in waiting:
                self._import_by_text(text.partition(":")[0].rstrip("."))

    def _import_by_text(self, name: str) -> None:
        if (module := sources.find(name)) is not None and self._covers(module) and name != SCRIPT:
            self.add_name(name)
            for submodule in pkgutil.iter_modules(map(str, module.folders)):
                self.add_name(f"{name}.{submodule.name}")

    def _covers(self, module: Module) -> bool:
        return library_of(module.name) in self._packages or module.is_own

    def _covered_along(self, dotted: str) -> list[tuple[Module, str]]:
        top = self.modules.get(library_of(dotted)) or sources.find(library_of(dotted))
        return list(sources.modules_along(dotted)) if top and self._covers(top) else []

    def _use(self, module: Module, dotted: str) -> None:
        """An empty name stands for all of the module."""
        if (module.name, dotted) in self.names:
            return
        self.names.add((module.name, dotted))
        name, dot, rest = dotted.partition(".")
        if name in _REFLECTION:
            self._use(module, "")
        for statement in _statements(module):
            is_changed = name not in module.imports and name in _changed_by(statement, module.name == SCRIPT)
            if not name or is_changed or name in _bound_by(statement):
                self._take(module, statement)
        for local in [name] if name else module.imports:
            for target in module.imports.get(local, ()):
                if target + dot + rest != f"{module.name}.{dotted}":  # as when a package imports its submodule
                    self._follow(target, rest)
        for target in module.imports.get("*", ()) if name else ():
            self.add_name(f"{target}.{dotted}")

    def _follow(self, target: str, rest: str) -> None:
        """Only a module's attributes are told apart, so that names cannot grow without end."""
        is_module = sources.find(target) is not None
        self.add_name(f"{target}.{rest}" if rest and is_module else target)

    def _take(self, module: Module, node: ast.AST) -> None:
        if node in self._nodes[module.name]:
            return
        self._nodes[module.name].add(node)
        inside = list(ast.walk(node))
        self._take_imports(module, inside)
        for dotted in sorted(sources.names_used(node)):
            self._use(module, dotted)
        for each in inside:
            if isinstance(each, ast.Constant) and isinstance(each.value, str):
                self._texts.update({each.value, module.package + each.value} if each.value[:1] == "." else {each.value})
            if isinstance(each, ast.Call) and (sources.dotted_name(each.func) or "").endswith(_DYNAMIC_IMPORTS):
                self._take_dynamic_import(module, each)

    def _take_imports(self, module: Module, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            for dotted in module.imported_by(node) if isinstance(node, Import) else ():
                self.add_import(dotted)

    def _take_dynamic_import(self, module: Module, call: ast.Call) -> None:
        name = call.args[0].value if call.args and isinstance(call.args[0], ast.Constant) else None
        if isinstance(name, str):
            self.add_name(module.package + name if name.startswith(".") else name)
        else:
            self._imports_by_text = True


def _definitions_of(thing: object, module: Module) -> Iterator[ast.AST]:
    name = getattr(thing, "__name__", None)
    line = getattr(getattr(thing, "__code__", None), "co_firstlineno", None)
    scopes: list[ast.AST] = [module.tree]
    for outer in str(getattr(thing, "__qualname__", "")).replace(".<locals>", "").split(".")[:-1]:
        scopes = [node for scope in scopes for node in sources.members(scope) if getattr(node, "name", None) == outer]
    for node in (node for scope in scopes for node in sources.members(scope)):
        if isinstance(node, Definition) and node.name == name:
            yield node
        if isinstance(node, ast.Lambda) and name == "<lambda>" and node.lineno == line:
            yield node


def _statements(module: Module) -> list[ast.stmt]:
    """A script's simple statements, wherever they stand. An imported module's, without what only a script runs."""
    if module.name == SCRIPT:
        return _simple_statements(module.tree)
    return [node for node in module.tree.body if not _is_main_guard(node)]


@lru_cache(maxsize=8)
def _simple_statements(tree: ast.Module) -> list[ast.stmt]:
    statements = [node for node in sources.in_scope(tree) if isinstance(node, ast.stmt)]
    return [node for node in statements if isinstance(node, Definition) or not hasattr(node, "body")]


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'" and not node.orelse


@lru_cache(maxsize=8192)
def _bound_by(statement: ast.stmt) -> set[str]:
    """The names that it defines or assigns. A function may assign those that it declares global."""
    nodes = list(sources.in_scope(statement))
    names = {node.name for node in nodes if isinstance(node, Definition)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return names | {name for node in ast.walk(statement) if isinstance(node, ast.Global) for name in node.names}


def _calls(statement: ast.stmt) -> list[ast.Call]:
    """Those that are made for their effect alone."""
    expressions = [node.value for node in sources.in_scope(statement) if isinstance(node, ast.Expr)]
    return [node for node in expressions if isinstance(node, ast.Call)]


def _root(node: ast.AST) -> str:
    """The name that an expression such as `a.b[0].c()` starts from."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return sources.dotted_name(node) or ""


def _stored_into(statement: ast.stmt) -> set[str]:
    parts = [node for node in sources.in_scope(statement) if isinstance(node, ast.Attribute | ast.Subscript)]
    return {_root(node) for node in parts if not isinstance(node.ctx, ast.Load)}


@lru_cache(maxsize=8192)
def _changed_by(statement: ast.stmt, in_script: bool) -> set[str]:
    """The names of what it may change, as in `Task.limit = 2`, `SETTINGS.update(limit=2)` and `shuffle(GOALS)`.

    A script hands its task to all sorts of calls, so there an argument does not count.
    """
    names = _stored_into(statement)
    for call in _calls(statement):
        if isinstance(call.func, ast.Attribute):
            names.add(_root(call.func))
        if not in_script:
            names.update(map(_root, call.args))
    return names


def _acts(statement: ast.stmt, module: Module) -> bool:
    """Whether it may reach beyond its module: it changes an import, or calls the user's code or Gymnasium."""
    called = [call.func for call in _calls(statement)]
    for node in sources.in_scope(statement):
        if isinstance(node, Definition):
            called += node.decorator_list
    if _stored_into(statement) & module.imports.keys():
        return True
    return any(_is_users_or_gymnasiums(_root(function), module) for function in called)


def _is_users_or_gymnasiums(name: str, module: Module) -> bool:
    if name not in module.imports:
        return any(isinstance(node, Definition) and node.name == name for node in module.tree.body)
    homes = [sources.find(library_of(target)) for target in module.imports[name]]
    return any(home and (home.is_own or home.name == "gymnasium") for home in homes)


def _plain(node: object) -> object:
    """Syntax as JSON, without docstrings, and without the empty fields that differ between Python's versions."""
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = {name: _plain(value) for name, value in ast.iter_fields(node)}
        return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
