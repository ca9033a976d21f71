"""Finding the Python state that a task's code can reach and that its snapshots do not hold.

That is module variables, class attributes, closures, default arguments, slots and attributes left out of the snapshot.
The task's own code is followed from name to name. That of installed libraries is not.
"""

import dis
import inspect
import logging
import pickle
import random
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, GeneratorType, GenericAlias, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
import torch

from robench.envs import Env, snapshots
from robench.envs.wrappers import Meter

TRUSTED_PACKAGES = {"gymnasium", "ale_py", "robench"}  # whose tasks and wrappers are tested to repeat from snapshots
LARGE = 10_000  # anything with more items is compared only now and then, and its items are not looked into
_IMMUTABLE = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc, GenericAlias)
_NOT_STATE = (*_IMMUTABLE, TypeVar, logging.Logger, Meter, gym.envs.registration.EnvSpec)
_SIMULATORS = ("MjData", "ALEInterface")  # snapshots hold these in the simulators' own ways
# Attributes that Python and Gymnasium keep for themselves, some of which are filled in when first asked for.
_BOOKKEEPING = {"_cached_spec", "__slotnames__", "__annotations__", "__orig_bases__", "_abc_impl"}


class Place(NamedTuple):
    """Somewhere that a task could keep state."""

    name: str
    read: Callable[[], object]
    first_value: object
    large: bool

    def has_changed(self) -> bool:
        try:
            return bool(self.read() != self.first_value)
        except (ValueError, RuntimeError):  # an array was replaced by another, and the two cannot be compared
            return True


def has_own_code(env: Env) -> bool:
    """Whether any class or function of the task is from neither Gymnasium, ALE nor robench."""
    packages = {_package(type(layer).__module__) for layer in snapshots.layers(env)}
    return not packages <= TRUSTED_PACKAGES or OutsideState(env).has_own_code


class OutsideState:
    """Every such place, with what it holds now.

    Whatever `env` shares with the `twin`, another copy of the task, counts as outside even if snapshots hold it.
    """

    def __init__(self, env: Env, twin: "OutsideState | None" = None) -> None:
        layers = list(snapshots.layers(env))
        self.places: list[Place] = []
        self.has_own_code = False
        self._packages = {_package(type(layer).__module__) for layer in layers} - TRUSTED_PACKAGES
        self._seen: dict[tuple[int, bool], object] = {(id(x), saved): x for x in layers for saved in (False, True)}
        self._queue: deque[tuple[str, object, bool]] = deque()
        self._variables: set[tuple[int, str]] = set()
        for layer in layers:
            self._add_layer(layer)
        while self._queue:
            name, thing, saved = self._queue.popleft()
            saved = saved and (twin is None or (id(thing), True) not in twin._seen)
            if (id(thing), saved) not in self._seen:
                self._seen[id(thing), saved] = thing
                self._visit(name, thing, saved)

    def changed(self, with_large: bool) -> str | None:
        """The name of a place that no longer holds what it did."""
        places = (place for place in self.places if with_large or not place.large)
        return next((place.name for place in places if place.has_changed()), None)

    def _is_own(self, module: str | None) -> bool:
        return module is not None and (_package(module) in self._packages or not _is_library(module))

    def _follow(self, name: str, thing: object, saved: bool = False) -> None:
        """Look at `thing` later. If a snapshot has `saved` it, only the code that it refers to matters."""
        if not isinstance(thing, _NOT_STATE):
            self._queue.append((name, thing, saved))

    def _watch(self, name: str, read: Callable[[], object], size: int = 0) -> None:
        self.places.append(Place(name, read, read(), size > LARGE))

    def _watch_variable(self, name: str, read: Callable[[], object]) -> None:
        self._watch(name, lambda: (read(),))  # in a tuple, a value that is still the same object is not compared
        self._follow(name, read())

    def _add_layer(self, layer: Any) -> None:
        kind, saved = type(layer), snapshots._changing(layer)
        self._follow(kind.__name__, kind)
        is_own = self._is_own(kind.__module__)
        for key, value in vars(layer).items():
            name = f"{kind.__name__}.{key}"
            if key in saved:
                self._follow(name, value, saved=True)
            elif key not in _BOOKKEEPING and (is_own or callable(value) or isinstance(value, gym.Space)):
                self._watch_variable(name, partial(vars(layer).get, key))
        self._add_slots(kind.__name__, layer, saved=False)
        if is_own and hasattr(kind, "snapshot_attributes"):
            self._watch(f"a new attribute of {kind.__name__}", lambda: vars(layer).keys() - {*saved, *_BOOKKEEPING})

    def _add_slots(self, name: str, thing: object, saved: bool) -> None:
        for kind in type(thing).__mro__:
            for key, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(slot, MemberDescriptorType) and saved:
                    self._follow(f"{name}.{key}", getattr(thing, key, None), saved)
                elif isinstance(slot, MemberDescriptorType):
                    self._watch_variable(f"{name}.{key}", partial(getattr, thing, key, None))

    def _visit(self, name: str, thing: Any, saved: bool) -> None:
        if isinstance(thing, type):
            self._visit_class(thing)
        elif isinstance(thing, FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, staticmethod | classmethod):
            self._follow(name, thing.__func__)
        elif isinstance(thing, property):
            self._follow(name, (thing.fget, thing.fset))
        elif isinstance(thing, partial):
            self._follow(name, (thing.func, thing.args, thing.keywords), saved)
        elif inspect.isroutine(thing) and hasattr(thing, "__self__"):
            self._follow(name, (thing.__self__, getattr(thing, "__func__", None)), saved)
        elif not _holds_no_data(thing):
            self._visit_data(name, thing, saved)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if self._is_own(base.__module__):
                self.has_own_code = True
                self._watch(f"a class attribute of {base.__name__}", partial(_attributes, base))
                for key, value in _attributes(base).items():
                    self._follow(f"{base.__name__}.{key}", value)
            elif issubclass(base, gym.Env):  # one of its methods may have been replaced
                self._follow(base.__name__, tuple(x for x in vars(base).values() if isinstance(x, FunctionType)))

    def _visit_function(self, function: FunctionType) -> None:
        name, variables = function.__qualname__, function.__globals__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_own(variables.get("__name__", "__main__")):  # a library's decorator may hold the task's code
            self._follow(name, tuple(x for x in map(_contents, cells.values()) if isinstance(x, FunctionType)))
            return
        self.has_own_code = True
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._follow(f"a default argument of {name}", defaults)
        self._follow(f"an attribute of {name}", vars(function))
        for key, cell in cells.items():
            self._watch_variable(f"the variable {key} of {name}", partial(_contents, cell))

        global_names, words = _names_in(function.__code__)
        named = words if "globals" in global_names else global_names
        self._add_module_variables(variables, named)
        imported = map(sys.modules.get, words)  # by an import statement inside the function
        reached = (*map(variables.get, named), *map(_contents, cells.values()), *imported)
        modules = [module for module in reached if isinstance(module, ModuleType)]
        for module in modules:  # the list grows by the modules that are named through these
            if self._is_own(module.__name__):
                self._add_module_variables(vars(module), [word for word in words if word in vars(module)])
                inner = map(vars(module).get, words)
                modules += [other for other in inner if isinstance(other, ModuleType) and other not in modules]

    def _add_module_variables(self, variables: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if (id(variables), name) not in self._variables:
                self._variables.add((id(variables), name))
                self._watch_variable(f"the module variable {name}", partial(variables.get, name))

    def _visit_data(self, name: str, thing: Any, saved: bool) -> None:
        self._follow(name, type(thing))
        if isinstance(thing, dict | list | tuple | set | frozenset | deque):
            if not saved and not isinstance(thing, tuple | frozenset):
                self._watch(name, partial(_items, thing), len(thing))
            for item in (thing.values() if isinstance(thing, dict) else thing) if len(thing) <= LARGE else ():
                self._follow(name, item, saved)
        elif not saved:
            self._watch_contents(name, thing)
        if hasattr(thing, "__dict__"):
            if not saved:
                self._watch(name, partial(_attributes, thing))
            for key, value in _attributes(thing).items():
                self._follow(f"{name}.{key}", value, saved)
        self._add_slots(name, thing, saved)

    def _watch_contents(self, name: str, thing: Any) -> None:
        """Watch what an object holds that is not among its attributes."""
        if isinstance(thing, np.ndarray):
            self._watch(name, thing.tobytes, thing.size)
        elif isinstance(thing, torch.Tensor):
            self._watch(name, lambda: thing.detach().cpu().double().numpy().tobytes(), thing.numel())
        elif isinstance(thing, torch.Generator):
            self._watch(name, lambda: thing.get_state().numpy().tobytes())
        elif isinstance(thing, np.random.Generator):
            self._watch(name, lambda: pickle.dumps(thing.bit_generator.state))
        elif isinstance(thing, GeneratorType):
            self._watch(name, lambda: (frame := thing.gi_frame) and (frame.f_lasti, dict(frame.f_locals)))
        elif isinstance(thing, random.Random | np.random.RandomState) or not hasattr(thing, "__dict__"):
            with suppress(Exception):  # what cannot be pickled is left to the checks by repetition
                self._watch(name, partial(pickle.dumps, thing), len(pickle.dumps(thing)))


def _holds_no_data(thing: object) -> bool:
    """Modules count among these, since they are looked into by way of the functions that name them."""
    is_accessor = (
        hasattr(type(thing), "__get__") and _is_library(type(thing).__module__) and not hasattr(thing, "__dict__")
    )
    return is_accessor or isinstance(thing, ModuleType) or type(thing).__name__ in _SIMULATORS


def _attributes(thing: object) -> dict[str, object]:
    return {key: value for key, value in vars(thing).items() if key not in _BOOKKEEPING}


def _items(container: Any) -> list[object]:
    return list(container.items() if isinstance(container, dict) else container)


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The global variables that `code` uses; and all its names, with its strings, which `getattr` may take as names."""
    global_names = [step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname]
    words = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_words = _names_in(constant)
            global_names, words = global_names + inner_globals, words + inner_words
        elif isinstance(constant, str) and constant.isidentifier():
            words.append(constant)
    return global_names, words


def _package(module: str) -> str:
    return module.partition(".")[0]


@cache
def _is_library(module: str) -> bool:
    """Whether `module` is trusted, part of Python, or installed."""
    if _package(module) in TRUSTED_PACKAGES | sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module) or sys.modules.get(_package(module)), "__file__", None)
    folders = [sysconfig.get_path("purelib"), site.getusersitepackages(), *site.getsitepackages()]
    return module != "__main__" and file is not None and any(map(Path(file).is_relative_to, folders))
