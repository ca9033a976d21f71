import ast
from pathlib import Path

import robench

LAYERS = [
    "errors files progress plugins codeprint stats csvfile specs records",
    "reporting gate",
    "compute weights envs convolution networks policies threats",
    "bounds ascent",
    "rollout zoo importers",
    "training certificates",
    "attacks",
    "runner",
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


def test_every_exported_name_exists():
    assert sorted(name for names in robench._HOMES.values() for name in names) == sorted(robench.__all__)
    assert all(callable(getattr(robench, name)) for name in robench.__all__)
