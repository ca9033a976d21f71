"""Finding a user's own code from a `package.module:name` reference."""

import importlib
import os
import re
import sys
from typing import Any

from robench.errors import InputError, describe


def is_reference(text: str) -> bool:
    """Whether `text` has the form `package.module:name`."""
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d]\w*", text) is not None


def resolve(reference: str) -> Any:
    """The object that `reference` names. The working folder is searched after the installed packages."""
    module, _, name = reference.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise InputError(
            f"cannot import {reference} ({describe(error)}); run from its folder, or add that to PYTHONPATH"
        ) from error
