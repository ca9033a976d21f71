"""Atomic writes, folder locks, content keys, and where robench's data lies."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from robench.errors import InputError, RunError

StrPath = str | os.PathLike[str]
LOCK = ".robench.lock"
JOBS = ".jobs"  # the folder of a run that keeps its finished jobs


def data_folder(name: str) -> Path:
    """`agents`, `recipes`, `robots` or `threat_models`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def cache_folder() -> Path:
    """Where prepared attacks are kept between runs."""
    if chosen := os.environ.get("ROBENCH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "robench"


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose content replaces `path` whole when the block ends, or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.robench-draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        fix = "close any program that has it open" if isinstance(error, PermissionError) else "free space"
        raise RunError(f"cannot write {path}: {error.strerror}; {fix}, or choose another folder") from error
    finally:
        if draft.exists():
            draft.unlink()


def write(path: Path, content: str | bytes) -> None:
    """Write a file atomically."""
    with atomic(path) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


def require_ours(path: Path, signature: str | None) -> None:
    """Refuse to write to `path` if a file is there whose first 400 bytes lack the `signature` of robench's own."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder, where robench writes a file; move it away, or choose another --out")
    if path.exists():
        with suppress(OSError), path.open("rb") as stream:
            if signature and signature.encode() in stream.read(400):
                return
        raise InputError(
            f"{path}: robench did not write this file, and would destroy it; move it away, or choose another --out"
        )


def read_bytes(path: Path, limit: int) -> bytes:
    """A whole file of at most `limit` bytes."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: larger than the limit of {limit >> 20} MB; check that it is the right file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from error


def read_text(path: Path, limit: int = 64 << 20) -> str:
    """A UTF-8 file's text, with or without a byte order mark, with Unix line ends."""
    try:
        text = read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it again with the UTF-8 encoding") from error
    return re.sub(r"\r\n?", "\n", text)


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}); correct or restore the file") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object; check that it is the right file")
    return content


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Create an output folder and keep other robench processes out of it."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / LOCK, timeout=2)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder}: another robench process is writing here; wait, or choose another --out") from None
    except OSError as error:
        raise InputError(f"{folder}: cannot be an output folder ({error.strerror}); choose another --out") from error
    try:
        for draft in folder.glob(".*.robench-draft"):  # left by a process that was killed while writing
            draft.unlink()
        yield
    finally:
        lock.release()


def digest(*parts: object) -> str:
    """A short key that changes whenever any of the JSON-like `parts` does."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def safe_name(text: str) -> str:
    """A file name for a user's text; texts that differ get names that differ."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:60]
    return name if name == text else f"{name.strip('_')}-{digest(text)[:6]}"
