"""An episode as it was played: what the agent was shown, and what it did."""

import io
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Track(NamedTuple):
    """Contacts amplify last bits, so the actions are kept as they were, and never computed again."""

    packed_shown: bytes  # float32, compressed with zlib
    actions: NDArray[Any]
    total: float

    @classmethod
    def of(cls, shown: NDArray[Any], actions: NDArray[Any], total: float) -> "Track":
        return cls(zlib.compress(shown.astype("<f4").tobytes()), actions, total)

    def shown(self, shape: Sequence[int]) -> NDArray[np.float32]:
        return np.frombuffer(bytearray(zlib.decompress(self.packed_shown)), "<f4").reshape(-1, *shape)


def to_arrays(track: Track, prefix: str) -> dict[str, NDArray[Any]]:
    shown = np.frombuffer(track.packed_shown, np.uint8)
    return {f"{prefix}.shown": shown, f"{prefix}.actions": track.actions, f"{prefix}.total": np.array(track.total)}


def from_arrays(arrays: Any, prefix: str) -> Track:
    return Track(arrays[f"{prefix}.shown"].tobytes(), arrays[f"{prefix}.actions"], float(arrays[f"{prefix}.total"]))


def pack(tracks: Sequence[Track]) -> bytes:
    """An .npz file's content, from which `from_arrays` takes a track by its index."""
    arrays: dict[str, Any] = {}
    for index, track in enumerate(tracks):
        arrays |= to_arrays(track, str(index))
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()
