import ast
import subprocess
import sys
from pathlib import Path

import robench

LAYERS = [
    "errors progress plugins storage specs",
    "stats reporting gate",
    "nn envs",
    "policies threats",
    "bounds ascent",
    "rollout importers zoo",
    "learning",
    "certificates",
    "attacks",
    "training",
    "planning",
    "runner",
    "studies",
    "api",
    "cli pytest_plugin __init__ __main__",
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_a_layer_imports_only_from_those_above_it():
    root = Path(robench.__file__).parent
    for path in root.rglob("*.py"):
        own = LEVELS[path.relative_to(root).parts[0].removesuffix(".py")]
        for package, *rest in imports(path):
            assert package != "torch" or own > 1, path
            if package == "robench" and rest and rest[0] != "__version__":
                assert LEVELS[rest[0]] <= own, f"{path} imports {rest[0]}"


def test_type_checkers_see_the_names_that_robench_exports():
    init = Path(robench.__file__)
    for_checkers = {".".join(path) for path in imports(init) if path[0] == "robench"}
    assert for_checkers == {f"robench.{module}.{name}" for module, names in robench._NAMES.items() for name in names}
    assert all(callable(getattr(robench, name)) for name in robench.__all__)
    assert init.with_name("py.typed").is_file()


def test_importing_robench_imports_nothing_more():
    program = "import sys, robench; print(*(name for name in sys.modules if name.startswith(('robench', 'numpy'))))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["robench"]


def test_few_modules_lie_loose_and_no_package_hides_logic_in_its_init():
    root = Path(robench.__file__).parent
    assert len(list(root.glob("*.py"))) <= 10
    for path in root.glob("*/**/__init__.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        assert not any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in nodes), path
