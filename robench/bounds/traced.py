"""Bounds on a network that is no chain of layers, such as one step of a recurrent network from a given memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from robench.bounds import operators
from robench.bounds.engine import intersect
from robench.bounds.forms import Form, mapped
from robench.bounds.layers import Interval
from robench.errors import UnsupportedNetworkError, describe

MAX_LINEAR_INPUTS = 1024  # with more, as in an image, only intervals are used
CHUNK_SLOPES = 1024  # rows times inputs that are bounded together


class _OnForms(fx.Interpreter):
    """Runs a graph whose first input is a form. Whatever does not depend on that is computed, in double precision."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False  # which would be added to the messages of errors

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        forms: list[Form] = []
        fx.node.map_aggregate((args, kwargs), lambda value: forms.append(value) if isinstance(value, Form) else None)
        if not forms or target.__name__ == "getitem":
            return target(*args, **kwargs)
        return operators.apply(target, args, kwargs, forms[0])


class TracedBounds:
    """The operators that `function` runs on a batch of one row. Only its first argument is perturbed.

    `examples` holds a few rows of each argument: the first is traced, and the trace is checked on all.
    """

    @torch.no_grad()
    def __init__(self, function: Callable[..., Tensor], examples: Sequence[Tensor]) -> None:
        row = [example[:1] for example in examples]
        try:  # the first trace opens up torch's cells, and the second replaces what they do in place
            opened = make_fx(lambda *arguments: function(*(value.clone() for value in arguments)))(*row)
            self.graph = make_fx(torch.func.functionalize(opened))(*row)
        except Exception as error:
            raise UnsupportedNetworkError(f"the network cannot be traced ({describe(error):.120})") from None
        self.graph.graph.eliminate_dead_code()
        points, *fixed = examples
        expected, found = function(points.clone(), *fixed), self.between(points, points, fixed, None, False)[0]
        if not torch.allclose(found, expected.double(), rtol=1e-3, atol=1e-4 * float(expected.abs().max()) + 1e-6):
            raise UnsupportedNetworkError("the network computes more than tracing shows")

    def between(
        self, lower: Tensor, upper: Tensor, fixed: Sequence[Tensor], rows: Tensor | None, linear: bool
    ) -> Interval:
        """Bounds on the output, or on `rows @ output`. `fixed` holds the other arguments, with a row for each box."""
        inputs, given = lower[0].numel(), [lower, upper, *fixed, *([] if rows is None else [rows])]

        def for_all_rows(linear: bool) -> Interval:
            one_row = partial(self._one_row, linear, rows is not None)
            size = max(1, CHUNK_SLOPES // inputs if linear else (1 << 18) // inputs)
            low, high = torch.vmap(one_row, chunk_size=size)(*(values.double() for values in given))
            return low, high

        found = for_all_rows(False)
        return intersect(found, for_all_rows(True)) if linear and inputs <= MAX_LINEAR_INPUTS else found

    def _one_row(self, linear: bool, with_matrix: bool, lower: Tensor, upper: Tensor, *rest: Tensor) -> Interval:
        box = Form.of_box(lower[None], upper[None], linear)
        output = _OnForms(self.graph).run(box, *(values[None] for values in rest[: len(rest) - with_matrix]))
        output = output if isinstance(output, Form) else box.constant(output)
        if with_matrix:
            output = mapped(lambda x: x @ rest[-1].T, output, sizes=lambda x: x @ rest[-1].abs().T)
        low, high = output.interval
        return low[0], high[0]
