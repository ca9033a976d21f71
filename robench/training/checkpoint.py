"""`checkpoint.npz`: a trainer's arrays, a JSON header, and a checksum of both."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from robench.envs.stepper import Array
from robench.errors import InputError, describe
from robench.storage import files, formats

CHECKPOINT = "checkpoint.npz"
Header = dict[str, Any]
# What the zip and NumPy readers raise on damaged bytes.
_UNREADABLE = OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error


class DamagedCheckpointError(InputError):
    """The file cannot be read whole, or is not what was written."""


def _to_version_2(header: Header) -> Header:
    """Version 1 has no checksum but the zip's own CRC-32 of each array."""
    return header | {"checksummed": False}


def _checksum(arrays: Mapping[str, Array]) -> str:
    hashed = hashlib.sha256()
    for name in sorted(arrays.keys() - {"checksum"}):
        array = arrays[name]
        hashed.update(f"{name} {array.dtype.str} {array.shape}".encode())
        hashed.update(array.tobytes())
    return hashed.hexdigest()


def save(path: Path, header: Header, arrays: Mapping[str, Array]) -> None:
    content = {"header": np.array(json.dumps({"format_version": 2, **header})), **arrays}
    with files.atomic(path) as stream:
        np.savez(stream, allow_pickle=False, checksum=np.array(_checksum(content)), **content)


@contextmanager
def opened(path: Path) -> Iterator[tuple[Header, Mapping[str, Array]]]:
    """The header and the arrays, once the whole file has been checked. An array is read when it is asked for."""
    try:
        header = _verified_header(path)
    except _UNREADABLE as error:
        raise DamagedCheckpointError(f"{path}: damaged ({describe(error):.100})") from None
    with np.load(path, allow_pickle=False) as arrays:
        yield header, arrays


def _verified_header(path: Path) -> Header:
    with zipfile.ZipFile(path) as archive:
        if broken := archive.testzip():
            raise DamagedCheckpointError(f"{path}: damaged ({broken} fails its CRC)")
    with np.load(path, allow_pickle=False) as arrays:
        if "checksum" in arrays and str(arrays["checksum"]) != _checksum(arrays):
            raise DamagedCheckpointError(f"{path}: damaged (it does not match its checksum)")
        header = json.loads(str(arrays["header"])) if "header" in arrays else None
        if not isinstance(header, dict) or "recipe" not in header:
            raise InputError(f"{path}: robench did not write this file; move it away, or choose another --out")
        header = formats.upgraded(header, [_to_version_2], path)
        if header.get("checksummed", True) and "checksum" not in arrays:
            raise DamagedCheckpointError(f"{path}: damaged (its checksum is missing)")
    return header
