"""The faults by name."""

import importlib
import pkgutil

from pydantic.alias_generators import to_snake

from robench import plugins
from robench.errors import InputError, unknown
from robench.threats.faults.base import Fault


def _built_in() -> dict[str, type[Fault]]:
    """Find each class of this folder that has `levels`. `WeakMotors` is called `weak_motors`."""
    found: dict[str, type[Fault]] = {}
    for listed in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
        module = importlib.import_module(f"{__package__}.{listed.name}")
        for kind in vars(module).values():
            is_fault = isinstance(kind, type) and issubclass(kind, Fault) and kind.levels
            if is_fault and found.setdefault(to_snake(kind.__name__), kind) is not kind:
                raise InputError(f"{module.__file__}: another fault is called {kind.__name__} too; rename one")
    return dict(sorted(found.items()))


FAULTS = _built_in()


def find_fault(name: str) -> type[Fault]:
    """Find the class of a built-in fault, or of a user's own as `package.module:Class`."""
    if name in FAULTS:
        return FAULTS[name]
    if not plugins.is_reference(name):
        raise InputError(f"{unknown('fault', name, FAULTS)}, or give package.module:Class")
    kind = plugins.resolve(name)
    if not (isinstance(kind, type) and issubclass(kind, Fault)):
        raise InputError(f"{name} is no fault; make it a subclass of robench.Fault")
    return kind
