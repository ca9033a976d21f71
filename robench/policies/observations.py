"""From observations as their owner holds them to the batch that a policy takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robench.errors import InputError
from robench.specs.task import ObservationKey


def as_batch(
    observations: Any, shape: tuple[int, ...], keys: Sequence[ObservationKey] | None
) -> tuple[NDArray[np.float32], bool]:
    """The batch (rows, *shape), and whether `observations` was a single one."""
    if not isinstance(observations, Mapping):
        return _shaped(observations, shape, "observations")
    if keys is None:
        raise InputError(f"the agent takes one array of shape {shape}, not a dict; flatten the observation")
    if missing := [key.name for key in keys if key.name not in observations]:
        raise InputError(f"the observations lack the key {missing[0]!r}; give {', '.join(key.name for key in keys)}")
    parts = [_shaped(observations[key.name], key.shape, f"observations[{key.name!r}]") for key in keys]
    flat = [_flat(part, key) for (part, _), key in zip(parts, keys, strict=True)]
    if len({len(part) for part in flat}) > 1:
        raise InputError("the observations' keys hold different numbers of rows; give as many for each")
    return np.concatenate(flat, axis=1), all(single for _, single in parts)


def _shaped(values: Any, shape: tuple[int, ...], what: str) -> tuple[NDArray[np.float32], bool]:
    array = np.array(values, np.float32)
    if len(shape) == 3 and array.shape[-3:] != shape and array.shape[-3:] == (*shape[1:], shape[0]):
        array = np.ascontiguousarray(np.moveaxis(array, -1, -3))  # an image with its channels last
    if array.shape == shape:
        return array[None], True
    if array.shape[1:] == shape or (shape == () and array.shape[1:] == (1,)):
        return array, False
    raise InputError(f"{what} of shape {array.shape}; give one of shape {shape}, or a batch of them")


def _flat(part: NDArray[np.float32], key: ObservationKey) -> NDArray[np.float32]:
    columns = part.reshape(len(part), -1)
    if key.choices is None:
        return columns
    starts = key.starts or (0,) * len(key.choices)
    one_hot = [
        column[:, None] == np.arange(start, start + count)
        for column, start, count in zip(columns.T, starts, key.choices, strict=True)
    ]
    if not all(block.any(axis=1).all() for block in one_hot):
        raise InputError(f"observations[{key.name!r}] holds a value that is none of its choices; check the task")
    return np.concatenate(one_hot, axis=1).astype(np.float32)
