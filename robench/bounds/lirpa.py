"""auto_LiRPA (Xu et al., NeurIPS 2020) as a back end, and all that its releases need to run.

Every release asks for an older torch than robench does, so it is installed without its dependencies. For PyPI's
0.3, `load` also makes up for what NumPy and torch have dropped or changed since.
"""

import copy
import importlib.util
import io
import logging
import sys
import types
import warnings
from contextlib import redirect_stdout
from functools import cache
from importlib import metadata
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from robench.bounds.checks import FalsifiedBoundError, check_weights, checked
from robench.bounds.engine import intersect
from robench.bounds.layers import Interval
from robench.bounds.lowering import uses_batch_statistics
from robench.errors import InputError, RobenchError, UnsupportedNetworkError, describe
from robench.nn.networks import Normalise

PACKAGES = ("auto_LiRPA==0.3", "appdirs", "graphviz", "tqdm")
INSTALL = f"pip install --no-deps {' '.join(PACKAGES)}"
ROUNDING = 1e-5  # it computes in single precision, so its bounds are widened by this share of their size
CHUNK_INPUTS = 1 << 12
ALPHA_STEPS = 20
# In 0.3 the sparse forms fail on many networks.
DENSE = {"conv_mode": "matrix", "sparse_features_alpha": False, "sparse_spec_alpha": False}


def version() -> str | None:
    return metadata.version("auto_LiRPA") if importlib.util.find_spec("auto_LiRPA") else None


def require() -> None:
    if version() is None:
        raise InputError(f"this bound method needs auto_LiRPA; install it with `{INSTALL}`")


@cache
def load() -> Any:
    """The package, ready for use."""
    require()
    if version() == "0.3":
        _restore_names()
    handlers, level, depth = logging.root.handlers[:], logging.root.level, sys.getrecursionlimit()
    with warnings.catch_warnings(action="ignore"):
        package = importlib.import_module("auto_LiRPA")
    logging.root.handlers[:] = handlers  # its import configures the logging of the whole program
    logging.root.setLevel(level)
    sys.setrecursionlimit(depth)  # under its own limit, a deeply nested file would crash the interpreter
    if version() == "0.3":  # torch now passes this method an argument that its override lacks
        members = package.BoundedModule._named_members
        package.BoundedModule._named_members = lambda *given, remove_duplicate=True, **more: members(*given, **more)
    logging.getLogger("auto_LiRPA.utils").disabled = True  # its errors are raised too, and reported once from there
    return package


def _restore_names() -> None:
    sys.modules.setdefault("numpy.lib.arraysetops", types.SimpleNamespace(isin=np.isin))  # type: ignore[arg-type]
    utils, helper = (vars(importlib.import_module(f"torch.onnx.{name}")) for name in ("utils", "symbolic_helper"))
    home = (
        "torch.onnx" if importlib.util.find_spec("torch.onnx._globals") else "torch.onnx._internal.torchscript_exporter"
    )
    settings = importlib.import_module(f"{home}._globals").GLOBALS
    utils["_optimize_graph"] = importlib.import_module(f"{home}.utils")._optimize_graph
    helper["_set_opset_version"] = lambda number: setattr(settings, "export_onnx_opset_version", number)
    torch._C.Node.__getitem__ = lambda node, key: getattr(node, node.kindOf(key))(key)  # type: ignore


def traced(module: nn.Module, example: Tensor, **options: Any) -> Any:
    """auto_LiRPA's graph of a copy of `module`. A `forward` that branches on its values is refused."""
    lirpa = load()
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Converting a tensor to a (Python|NumPy)")
        return lirpa.BoundedModule(copy.deepcopy(module), example, bound_opts=DENSE | options)


def compute(graph: Any, lower: Tensor, upper: Tensor, method: str, rows: Tensor | None = None) -> Interval:
    """The bounds of auto_LiRPA's own `method`, on `rows @ output` if given."""
    box = load().PerturbationLpNorm(norm=np.inf, x_L=lower, x_U=upper)
    low, high = graph.compute_bounds(x=(load().BoundedTensor((lower + upper) / 2, box),), method=method, C=rows)
    return low, high


class _Clamp(nn.Module):
    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low, self.high = low, high

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.low).relu() - (x - self.high).relu() + self.low


def _rewritten(module: nn.Module, flat: bool) -> nn.Module:
    """`module` with its normalisers and clamps in forms that auto_LiRPA can bound."""
    if type(module) is nn.Hardtanh:
        return _Clamp(module.min_val, module.max_val)
    if type(module) is Normalise and flat and module.std.numel() > 1:
        linear = nn.utils.skip_init(nn.Linear, len(module.std), len(module.std))
        linear.weight.data, linear.bias.data = torch.diag(1 / module.std), -module.mean / module.std
        return cast(nn.Module, linear)
    for name, child in list(module.named_children()):
        setattr(module, name, _rewritten(child, flat))
    return module


def lirpa_bounds(module: nn.Module, lower: Tensor, upper: Tensor, rows: Tensor | None, alpha: bool) -> Interval:
    """The intersection of its IBP and CROWN bounds, and of alpha-CROWN's if `alpha`."""
    load()
    check_weights(module)
    if any(map(uses_batch_statistics, module.modules())):
        raise UnsupportedNetworkError("a BatchNorm uses each batch's own statistics; freeze it with `.eval()`")
    module, size, parts = copy.deepcopy(module).float(), max(1, CHUNK_INPUTS // lower[0].numel()), []
    try:
        for first in range(0, len(lower), size):
            part = slice(first, first + size)
            with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
                box = lower[part].detach().float(), upper[part].detach().float()
                parts.append(_bound_chunk(module, *box, None if rows is None else rows[part].float(), alpha))
    except RobenchError:
        raise
    except Exception as error:
        raise UnsupportedNetworkError(f"auto_LiRPA cannot bound the network ({describe(error):.120})") from None
    low, high = (torch.cat(side) for side in zip(*parts, strict=True))
    return low, high


@torch.no_grad()
def _bound_chunk(module: nn.Module, lower: Tensor, upper: Tensor, rows: Tensor | None, alpha: bool) -> Interval:
    graph = traced(
        _rewritten(copy.deepcopy(module), lower.dim() == 2), lower, optimize_bound_args={"iteration": ALPHA_STEPS}
    )
    low, high = intersect(compute(graph, lower, upper, "IBP", rows), compute(graph, lower, upper, "CROWN", rows))
    if alpha:
        with torch.enable_grad():
            tuned = compute(graph, lower, upper, "CROWN-Optimized", rows)
        low, high = intersect((low, high), tuned)
    low, high = checked(low, high)
    slack = ROUNDING * (1 + torch.maximum(low.abs(), high.abs()))
    low, high = low - slack, high + slack
    # Tracing can miss what a module does, so the bounds must hold wherever they are tried.
    generator = torch.Generator().manual_seed(0)
    corners = [torch.rand(lower.shape, generator=generator, device="cpu").round().to(lower) for _ in range(16)]
    for position in [lower.new_tensor(0.5), *corners]:
        outputs = module(lower + position * (upper - lower))
        outputs = outputs if rows is None else (rows @ outputs[:, :, None]).squeeze(2)
        if not ((low <= outputs) & (outputs <= high)).all():
            raise FalsifiedBoundError("the module's outputs lie outside auto_LiRPA's bounds")
    return low, high
