"""The faults by name."""

import importlib
import pkgutil
import re
from pathlib import Path

from robench import plugins
from robench.errors import InputError, unknown
from robench.threats.faults.base import Fault


def _built_in() -> dict[str, type[Fault]]:
    """Find each class of this folder that has `levels`. `WeakMotors` is called `weak_motors`."""
    found = {}
    for listed in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f"{__package__}.{listed.name}")
        for name, kind in vars(module).items():
            if isinstance(kind, type) and issubclass(kind, Fault) and kind.levels:
                found[re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()] = kind
    return dict(sorted(found.items()))


FAULTS = _built_in()


def find_fault(name: str) -> type[Fault]:
    """The class of a built-in fault, or of a user's own as `package.module:Class`."""
    if name in FAULTS:
        return FAULTS[name]
    if not plugins.is_reference(name):
        raise InputError(f"{unknown('fault', name, FAULTS)}, or give package.module:Class")
    kind = plugins.resolve(name)
    if not (isinstance(kind, type) and issubclass(kind, Fault)):
        raise InputError(f"{name} is no fault; make it a subclass of robench.Fault")
    return kind
