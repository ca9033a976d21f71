"""Keys for the MuJoCo models that a task uses: for each of their files, and for what is compiled from them."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np

from robench.storage import files

_FOLDER_OF = {"mesh": "meshdir", "hfield": "meshdir", "skin": "meshdir", "texture": "texturedir"}
_BOOKKEEPING = ("nbuffer", "signature", "tex_data", "bvh_", "nbvh", "mesh_graph", "nmeshgraph")
_GRID_OFFSET = 0.318  # keeps round numbers away from the edges of the grid that a model's numbers are rounded to


@contextmanager
def watched() -> Iterator[dict[str, str]]:
    """Gives a key for each file of the models that MuJoCo loads meanwhile. That of Gymnasium's own is empty."""
    import mujoco

    found: dict[str, str] = {}

    def noting(load: Any) -> Any:
        def noted(filename: Any, *args: Any, **kwargs: Any) -> Any:
            path = Path(filename)
            is_stock = path.resolve().is_relative_to(Path(gym.__file__).resolve().parent)
            found.update({path.name: ""} if is_stock else of_model(path))
            return load(filename, *args, **kwargs)

        return staticmethod(noted)

    with ExitStack() as stack:
        for owner, name in ((mujoco.MjModel, "from_xml_path"), (mujoco.MjSpec, "from_file")):
            stack.enter_context(mock.patch.object(owner, name, noting(getattr(owner, name))))
        yield found


def of_model(main: Path) -> dict[str, str]:
    """A key for an MJCF file, and for each that it includes or takes an asset from, by its name in the model."""
    found: dict[str, str] = {}
    trees = list(_trees(main, main.name, main.parent, found))
    folders = {key: value for _, tree in trees for each in tree.iter("compiler") for key, value in each.items()}
    for path, tree in trees:
        for element in tree.iter():
            within = folders.get(_FOLDER_OF.get(element.tag, ""), folders.get("assetdir", ""))
            names = [value for key, value in element.items() if key.startswith("file")]
            for name in names if element.tag not in ("include", "model") else ():
                if asset := _first_file(main.parent / within / name, path.parent / name, main.parent / name):
                    found[_label(name)] = files.digest(hashlib.sha256(asset.read_bytes()).hexdigest())
    return found


def _trees(path: Path, name: str, root: Path, found: dict[str, str]) -> Iterator[tuple[Path, ElementTree.Element]]:
    """Each XML file of a model. Its key goes into `found`, and does not change with comments or layout."""
    if _label(name) in found or not path.is_file():
        return
    try:
        tree = ElementTree.fromstring(path.read_bytes().lstrip())
    except ElementTree.ParseError:  # MuJoCo is more lenient
        found[_label(name)] = files.digest(path.read_bytes().replace(b"\r\n", b"\n").hex())
        return
    found[_label(name)] = files.digest([(each.tag, each.attrib, len(each)) for each in tree.iter()])
    yield path, tree
    for element in (*tree.iter("include"), *tree.iter("model")):
        inner = element.get("file", "")
        if file := _first_file(root / inner, path.parent / inner):
            yield from _trees(file, inner, root, found)


def _first_file(*paths: Path) -> Path | None:
    return next((path for path in paths if path.is_file()), None)


def _label(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def of_compiled(env: gym.Env[Any, Any]) -> dict[str, str]:
    """A key for the numbers of the task's models, however they were loaded. Other CPUs round to the same numbers."""
    import mujoco

    numbers = hashlib.sha256()
    models = list(_models(env.unwrapped, mujoco.MjModel, 3))
    for part in (*models, *(model.opt for model in models)):
        for name in dir(part):
            value = None if name.startswith("_") or "path" in name else getattr(part, name)
            if isinstance(value, int | float | np.ndarray) and np.size(value) and not name.startswith(_BOOKKEEPING):
                numbers.update(np.floor(np.asarray(value, float).clip(-1e6, 1e6) * 1e6 + _GRID_OFFSET).tobytes())
    name = f"its MuJoCo model (as MuJoCo {mujoco.__version__} and Gymnasium {gym.__version__} build it)"
    return {name: files.digest(numbers.hexdigest())} if models else {}


def _models(thing: object, kind: type, depth: int) -> Iterator[Any]:
    if isinstance(thing, kind):
        yield thing
    elif depth:
        with suppress(TypeError):  # it has no attributes
            for value in list(vars(thing).values()):
                yield from _models(value, kind, depth - 1)
