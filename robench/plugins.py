"""Finding a user's own code from a `package.module:name` reference."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from robench import files
from robench.errors import InputError, describe


def is_reference(text: str) -> bool:
    """Whether `text` has the form `package.module:name`."""
    return re.fullmatch(r"[^\W\d][\w.]*:[^\W\d]\w*", text) is not None


def search_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def source_digest(*things: object) -> str:
    """A key for the files that define these functions and classes, leaving out robench and what it builds on."""
    modules = {str(getattr(thing, "__module__", "")) for thing in things}
    own = sorted(name for name in modules if name.partition(".")[0] not in ("robench", "torch", "gymnasium"))
    paths = [Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in own]
    return files.digest([path.read_bytes().hex() for path in paths if path.is_file()]) if own else ""


def resolve(reference: str) -> Any:
    """The object that `reference` names. The working folder is searched after the installed packages."""
    module, _, name = reference.partition(":")
    search_working_folder()
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise InputError(
            f"cannot import {reference} ({describe(error)}); run from its folder, or add that to PYTHONPATH"
        ) from error
