"""ONNX files: which inputs are observations and which are memory, and running the graph in torch and onnxruntime."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from robench.errors import InputError, describe
from robench.importers.exported import onnx_quantised, roles
from robench.importers.exported.onnx_operators import HALF, OPERATORS, QUANTISED, dtype_of, rounded_as
from robench.importers.exported.program import TOLERANCE, Observations, Program, as_declared, named_inputs
from robench.nn.graph import MAX_ROW_VALUES
from robench.nn.weights import MAX_BYTES
from robench.progress import say
from robench.specs.declaration import Declaration

# Where a network rounds, a difference in the last digit can tip a value to the next step.
HALF_TOLERANCE = 4e-3
QUANTISED_TOLERANCE = 2e-2
Run = Callable[[dict[str, Tensor], Sequence[str]], list[Tensor]]  # from inputs to the outputs of these names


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
    if np.asarray(array).dtype == np.int8:  # the type of a zero point tells the quantised range
        return torch.from_numpy(np.array(array))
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


def _needed(graph: onnx.GraphProto, outputs: Sequence[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """Find the nodes that `outputs` need, in an order in which they can run, and all the values that these read."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    earlier: dict[int, list[int]] = {}
    wanted = set(outputs)
    waiting = [makers[name] for name in outputs if name in makers]
    while waiting:
        index = waiting.pop()
        if index not in earlier:
            reads = list(_reads(graph.node[index]))
            wanted.update(reads)
            earlier[index] = [makers[name] for name in reads if name in makers]
            waiting += earlier[index]
    order = sorted(earlier)
    if any(other >= index for index in order for other in earlier[index]):
        order = list(TopologicalSorter(earlier).static_order())
    return [graph.node[index] for index in order], wanted


def _evaluate(graph: onnx.GraphProto, given: dict[str, Tensor], outputs: Sequence[str]) -> list[Tensor]:
    """Only what `outputs` need is computed, so a value head or a sampler beside them does not matter."""
    nodes, wanted = _needed(graph, outputs)
    known = {*OPERATORS, "If"}
    if missing := sorted({n.op_type for n in nodes if n.op_type not in known or n.domain not in ("", "ai.onnx")}):
        raise ValueError(f"robench does not support its operator {', '.join(missing)}")
    values = {
        each.name: _tensor(numpy_helper.to_array(each)) for each in graph.initializer if each.name in wanted
    } | given
    for node in nodes:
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


def _for_onnxruntime(original: onnx.ModelProto) -> bytes:
    """Serialise the model, with a batch around each OneHot: torch exports it for a lone index, which is refused."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    del model.graph.node[:]
    for node in original.graph.node:
        if node.op_type != "OneHot" or any(attribute.i != -1 for attribute in node.attribute):
            model.graph.node.append(node)
            continue
        own = f"{node.output[0]}/batched/"
        model.graph.node.extend(
            [
                helper.make_node("Constant", [], [own + "one"], value=numpy_helper.from_array(np.ones(1, np.int64))),
                helper.make_node("Constant", [], [own + "zero"], value=numpy_helper.from_array(np.zeros((), np.int64))),
                helper.make_node("Shape", node.input[:1], [own + "row"]),
                helper.make_node("Concat", [own + "one", own + "row"], [own + "shape"], axis=0),
                helper.make_node("Reshape", [node.input[0], own + "shape"], [own + "indices"]),
                helper.make_node("OneHot", [own + "indices", *node.input[1:]], [own + "hot"]),
                helper.make_node("Gather", [own + "hot", own + "zero"], node.output),
            ]
        )
    content: bytes = model.SerializeToString()
    return content


class _Model:
    """A graph whose inputs and outputs get their roles, one kind after the other."""

    def __init__(self, path: Path, task: Observations | None, actions: gym.Space[Any] | None, declared: Declaration):
        self.model = _load(path)
        self.graph = (onnx.inliner.inline_local_functions(self.model) if self.model.functions else self.model).graph
        stored = {tensor.name for tensor in self.graph.initializer}
        inputs = [value for value in self.graph.input if value.name not in stored]
        self.shapes = {value.name: _declared_shape(value, task) for value in inputs}
        self.types = {value.name: value.type.tensor_type.elem_type for value in inputs}
        self.sizes = {value.name: math.prod(_declared_shape(value, None)) for value in self.graph.output}
        roles.check_names(declared, self.shapes, self.sizes)

        keys = {key.name for key in task.keys or ()} if task else set()
        self.reading = roles.with_named_inputs(declared, self.shapes.keys() - keys)
        if declared.memory is None:
            self._pair_by_name(keys)
        if not declared.observation:
            self._take(observation=roles.observation_inputs(self._free_inputs(), task))
        self.seen = named_inputs({name: self.shapes[name] for name in self.reading.observation or ()}, task)
        if declared.memory is None:
            self._pair_by_proof(roles.action_size(actions))
        self.output = roles.action_output(self._probed_outputs(), actions, declared, str(path))
        self._take(output=self.output)
        self._settle_free_inputs(task)

    def _take(self, **found: Any) -> None:
        self.reading = self.reading.model_copy(update=found)

    @property
    def memory(self) -> dict[str, str]:
        """The pairs so far, in the order of the inputs."""
        pairs = self.reading.memory or {}
        return {name: pairs[name] for name in self.shapes if name in pairs}

    def _free_inputs(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape in self.shapes.items() if name not in self.reading.inputs}

    def _free_outputs(self) -> dict[str, int]:
        fed_back = set(self.memory.values()) - {
            self.reading.output,
            *roles.ACTIONS,
        }  # the last action may be memory too
        return {name: size for name, size in self.sizes.items() if name not in fed_back}

    def _pair_by_name(self, keys: set[str]) -> None:
        free = self._free_inputs()
        sizes = {name: math.prod(shape) for name, shape in free.items() if name not in (*keys, *roles.OBSERVATIONS)}
        pairs = roles.pairs_by_name(sizes, self.sizes)
        if len(pairs) < len(free) or self.reading.observation:  # one input must be left for the observation
            self._take(memory=pairs)

    def _pair_by_proof(self, action_size: int | None) -> None:
        """Pair an input with the output that carries its values on, and then the last two of a size with each other.

        One value may be a flag, and as many as the actions may be a mask or the last action. Those are not paired.
        """
        row = roles.probe_rows(self.seen.observations)[0]
        for name, shape in self._free_inputs().items():
            if math.prod(shape) not in (1, action_size):
                found = roles.carriers(partial(self._computed, row), name, self._filled(name, 0))
                if len(found) == 1:
                    self._take(memory=self.memory | {name: found[0]})
        free = {name: math.prod(shape) for name, shape in self._free_inputs().items()}
        for name, size in free.items():
            found = [output for output, other in self._free_outputs().items() if other == size]
            is_alone = len(found) == list(free.values()).count(size) == 1
            if is_alone and size not in (1, action_size) and len(self._free_outputs()) > 1:
                self._take(memory=self.memory | {name: found[0]})

    def _computed(self, row: Tensor, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Compute each output that is no memory yet, and leave out those that robench cannot."""
        inputs = self._inputs(row, given)
        outputs = {}
        for name in self._free_outputs():
            with suppress(ValueError):
                outputs[name] = _evaluate(self.graph, inputs, [name])[0]
        return outputs

    def _probed_outputs(self) -> dict[str, roles.Output]:
        results = [self._computed(row, {}) for row in roles.probe_rows(self.seen.observations)]
        declared = {name: roles.Output(size, None) for name, size in self._free_outputs().items()}
        return declared | roles.probed(results, self.seen)

    def _settle_free_inputs(self, task: Observations | None) -> None:
        """Refuse an input that matters and has no role. Without a task, it is one more part of the observation."""
        _, read = _needed(self.graph, [self.output, *self.memory.values()])
        unknown = [name for name in self._free_inputs() if name in read]
        if not unknown:
            return
        if task is None:
            self._take(observation=(*self.seen.shapes, *unknown))
            self.seen = named_inputs({name: self.shapes[name] for name in (*self.seen.shapes, *unknown)}, None)
            return
        spare = {name: size for name, size in self._free_outputs().items() if name != self.output}
        raise roles.unknown_inputs({name: math.prod(self.shapes[name]) for name in unknown}, spare, self.reading)

    def _filled(self, name: str, value: float) -> Tensor:
        return torch.full(self.shapes[name], value).to(dtype_of(self.types[name]))

    def _inputs(self, row: Tensor, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give every input a value. The mask allows every action unless it is `given`."""
        inputs = {}
        given = self.seen.of(row) | given
        for name, shape in self.shapes.items():
            if name in given:  # pixels stay floats, so that they have gradients
                dtype = torch.float32 if self.types[name] == onnx.TensorProto.UINT8 else dtype_of(self.types[name])
                value = rounded_as(given[name].to(dtype), self.types[name])
                inputs[name] = value if name in self.seen.shapes else as_declared(value, shape)
            else:
                inputs[name] = self._filled(name, (self.reading.constants or {}).get(name, name == self.reading.mask))
        return inputs

    def start(self) -> list[Tensor]:
        """Give the first memory, which is zero. A start flag comes last in it, as memory that is 1 only now."""
        flag = [] if self.reading.start is None else [self._filled(self.reading.start, 1)]
        return [*(self._filled(name, 0) for name in self.memory), *flag]

    def _advance(self, run: Run, row: Tensor, memory: list[Tensor], mask: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        flag = [] if self.reading.start is None else [self.reading.start]
        given = dict(zip([*self.memory, *flag], memory, strict=True))
        if mask is not None and self.reading.mask is not None:
            given[self.reading.mask] = mask
        output, *memory = run(self._inputs(row, given), [self.output, *self.memory.values()])
        return self.seen.first_row(output), [*memory, *(self._filled(name, 0) for name in flag)]

    def step(self, row: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        output, memory = self._advance(partial(_evaluate, self.graph), row, memory, None)
        (declared,) = (value for value in self.graph.output if value.name == self.output)
        return rounded_as(output, declared.type.tensor_type.elem_type), memory

    @property
    def tolerance(self) -> float:
        if any(node.op_type in QUANTISED for node in self.graph.node):
            return QUANTISED_TOLERANCE
        types = {*self.types.values(), *(tensor.data_type for tensor in self.graph.initializer)}
        return HALF_TOLERANCE if HALF in types else TOLERANCE

    def play(self, rows: Sequence[Tensor], masks: Tensor | None) -> list[Tensor]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        # Folding constants would build whatever huge ones the file asks for.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(_for_onnxruntime(self.model), options, ["CPUExecutionProvider"])
        types = {name: helper.tensor_dtype_to_np_dtype(number) for name, number in self.types.items()}

        def run(inputs: dict[str, Tensor], names: Sequence[str]) -> list[Tensor]:
            feed = {name: value.numpy().astype(types[name]) for name, value in inputs.items()}
            return [_tensor(result) for result in session.run(names, feed)]

        memory = self.start()
        outputs = []
        for index, row in enumerate(rows):
            output, memory = self._advance(run, row, memory, None if masks is None else masks[index])
            outputs.append(output)
        return outputs


def read(path: Path, task: Observations | None, actions: gym.Space[Any] | None, declared: Declaration) -> Program:
    model = _Model(path, task, actions, declared)
    signed = {tensor.name for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.INT8}
    products = [node for node in model.graph.node if node.op_type == "MatMulInteger" and node.input[1] in signed]
    if products and onnx_quantised.saturates():
        say(f"note: {path}: is measured as onnxruntime runs it on this CPU, which cuts large sums of 8-bit products")
    return Program(
        model.seen.observations,
        model.step,
        model.start(),
        model.play,
        "onnxruntime",
        "onnx",
        model.reading,
        model.tolerance,
    )
