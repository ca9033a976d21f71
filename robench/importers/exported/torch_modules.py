"""TorchScript, `torch.export` programs and plain modules: how to call one, and where it keeps its memory.

Memory is either passed along, as in `action, state = module(observation, state)`, or kept in attributes.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from robench.errors import describe
from robench.importers.exported import attributes
from robench.importers.exported.program import Observations, Program, as_declared, declared_observations, parts_of
from robench.progress import warn

START_METHODS = ("initial_state", "get_initial_state", "init_state", "init_hidden")
RESET_METHODS = ("reset", "reset_memory")
LONG_EPISODE = 2000  # steps within which a counter must show its effect


class Call(NamedTuple):
    """How a module is called. `shapes` are those of its observation: by key for a dict, and under "" otherwise."""

    observations: Observations
    shapes: dict[str, tuple[int, ...]]
    first: tuple[Any, ...] = ()  # the arguments after the observation, in an episode's first step

    @property
    def keyed(self) -> bool:
        return "" not in self.shapes

    def __call__(self, module: nn.Module, row: Tensor, passed: Sequence[Any]) -> tuple[Tensor, tuple[Any, ...]]:
        """The output, and whatever the module returns after it."""
        parts = parts_of(row, self.observations.keys) if self.observations.keys and self.keyed else {"": row}
        given = {name: as_declared(parts[name].clone(), shape) for name, shape in self.shapes.items()}
        result = module(given if self.keyed else given[""], *passed)
        output, *rest = result if isinstance(result, tuple | list) else [result]
        if not isinstance(output, Tensor):
            raise ValueError(f"it gives a {type(output).__name__}, not a tensor")
        name = next(iter(given))
        return output[0] if given[name].numel() > parts[name].numel() else output, tuple(rest)


def frozen_copy(module: nn.Module) -> nn.Module:
    """A copy in single precision and evaluation mode, with its memory reset if it has a method for that."""
    twin = copy.deepcopy(module).cpu().float()
    for part in twin.modules():
        part.training = False
    for parameter in twin.parameters():
        parameter.detach_()
    for name in RESET_METHODS:
        with suppress(Exception):  # it may be absent, or mean something else
            getattr(twin, name)()
    return twin


def _scripted_arguments(module: Any) -> list[Any]:
    return list(module.forward.schema.arguments[2:])  # after self and the observation


def _further_arguments(module: nn.Module) -> int:
    """How many arguments `forward` takes after the observation."""
    if isinstance(module, torch.jit.ScriptModule):
        return len(_scripted_arguments(module))
    kinds = [parameter.kind for parameter in inspect.signature(module.forward).parameters.values()]
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1


def _takes_none(module: nn.Module, count: int) -> bool:
    """TorchScript would take None for a tensor, and only fail on using it."""
    arguments = _scripted_arguments(module) if isinstance(module, torch.jit.ScriptModule) else []
    return all(isinstance(argument.type, torch.OptionalType) for argument in arguments[:count])


def _first_arguments(module: nn.Module) -> Iterator[tuple[Any, ...]]:
    """What a module may want as its first memory: its own, nothing, or zeros in the shape of its recurrent layers."""
    if (count := _further_arguments(module)) > 0:
        for name in START_METHODS:
            for batch in ((1,), ()):
                with suppress(Exception):
                    start = getattr(module, name)(*batch)
                    yield tuple(start) if count > 1 and isinstance(start, tuple | list) else (start,)
    yield ()
    recurrences = [weight for name, weight in module.named_parameters() if "weight_hh" in name]
    for used in range(1, count + 1):
        if _takes_none(module, used):
            yield (None,) * used
        for hidden in dict.fromkeys(weight.shape[1] for weight in recurrences):
            for shape in ((len(recurrences), 1, hidden), (1, hidden), (len(recurrences), hidden)):
                yield tuple(torch.zeros(shape) for _ in range(used))
                yield ((torch.zeros(shape), torch.zeros(shape)),)


def _guessed_observations(module: nn.Module) -> list[Observations]:
    """Without a task, the inputs may be as many as a layer takes or a normaliser holds."""
    tensors = [*module.parameters(), *module.buffers()]
    sizes = [tensor.shape[-1] for tensor in tensors if tensor.dim() == 2]
    sizes += [len(tensor) for tensor in tensors if tensor.dim() == 1 and len(tensor) > 1]
    return [Observations((size,)) for size in dict.fromkeys(sizes)]


def _calls(module: nn.Module, task: Observations | None) -> Iterator[Call]:
    candidates = [task] if task else _guessed_observations(module)
    if task and len(task.shape) == 3 and task.shape[2] < task.shape[0]:
        candidates.append(Observations((task.shape[2], *task.shape[:2])))  # the image with its channels first
    for leading in ((1,), (1, 1), ()):  # a batch, a batch of sequences, or one observation
        for seen in candidates:
            for first in _first_arguments(module):
                if seen.keys:
                    yield Call(seen, {key.name: (*leading, *key.shape) for key in seen.keys}, first)
                yield Call(seen, {"": (*leading, *seen.shape)}, first)


def _probe(call: Call) -> Tensor:
    return torch.rand(call.observations.shape, generator=torch.Generator().manual_seed(0))


def find_call(module: nn.Module, task: Observations | None) -> Call:
    """The first way of calling `module` that works. Raises ValueError with the plainest one's error if none does."""
    errors: list[Exception] = []
    for call in _calls(module, task):
        try:
            call(copy.deepcopy(module), _probe(call), copy.deepcopy(call.first))
        except Exception as error:
            errors.append(error)
        else:
            return call
    if task is None or not errors:
        raise ValueError("the shape of its observations is unknown without its task, which env= gives")
    last_line = str(errors[0]).strip().rpartition("\n")[2]  # TorchScript puts a whole traceback first
    raise ValueError(f"it fails on observations of shape {[*task.shape]} ({last_line or describe(errors[0]):.160})")


def _passed_along(module: nn.Module, call: Call, most: int) -> int:
    """How many of the module's last results go back in as its next arguments."""
    _, rest = call(copy.deepcopy(module), _probe(call), copy.deepcopy(call.first))
    for count in range(min(most, len(rest)), 0, -1):
        if call.first and count != len(call.first):
            continue
        with suppress(Exception):
            _, again = call(copy.deepcopy(module), _probe(call), rest[-count:])
            if [leaf.shape for leaf in tree_leaves(again[-count:])] == [x.shape for x in tree_leaves(rest[-count:])]:
                return count
    if call.first:
        raise ValueError("it takes more than an observation, and does not return the rest as its next memory")
    return 0


class _Stepping:
    """A module as a pure function of a row and a flat list of memory tensors."""

    def __init__(self, module: nn.Module, call: Call, most_passed: int) -> None:
        self.module, self.call, self.passed = module, call, _passed_along(module, call, most_passed)
        twin = copy.deepcopy(module)
        kept = attributes.changed_by(lambda: self._episode(twin, [_probe(call), 1 - 3 * _probe(call)]), twin)
        if plain := [slot.name for slot, value in kept.items() if not all(map(torch.is_tensor, tree_leaves(value)))]:
            raise ValueError(f"it keeps memory in {plain[0]}, which is no tensor")
        self.slots = list(kept)
        _, later = self._advance(copy.deepcopy(module), _probe(call), copy.deepcopy(call.first))
        self.later, self.structure = tree_flatten(later)
        self.start = call.first, [slot.get(module) for slot in self.slots]

    def _advance(self, module: nn.Module, row: Tensor, passed: Sequence[Any]) -> tuple[Tensor, Any]:
        output, rest = self.call(module, row, passed)
        return output, (rest[len(rest) - self.passed :], [slot.get(module) for slot in self.slots])

    def _episode(self, module: nn.Module, rows: Sequence[Tensor]) -> list[Tensor]:
        passed, outputs = copy.deepcopy(self.call.first), []
        for row in rows:
            output, rest = self.call(module, row, passed)
            passed = rest[len(rest) - self.passed :]
            outputs.append(output.clone())
        return outputs

    def play(self, rows: Sequence[Tensor]) -> list[Tensor]:
        return self._episode(copy.deepcopy(self.module), rows)

    def _from(self, twin: nn.Module, row: Tensor, state: Any) -> tuple[Tensor, list[Tensor]]:
        passed, kept = tree_map_only(Tensor, torch.clone, state)
        for slot, value in zip(self.slots, kept, strict=True):
            slot.set(twin, value)
        with torch.backends.mkldnn.flags(enabled=False):  # which would hide an LSTM in one operator
            output, state = self._advance(twin, row, passed)
        return output, tree_leaves(state)

    def program(self, kind: str) -> Program:
        twin, given = copy.deepcopy(self.module), tree_leaves(self.start)

        def step(row: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            return self._from(twin, row, tree_unflatten(memory, self.structure))

        def step_or_begin(row: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            """For a module that makes its own first memory. The last entry tells whether it has begun."""
            (output, later), (first_output, first) = step(row, memory[:-1]), self._from(twin, row, self.start)
            pairs = zip([output, *later], [first_output, *first], strict=True)
            output, *chosen = (torch.where(memory[-1] > 0, *pair) for pair in pairs)
            return output, [*chosen, torch.ones(())]

        memory, function = [torch.zeros_like(part) for part in self.later], step
        row = _probe(self.call)  # TorchScript compiles on its first call, which it cannot do while it is recorded
        (ours, after), (theirs, expected) = step(row, memory), self._from(twin, row, self.start)
        if [getattr(part, "shape", None) for part in given] == [part.shape for part in self.later]:
            memory = given
        elif not all(map(torch.allclose, [ours, *after], [theirs, *expected])):
            memory, function = [*memory, torch.zeros(())], step_or_begin
        return Program(self.call.observations, function, memory, self.play, "torch", kind)


def needs_tracing(module: nn.Module, task: Observations) -> bool:
    """Whether `module` is more than a plain function of a batch of flat observations."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()) or _is_exported(module):
        return True
    try:
        twin = frozen_copy(module)
        call = find_call(twin, task)
        is_plain = call.shapes == {"": (1, *task.shape)} and not call.first
        return not is_plain or bool(_passed_along(twin, call, _further_arguments(twin))) or _remembers(twin, call)
    except Exception:  # the reader of plain modules says what is wrong
        return False


def _remembers(module: nn.Module, call: Call) -> bool:
    """Whether calls change attributes of `module` that matter to its outputs, unlike a cache or a statistic."""
    rows = _probe(call), 1 - 3 * _probe(call)
    fresh = [call(copy.deepcopy(module), row, ())[0] for row in rows]
    if not attributes.changed_by(lambda: [call(module, row, ()) for row in rows], module):
        return False
    return any(not torch.equal(call(module, rows[step % 2], ())[0], fresh[step % 2]) for step in range(LONG_EPISODE))


def _is_exported(module: nn.Module) -> bool:
    """Whether it is what an exported program's `module()` gives."""
    return isinstance(module, torch.fx.GraphModule) and hasattr(module, "_in_spec")


def _exported_call(module: Any, task: Observations | None) -> Call:
    """An exported program declares its inputs. A size that was left open keeps the example's."""
    examples = [node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"]
    if not all(isinstance(example, Tensor) for example in examples):
        raise ValueError("it takes inputs that are no tensors")
    shapes = [[size if isinstance(size, int) else 1 for size in example.shape] for example in examples]
    zeros = [torch.zeros(shape, dtype=example.dtype) for shape, example in zip(shapes, examples, strict=True)]
    (seen, *first), keywords = tree_unflatten(zeros, module._in_spec)
    if keywords:
        raise ValueError("it was exported with keyword arguments, and robench passes positional ones")
    declared = {name: tuple(part.shape) for name, part in (seen if isinstance(seen, dict) else {"": seen}).items()}
    return Call(declared_observations(declared, task, isinstance(seen, dict)), declared, tuple(first))


@torch.no_grad()
def read(module: nn.Module, task: Observations | None, origin: str) -> Program:
    """Raises ValueError for a module that robench cannot call."""
    twin = frozen_copy(module)
    if _is_exported(module):
        stepping, kind = _Stepping(twin, call := _exported_call(module, task), len(call.first)), "torch.export"
    else:
        stepping = _Stepping(twin, find_call(twin, task), _further_arguments(twin))
        kind = "torchscript" if isinstance(module, torch.jit.ScriptModule) else "module"
    used = [slot.name for slot in stepping.slots if any(x is not None and x.any() for x in tree_leaves(slot.get(twin)))]
    if used and not any(hasattr(twin, name) for name in RESET_METHODS):
        warn(
            f"{origin}: its memory {used[0]} is not zero, and every episode will start from it; if that is left from "
            "earlier calls, clear it first, or give the module a reset() method"
        )
    return stepping.program(kind)
