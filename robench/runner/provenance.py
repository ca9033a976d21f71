"""The software that a result depends on."""

from functools import cache
from importlib import metadata
from pathlib import Path

from robench import __version__
from robench.bounds import lirpa
from robench.storage import files


@cache
def versions() -> dict[str, str]:
    names = ("torch", "numpy", "gymnasium", "mujoco", "ale-py")
    optional = {"auto_LiRPA": found} if (found := lirpa.version()) else {}
    return {"robench": __version__} | {name: metadata.version(name) for name in names} | optional


@cache
def software() -> dict[str, str]:
    """`versions`, and a key for robench's own source, so that a checkout never serves results from before an edit."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return versions() | {"robench source": files.digest([path.read_bytes().hex() for path in sources])}
