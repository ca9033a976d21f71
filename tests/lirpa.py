"""auto_LiRPA, the independent check on the bound engine, and all that its PyPI release needs to run.

That release asks for torch below 1.13, so `python tests/lirpa.py` installs it without its dependencies, and `load`
puts back the four names that NumPy and torch have dropped since.
"""

import importlib.util
import subprocess
import sys
import types
import warnings

PACKAGES = ["auto_LiRPA==0.3", "appdirs==1.4.4", "graphviz==0.21", "tqdm==4.70.2"]


def load():
    import numpy as np
    import pytest
    import torch
    from torch.onnx._internal.torchscript_exporter import _globals
    from torch.onnx._internal.torchscript_exporter import utils as exporter

    if importlib.util.find_spec("auto_LiRPA") is None:
        pytest.skip("auto_LiRPA is not installed; `make test` installs it")
    sys.modules.setdefault("numpy.lib.arraysetops", types.SimpleNamespace(isin=np.isin))
    importlib.import_module("torch.onnx.utils")._optimize_graph = exporter._optimize_graph
    helper = importlib.import_module("torch.onnx.symbolic_helper")
    helper._set_opset_version = lambda version: setattr(_globals.GLOBALS, "export_onnx_opset_version", version)
    torch._C.Node.__getitem__ = lambda node, key: getattr(node, node.kindOf(key))(key)
    with warnings.catch_warnings(action="ignore"):
        import auto_LiRPA
    return auto_LiRPA


def bounder(module, example):
    """A function from a box and a method's name to auto_LiRPA's bounds on `module`, and its copy of the module."""
    lirpa = load()
    with warnings.catch_warnings(action="ignore"):
        bounded = lirpa.BoundedModule(module, example, bound_opts={"conv_mode": "matrix"})

    def bounds(lower, upper, method):
        box = lirpa.PerturbationLpNorm(norm=float("inf"), x_L=lower, x_U=upper)
        return bounded.compute_bounds(x=(lirpa.BoundedTensor((lower + upper) / 2, box),), method=method)

    return bounds, bounded


if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *PACKAGES], check=True)
