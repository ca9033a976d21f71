"""Whether a task from an agent's or a run's folder may be made. Making one imports a module and calls a function."""

import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from robench import plugins
from robench.specs.task import Task
from robench.storage import sources, stored_names
from robench.storage.code_fingerprint import MODEL_SUFFIXES
from robench.storage.used_code import UsedCode

TASK = stored_names.Kind("a gymnasium.Env, or a function that returns one", gym.Env, made=True)


def check(
    task: Task, folder: Path, chosen: bool = False, chosen_args: Mapping[str, Any] | None = None, flag: str = "--env "
) -> None:
    """Refuse a task that `folder` names, unless it is safe to make.

    `chosen` says that the user has named the task in this call, and `chosen_args` are the arguments that they gave.
    `flag` is how they can name it.
    """
    flag += f"{task.env:.200}"
    if not chosen:
        _check_name(task.env, folder, flag)
    for key, value in task.args.items():
        if key in (chosen_args or {}):
            continue
        for text in _texts(value):
            if _names_a_module(text, folder):  # a factory may import it, or hand it to gymnasium.make
                _check_name(text if ":" in text else f"{text}:", folder, f"--env-arg {key:.60}=VALUE")
            elif not (chosen or stored_names.is_trusted(text)) and (cause := _why_unsafe_path(text, folder)):
                raise stored_names.refusal(text, folder, f"as the task's argument {key!r:.60}, {cause}", flag)


def _check_name(name: str, folder: Path, flag: str) -> None:
    if plugins.is_reference(name):
        stored_names.check(name, TASK, folder, flag)
        return
    module, colon, _ = name.partition(":")  # Gymnasium imports the module of "module:Env-v0"
    if not colon or module in sys.modules or module == "ale_py" or stored_names.is_trusted(name):
        return
    if cause := stored_names.why_foreign(module, folder):
        raise stored_names.refusal(name, folder, cause, flag)
    used = UsedCode()
    used.add_import(module)
    if not any(each.startswith("gymnasium.") and each.endswith(".register") for each in used.libraries):
        raise stored_names.refusal(name, folder, "whose module does not call gymnasium.register", flag)


def _names_a_module(text: str, folder: Path) -> bool:
    """Many plain words name a module too, so without a colon only one from the folder counts."""
    plugins.search_working_folder()
    name, colon, _ = text.partition(":")
    along = [module for module, _ in sources.modules_along(name)]
    if colon and not re.fullmatch(r"cuda:\d+", text):  # a device, though torch installs a module of that name
        return bool(along)
    return any(module.file and stored_names.lies_in(module.file, folder) for module in along)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)


def _why_unsafe_path(text: str, folder: Path) -> str | None:
    """A task may write to a path or load code from it. Any word may be a path, and most then lie in the project."""
    path = Path(text)
    try:
        if path.suffix.lower() in MODEL_SUFFIXES and path.expanduser().is_file():  # which is only read
            return None
        if "://" in text or text.startswith("~") or not stored_names.lies_in(path, Path.cwd()):
            return "which leads out of the working folder"
        if text and path.exists() and stored_names.lies_in(path, folder):
            return "which is a file that came inside that folder"
    except (OSError, RuntimeError, ValueError):  # no path can be spelt so, as with the whole text of a model
        return None
    return None
