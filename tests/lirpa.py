"""auto_LiRPA as the independent check on the bound engine. `python tests/lirpa.py` installs the tested release."""

import subprocess
import sys

PACKAGES = ["auto_LiRPA==0.3", "appdirs==1.4.4", "graphviz==0.21", "tqdm==4.70.2"]


def require():
    import pytest

    from robench.bounds import lirpa

    if lirpa.version() is None:
        pytest.skip("auto_LiRPA is not installed; `make test` installs it")
    return lirpa


def bounder(module, example, **options):
    """A function from a box and a method's name to auto_LiRPA's own bounds on `module`, and its graph."""
    graph = (lirpa := require()).traced(module, example, **options)
    return lambda lower, upper, method: lirpa.compute(graph, lower, upper, method), graph


if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *PACKAGES], check=True)
