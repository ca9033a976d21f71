"""The software that a result depends on."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from robench import __version__
from robench.bounds import lirpa
from robench.storage import files


@cache
def versions() -> dict[str, str]:
    """Of the packages that decide a result, by name."""
    names = ("torch", "numpy", "gymnasium", "mujoco", "ale-py", "stable-baselines3")
    optional = {"auto_LiRPA": found} if (found := lirpa.version()) else {}
    with suppress(metadata.PackageNotFoundError):
        optional["onnxruntime"] = metadata.version("onnxruntime")
    return {"robench": __version__} | {name: metadata.version(name) for name in names} | optional


@cache
def software() -> dict[str, str]:
    """`versions`, and a key for robench's own source, so that a checkout never serves results from before an edit."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return versions() | {"robench source": files.digest([path.read_bytes().hex() for path in sources])}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """The packages of which two machines have other releases. A build's label, as in 2.13.0+cpu, does not count."""

    def release(version: str) -> str:
        return version.partition("+")[0]

    return [name for name, version in ours.items() if release(version) != release(theirs.get(name, ""))]
