"""Witnesses: each seed's worst episode, stored so that anyone can play it again.

They lie in the run's `witnesses` folder, which git ignores. `run.json` names each file with its SHA-256. A file is a
NumPy .npz for some seeds, whose arrays are named `<seed>.<name>`. An episode that is the worst at several eps is
stored once.

`<seed>.planes` holds the bytes of what the agent was shown, as float32, in the order (byte, input, step). Like bytes
then lie side by side, and take a fifth less room. Large observations are in `<seed>.shown`, as a track keeps them.
"""

import hashlib
import io
import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from robench.errors import InputError
from robench.specs.manifest import AgentRecord, WitnessFile
from robench.storage import files, formats, tracks
from robench.storage.tracks import FaultDetails, Track

WITNESSES = "witnesses"
MAX_BYTES = 4 << 30
# Version 2 may leave out observations that were not changed, and 3 may have `planes`. Older files are read as they are.
UPGRADES = (dict, dict)


class Witness(NamedTuple):
    """One episode under attack or under a fault, from `reset(seed=seed)` to its end.

    Attributes:
        shown: The raw observations that the agent was given, one for each step.
        actions: The actions, as they were sent to the task.
        total: The return.
        seed: The episode's seed.
        eps: The attack's budget, or the fault's level.
        states: The simulator's state before every tenth step, for checking on another CPU.
        fault: For a fault: the agent's own actions as `chosen`, the `kicks` that were added to MuJoCo's velocities
            before each step, and the `level` and `variant` that it was played at.
        truncated: Whether it hit a step cap, or None if that is not known.
        success: Whether the task reported success at the last step, or None if it reports none.
        changed: None in what `robench.witness` gives. In a stored witness of large inputs, it marks the steps whose
            observation was changed, and `shown` holds only those.
    """

    shown: NDArray[np.float32]
    actions: NDArray[Any]
    total: float
    seed: int
    eps: float
    states: NDArray[np.float64]
    fault: FaultDetails | None = None
    truncated: bool | None = None
    success: bool | None = None
    changed: NDArray[np.bool_] | None = None

    def shown_at(self, time: int, true: NDArray[Any]) -> NDArray[np.float32]:
        """What the agent was given at one step.

        Args:
            time: The step's number.
            true: The task's own observation at that step.
        """
        if self.changed is None:
            return np.asarray(self.shown[time])
        if not self.changed[time]:
            return np.array(true, np.float32)
        return np.asarray(self.shown[np.count_nonzero(self.changed[:time])])

    @property
    def is_whole(self) -> bool:
        """Whether it has actions, and tells what was shown for each."""
        steps = len(self.actions)
        if self.changed is None:
            return 0 < steps == len(self.shown)
        marks_each = self.changed.dtype == bool and self.changed.shape == (steps,)
        return steps > 0 and marks_each and np.count_nonzero(self.changed) == len(self.shown)

    @property
    def track(self) -> Track:
        """The same episode with its observations packed, as attacks keep it."""
        packed = Track.of(self.shown, self.actions, self.total)._replace(changed=self.changed)
        return packed._replace(truncated=self.truncated, success=self.success, states=self.states, fault=self.fault)


class DamagedWitnessError(InputError):
    """A witness file that is not as robench wrote it."""


def of_track(track: Track, shape: Sequence[int], seed: int, eps: float) -> Witness:
    """Unpack a track whose observations have this `shape`."""
    states = np.zeros(0) if track.states is None else track.states
    shown = track.shown(shape)
    ending = track.truncated, track.success
    return Witness(shown, track.actions, track.total, seed, eps, states, track.fault, *ending, track.changed)


def pack(shape: Sequence[int], episodes: Mapping[int, Track]) -> bytes:
    """Make a file's content from each seed's track."""
    arrays: dict[str, Any] = {"format_version": np.array(len(UPGRADES) + 1), "observation_shape": np.array(shape, int)}
    for seed, track in episodes.items():
        arrays |= tracks.to_arrays(track, str(seed))
        if track.changed is None:
            shown = track.shown([math.prod(shape), 1])
            arrays[f"{seed}.planes"] = np.ascontiguousarray(shown.view(np.uint8).T)
            del arrays[f"{seed}.shown"]
    np.savez_compressed(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def unpack(content: bytes, eps: float, seed: int, source: object) -> Witness:
    try:
        with np.load(io.BytesIO(content)) as stored:
            version = int(stored["format_version"])
            shape = stored["observation_shape"].tolist()
            arrays = {name: stored[name] for name in stored if name.startswith(f"{seed}.")}
        if (planes := arrays.get(f"{seed}.planes")) is not None:
            arrays[f"{seed}.shown"] = np.frombuffer(zlib.compress(planes.T.tobytes(), level=0), np.uint8)
        witness = of_track(tracks.from_arrays(arrays, str(seed)), shape, seed, eps)
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        raise DamagedWitnessError(f"{source}: is no witness file ({error}); make the run again") from None
    formats.upgraded({"format_version": version}, UPGRADES, source)
    return witness


def sha256_of(path: Path) -> str:
    return hashlib.sha256(files.read_bytes(path, MAX_BYTES)).hexdigest()


def read(run: Path, record: AgentRecord, eps: float, seed: int, fault: str | None = None) -> Witness:
    entries = (entry for entry in record.witnesses if (entry.fault, entry.eps) == (fault, eps) and seed in entry.seeds)
    entry = next(entries, None)
    if entry is None or not (run / WITNESSES / entry.file).is_file():
        raise InputError(f"{run}: holds no witness of {record.label} at eps {eps:g}, seed {seed}; {why_absent(record)}")
    return read_file(run / WITNESSES / entry.file, entry, seed)


def why_absent(record: AgentRecord) -> str:
    if record.witnesses:
        return f"git ignores the folder {WITNESSES}, so run the command that made the run again"
    return "it is from an earlier robench, or failed, or its task does not repeat from a seed; make the run again"


def read_file(path: Path, entry: WitnessFile, seed: int) -> Witness:
    """Read one seed's witness from the file that `entry` describes."""
    content = files.read_bytes(path, MAX_BYTES)
    if hashlib.sha256(content).hexdigest() != entry.sha256:
        raise DamagedWitnessError(f"{path}: was changed, since its hash is not the one in run.json; make the run again")
    return unpack(content, entry.eps, seed, path)


def open_folder(run: Path) -> Path:
    if not (run / WITNESSES / ".gitignore").exists():
        files.write(run / WITNESSES / ".gitignore", "*\n")
    return run / WITNESSES


def copy(source: Path, records: Iterable[AgentRecord], out: Path) -> None:
    """Give the run in `out` those witnesses of `records` that are at hand in `source`."""
    for name in (entry.file for record in records for entry in record.witnesses):
        if (source / WITNESSES / name).is_file() and not (out / WITNESSES / name).exists():
            files.write(open_folder(out) / name, files.read_bytes(source / WITNESSES / name, MAX_BYTES))


def prune(run: Path, records: Iterable[AgentRecord]) -> None:
    """Take away the witnesses of whatever run the folder held before. They join its finished jobs, if it has any."""
    current = {entry.file for record in records for entry in record.witnesses}
    for path in (run / WITNESSES).glob("witness-*.npz"):
        if re.fullmatch(r"witness-[0-9a-f]{20}", path.stem) and path.name not in current:
            if (run / files.JOBS).is_dir():
                path.replace(run / files.JOBS / path.name)
            else:
                path.unlink()


def bring_back(run: Path, name: str) -> Path:
    """Give the path of a witness file, to which it returns if `prune` has taken it away."""
    with suppress(OSError):
        (run / files.JOBS / name).replace(run / WITNESSES / name)
    return run / WITNESSES / name
