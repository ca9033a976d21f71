"""Files of tensors: safetensors with a format version and a checksum, and what to say of any other file."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from robench.errors import InputError
from robench.specs.base import FORMAT_VERSION, check_version
from robench.storage import files

MAX_BYTES = 2 << 30
CHECKSUM = "sha256"  # the key, in a file's metadata, of its tensors' `fingerprint`
SIGNATURE = '"format_version"'  # which the start of each file that robench wrote holds
Tensors = dict[str, Tensor]


def check_plausible(path: Path) -> None:
    """Name the usual things that arrive in place of a checkpoint."""
    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            start = stream.read(256).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from None
    if size == 0:
        raise InputError(f"{path}: the file is empty; save or download it again")
    if size > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 30} GB; save the policy alone")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        raise InputError(f"{path}: this is an HTML page, not the file itself; download the raw file")


def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    metadata = {"format_version": str(FORMAT_VERSION), CHECKSUM: fingerprint(copies)}
    files.write(path, _with_sorted_header(safetensors.torch.save(copies, metadata)))


def _with_sorted_header(content: bytes) -> bytes:
    """safetensors writes its metadata in a random order, and equal tensors should make equal files."""
    size = int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8 : 8 + size]), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return content[:8] + header.encode().ljust(size) + content[8 + size :]


def load(path: Path, require_checksum: bool = False) -> Tensors:
    """A file's tensors, if they match its checksum. Files of robench 0.1.0 and of other programs have none."""
    check_plausible(path)
    try:
        with safetensors.safe_open(path, framework="pt") as stream:
            check_version(metadata := stream.metadata() or {}, path)
            tensors = {name: stream.get_tensor(name).clone() for name in stream.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: truncated, or not a safetensors file ({error}); restore it") from None
    if (require_checksum or CHECKSUM in metadata) and metadata.get(CHECKSUM) != fingerprint(tensors):
        raise InputError(f"{path}: is damaged, since its tensors do not match its checksum; restore it")
    return tensors


def check_finite(tensors: Mapping[str, Tensor], source: object) -> None:
    for name, tensor in tensors.items():
        if not bool(tensor.isfinite().all()):
            raise InputError(f"{source}: {name} holds NaN or infinity; use weights from before training diverged")


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """A SHA-256 of the tensors' names, shapes and values."""
    hashed = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hashed.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        hashed.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()
