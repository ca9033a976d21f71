"""ONNX files: which inputs are observations and which are memory, and running the graph in torch and onnxruntime."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from robench.errors import InputError, describe
from robench.importers.exported.onnx_operators import OPERATORS, dtype_of
from robench.importers.exported.program import Observations, Program, as_declared, declared_observations, parts_of
from robench.nn.graph import MAX_ROW_VALUES
from robench.nn.weights import MAX_BYTES
from robench.progress import say

# Of several outputs, the action is the first that has such a name, or else the first of all.
ACTION_NAMES = (r"determ.*act", r"mean|(\b|_)(mu|loc)(\b|_)", r"logit|(\b|_)q_?val", r"act")
_DIRECTIONS = {"in", "out", "input", "output", "ins", "outs", "next", "new", "prev", "initial", "final", "n", "0", "1"}


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it holds no graph")
    except Exception as error:
        raise InputError(f"{path}: truncated, or not ONNX ({describe(error):.100}); export it again") from None
    if 4 * sum(math.prod(tensor.dims) for tensor in model.graph.initializer) > MAX_BYTES:
        raise InputError(
            f"{path}: its tensors take more than the limit of {MAX_BYTES >> 30} GB; export the policy alone"
        )
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise InputError(
            f"{path}: cannot read its weights from another file ({describe(error):.200}); put that beside it"
        ) from None
    return model


def _tensor(array: Any) -> Tensor:
    kind = np.asarray(array).dtype.kind
    return torch.from_numpy(np.array(array, bool if kind == "b" else np.int64 if kind in "iu" else np.float32))


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _tensor(numpy_helper.to_array(value))
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode() for text in value]
    return value.decode() if isinstance(value, bytes) else value


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _evaluate(graph: onnx.GraphProto, given: dict[str, Tensor], outputs: Sequence[str]) -> list[Tensor]:
    """Only what `outputs` need is computed, so a value head or a sampler beside them does not matter."""
    wanted, nodes = set(outputs), []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(_reads(node))
            nodes.append(node)
    known = {*OPERATORS, "If"}
    if missing := sorted({n.op_type for n in nodes if n.op_type not in known or n.domain not in ("", "ai.onnx")}):
        raise ValueError(f"robench does not support its operator {', '.join(missing)}")
    values = {
        each.name: _tensor(numpy_helper.to_array(each)) for each in graph.initializer if each.name in wanted
    } | given
    for node in reversed(nodes):
        try:
            values.update(zip(node.output, _apply(node, values), strict=False))
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"its operator {node.op_type} fails: {error}") from None
    return [values[name] for name in outputs]


def _apply(node: onnx.NodeProto, values: dict[str, Tensor]) -> Sequence[Tensor]:
    inputs = [values[name] if name else None for name in node.input]
    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    if node.op_type == "If":
        branch = attributes["then_branch" if inputs[0] else "else_branch"]
        return _evaluate(branch, values, [output.name for output in branch.output])
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    results = OPERATORS[node.op_type](*inputs, **attributes)
    return results if isinstance(results, tuple | list) else [results]


def _declared_shape(value: onnx.ValueInfoProto, task: Observations | None) -> tuple[int, ...]:
    """An open size is a batch or a sequence, of one. Where the last is open too, it is the task's."""
    sizes = [size.dim_value for size in value.type.tensor_type.shape.dim]
    if task and not task.keys and len(sizes) > 1 and not any(sizes[1:]):
        sizes[-len(task.shape) :] = task.shape
    if math.prod(shape := tuple(max(size, 1) for size in sizes)) > MAX_ROW_VALUES:
        raise ValueError(f"its input {value.name} has more than the limit of {MAX_ROW_VALUES} values")
    return shape


def _stem(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z]+|\d+", name.lower()) if word not in _DIRECTIONS]


def _memory_pairs(inputs: dict[str, tuple[int, ...]], outputs: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """For each input that is memory, the output that gives its next value. Names decide, and else shapes and order."""
    pairs: dict[str, str] = {}
    for by_name in (True, False):
        for name, shape in inputs.items():
            group = [
                [other for other, size in side.items() if math.prod(size) == math.prod(shape) and other not in taken
                 and (not by_name or _stem(other) == _stem(name))]
                for side, taken in ((inputs, set(pairs)), (outputs, set(pairs.values())))
            ]  # fmt: skip
            if name not in pairs and len(group[0]) == len(group[1]):
                pairs.update(zip(*group, strict=True))
    return pairs


class _Model:
    def __init__(self, path: Path, task: Observations | None) -> None:
        model = _load(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        # Folding constants would build whatever huge ones the file asks for.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.graph = (onnx.inliner.inline_local_functions(model) if model.functions else model).graph
        stored = {tensor.name for tensor in self.graph.initializer}
        inputs = [value for value in self.graph.input if value.name not in stored]
        self.shapes = {value.name: _declared_shape(value, task) for value in inputs}
        self.types = {value.name: value.type.tensor_type.elem_type for value in inputs}
        outputs = {value.name: _declared_shape(value, None) for value in self.graph.output}

        keys = [key.name for key in task.keys if key.name in self.shapes] if task and task.keys else []
        seen = keys or [next((name for name in self.shapes if "obs" in name.lower()), inputs[0].name)]
        named = (name for pattern in ACTION_NAMES for name in outputs if re.search(pattern, name.lower()))
        self.action = next(named, next(iter(outputs)))
        others = {name: shape for name, shape in outputs.items() if name != self.action}
        self.memory = _memory_pairs({name: shape for name, shape in self.shapes.items() if name not in seen}, others)
        self.seen = {name: shape for name, shape in self.shapes.items() if name not in self.memory}
        self.keyed = len(self.seen) > 1 or bool(keys and task and task.shape != self.shapes[keys[0]][1:])
        self.observations = declared_observations(self.seen, task, self.keyed)
        if len(others) > len(self.memory):
            say(f"note: {path}: of its outputs, {self.action!r} is taken as the action")
        self.open_session = lambda: onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def start(self) -> list[Tensor]:
        return [torch.zeros(self.shapes[name], dtype=dtype_of(self.types[name])) for name in self.memory]

    def _inputs(self, row: Tensor, memory: Sequence[Tensor]) -> dict[str, Tensor]:
        keys = self.observations.keys
        parts = parts_of(row, keys) if keys and self.keyed else dict.fromkeys(self.seen, row)
        given = {name: parts[name] for name in self.seen} | dict(zip(self.memory, memory, strict=True))
        for name in given:  # pixels stay floats, so that they have gradients
            dtype = torch.float32 if self.types[name] == onnx.TensorProto.UINT8 else dtype_of(self.types[name])
            given[name] = as_declared(given[name].to(dtype), self.shapes[name])
        return given

    def _first_row(self, output: Tensor) -> Tensor:
        name, shape = next(iter(self.seen.items()))
        keys = {key.name: key.shape for key in self.observations.keys or ()} if self.keyed else {}
        return output[0] if math.prod(shape) > math.prod(keys.get(name, self.observations.shape)) else output

    def step(self, row: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        output, *memory = _evaluate(self.graph, self._inputs(row, memory), [self.action, *self.memory.values()])
        return self._first_row(output), memory

    def play(self, rows: Sequence[Tensor]) -> list[Tensor]:
        session, memory, outputs = self.open_session(), self.start(), []
        for row in rows:
            given = self._inputs(row, memory).items()
            feed = {
                name: value.numpy().astype(helper.tensor_dtype_to_np_dtype(self.types[name])) for name, value in given
            }
            output, *memory = map(_tensor, session.run([self.action, *self.memory.values()], feed))
            outputs.append(self._first_row(output))
        return outputs


def read(path: Path, task: Observations | None) -> Program:
    """Memory starts at zero."""
    model = _Model(path, task)
    return Program(model.observations, model.step, model.start(), model.play, "onnxruntime", "onnx")
