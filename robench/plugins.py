"""Finding a user's own code from a `package.module:name` reference."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from robench.errors import InputError, describe


def is_reference(text: str) -> bool:
    """Whether `text` has the form `package.module:name`."""
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d]\w*", text) is not None


def search_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def resolve(reference: str) -> Any:
    """The object that `reference` names. The working folder is searched after the installed packages."""
    module, _, name = reference.partition(":")
    search_working_folder()
    try:
        return getattr(importlib.import_module(module), name)
    except (Exception, SystemExit) as error:
        fix = "leave out .py" if module.endswith(".py") else "run from its folder, or add that to PYTHONPATH"
        raise InputError(f"cannot import {reference} ({describe(error)}); {fix}") from error
