"""Reading data out of pickles and torch checkpoints without running anything that they name."""

import io
import pickle
import re
import warnings
from typing import Any

import numpy as np
import torch

from robench.errors import InputError, describe
from robench.nn.weights import Tensors

_NUMPY = r"numpy\._?core\.(multiarray|numeric)\."
_INERT = re.compile(
    r"stable_baselines3\.common\.(vec_env\.vec_normalize\.VecNormalize|running_mean_std\.RunningMeanStd)"
    r"|gym(nasium)?\.(spaces\.\w+\.[A-Z]\w*|utils\.seeding\.RandomNumberGenerator[\w.]*)"
    r"|numpy\.(ndarray|random\.[\w.]+)|collections\.(OrderedDict|deque)"
)


class Record:
    """Stands in for any expected class: it keeps what the pickle hands it, and does nothing with it."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, values: Any) -> None:
        pass


class _Dtype(Record):
    def real(self) -> np.dtype[Any]:
        if not re.fullmatch(r"[fiub]\d", self.arguments[0]):
            raise ValueError(f"arrays of type {self.arguments[0]!r} are not expected")
        dtype: np.dtype[Any] = np.dtype(self.arguments[0]).newbyteorder(self.state[1])
        return dtype


class _Array(Record):
    pass


def array(value: Any) -> Any:
    """The NumPy array that a pickled one stands for; any other value as it is."""
    if not isinstance(value, _Array):
        return value
    _, shape, dtype, fortran, data = value.state
    return _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(data, dtype.real()).reshape(shape, order=order).copy()


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if full == "numpy.dtype":
            return type("Dtype", (_Dtype,), {})
        if re.fullmatch(_NUMPY + "_reconstruct", full):
            return type("Array", (_Array,), {})
        if re.fullmatch(_NUMPY + "_frombuffer", full):
            return lambda *arguments: _from_buffer(*arguments)
        if re.fullmatch(_NUMPY + "scalar", full):
            return lambda dtype, data: np.frombuffer(data, dtype.real())[0].item()
        if full == "_codecs.encode":  # how protocol 2 spells bytes
            return lambda text, _: str.encode(text, "latin-1")
        if _INERT.fullmatch(full):
            return type(name, (Record,), {})  # a new class each time, so that a pickle can alter nothing shared
        raise InputError(f"it names the unexpected class {full:.100}, which robench will not run")


def read(content: bytes, source: object, fix: str) -> Any:
    """A pickle's content, with a `Record` in place of each object."""
    try:
        return _Reader(io.BytesIO(content)).load()
    except InputError as error:
        raise InputError(f"{source}: {error}; {fix}") from None
    except Exception as error:
        raise InputError(f"{source}: truncated, or not a pickle ({describe(error):.100}); {fix}") from None


def state_dict(content: bytes, source: object) -> Tensors:
    """The tensors of a file that `torch.save` wrote."""
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:
        raise InputError(
            f"{source}: truncated, or not a torch file of plain tensors; restore it, or for another kind of "
            "checkpoint write a function that loads it and give --agent package.module:function"
        ) from None
    if not (isinstance(loaded, dict) and all(isinstance(value, torch.Tensor) for value in loaded.values())):
        raise InputError(f"{source}: holds more than a network's weights; give --agent package.module:function")
    return {str(name): tensor.float() for name, tensor in loaded.items()}
