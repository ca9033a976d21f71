"""One form for every policy that arrives as a program, and how a flat row becomes its inputs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from robench.importers.exported.tracing import StepFunction
from robench.specs.task import ObservationKey

Keys = tuple[ObservationKey, ...]


class Observations(NamedTuple):
    """What a policy takes: rows of `shape`, which join the parts `keys` of a Dict, if it is one."""

    shape: tuple[int, ...]
    keys: Keys | None = None


class Program(NamedTuple):
    """`step` maps a row and the memory to the output and the next memory, which starts as `memory`.

    `play` gives the outputs for the rows of one episode, as the owner's own library computes them.
    """

    observations: Observations
    step: StepFunction
    memory: list[Tensor]
    play: Callable[[Sequence[Tensor]], list[Tensor]]
    library: str
    format: str


def parts_of(row: Tensor, keys: Keys) -> dict[str, Tensor]:
    """A Dict observation from its flat row. Discrete parts are whole numbers again."""
    parts = {}
    for key, part in zip(keys, row.split([key.size for key in keys]), strict=True):
        if key.choices:
            starts = key.starts or (0,) * len(key.choices)
            blocks = zip(part.split(list(key.choices)), starts, strict=True)
            part = torch.stack([block.argmax() + start for block, start in blocks])
        parts[key.name] = part.reshape(key.shape)
    return parts


def as_declared(values: Tensor, shape: Sequence[int]) -> Tensor:
    """One row's `values` in the shape that a program declares. A batch that is fixed above 1 repeats them."""
    if values.numel() == math.prod(shape):
        return values.reshape(tuple(shape))
    return values.reshape(1, *shape[1:]).expand(tuple(shape)).contiguous()


def row_shape(declared: Sequence[int], known: Sequence[int] | None) -> tuple[int, ...]:
    """One row of an input of the `declared` shape: `known`, the task's, if it can be that."""
    sizes = [size for size in declared if size != 1]
    if known is not None and [size for size in known if size != 1] in (sizes, [s for s in declared[1:] if s != 1]):
        return tuple(known)
    row = tuple(declared[1:] or declared)
    return row[1:] if len(row) == 2 and row[0] == 1 else row  # a sequence of one step


def declared_observations(inputs: dict[str, tuple[int, ...]], task: Observations | None, keyed: bool) -> Observations:
    """For a program with these named inputs: one flat array, or with `keyed` the parts of a Dict."""
    if not keyed:
        shape = row_shape(next(iter(inputs.values())), task.shape if task else None)
        return Observations(shape, task.keys if task and task.shape == shape else None)
    theirs = {key.name: key for key in task.keys} if task and task.keys else {}
    if (
        task
        and theirs.keys() >= inputs.keys()
        and all(row_shape(shape, theirs[name].shape) == theirs[name].shape for name, shape in inputs.items())
    ):
        return task
    keys = tuple(ObservationKey(name=name, shape=row_shape(inputs[name], None)) for name in sorted(inputs))
    return Observations((sum(key.size for key in keys),), keys)
