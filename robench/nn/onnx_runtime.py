"""onnxruntime as one operator of a graph. So a model that robench cannot rebuild is stored and sent like any other.

The operator's result is onnxruntime's, for one row at a time. Its gradient is that of `guide`, a tensor of the
result's size that approximates it. A constant guide leaves it without a gradient, and attacks then take differences.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from robench.errors import require_extra

NAME = "onnxruntime.default"


class Session:
    """A serialised model, run on one thread with onnxruntime's default optimisations."""

    def __init__(self, content: bytes) -> None:
        require_extra("onnx", "a policy that runs in onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise ValueError(f"onnxruntime cannot load it: {error}") from None
        self.types = {}
        for each in self._session.get_inputs():
            name = each.type.removeprefix("tensor(").removesuffix(")")
            self.types[each.name] = np.dtype("float32" if name == "float" else name)

    def run(self, inputs: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
        """Give the arrays called `outputs`, for an array for each input. Perturbed pixels go to the nearest level."""
        feed = {}
        for (name, dtype), values in zip(self.types.items(), inputs, strict=True):
            if dtype.kind in "iu" and values.dtype.kind == "f":
                values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
            feed[name] = np.asarray(values, dtype)
        results: list[Any] = self._session.run(list(outputs), feed)
        return results


_sessions = WeakIdKeyDictionary()


def _flat_rows(model: Tensor, batches: Sequence[Tensor], outputs: Sequence[str]) -> Tensor:
    if model not in _sessions:
        _sessions[model] = Session(model.cpu().numpy().tobytes())
    session = _sessions[model]
    rows = []
    for row in zip(*(batch.numpy(force=True) for batch in batches), strict=True):
        rows.append(np.concatenate(session.run(row, outputs), axis=None, dtype=np.float32))
    return torch.from_numpy(np.stack(rows)).to(model.device)


def _one_row(model: Tensor, inputs: list[Tensor], outputs: list[str], guide: Tensor) -> Tensor:
    return _flat_rows(model, [values[None] for values in inputs], outputs)[0]


def _many_rows(
    info: Any, axes: Any, model: Tensor, inputs: list[Tensor], outputs: list[str], guide: Tensor
) -> tuple[Tensor, int]:
    def batch(values: Tensor, axis: int | None) -> Tensor:
        return values.expand(info.batch_size, *values.shape) if axis is None else values.movedim(axis, 0)

    results = _flat_rows(model, list(map(batch, inputs, axes[1])), outputs)
    guide = batch(guide, axes[3]).nan_to_num(0, 0, 0)
    return results + (guide - guide.detach()), 0


def _backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
    return None, [None] * len(context.needs_input_grad[1]), None, gradient


_library = torch.library.Library("robench", "DEF")
_library.define("onnxruntime(Tensor model, Tensor[] inputs, str[] outputs, Tensor guide) -> Tensor")
_library.impl("onnxruntime", _one_row, "CompositeExplicitAutograd")
_library.impl("onnxruntime", lambda *arguments: torch.empty_like(arguments[-1]), "Meta")
torch.library.register_autograd("robench::onnxruntime", _backward, lib=_library)
torch.library.register_vmap("robench::onnxruntime", _many_rows, lib=_library)
operator = torch.ops.robench.onnxruntime.default
