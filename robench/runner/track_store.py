"""The tracks of a run's jobs, which take most of its room, and are dropped once the run is written.

Each job stays finished. A later run that needs a dropped track takes it from a witness, or else plays its job again.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from robench.errors import InputError
from robench.specs.manifest import WitnessFile
from robench.storage import files, witnesses
from robench.storage.tracks import Track

INDEX = "witnessed.json"  # in the folder of the jobs: for each episode's key, its witness file and that file's hash


class TrackStore:
    """Learns which files of tracks a run has, and which of their episodes its witnesses hold."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._files: set[Path] = set()
        self._witnessed: dict[str, list[str]] = {}

    def add(self, file: Path) -> None:
        self._files.add(file)

    def add_witnessed(self, keys: Iterable[str], file: str, sha256: str) -> None:
        self._witnessed |= {key: [file, sha256] for key in keys}

    def drop(self) -> None:
        """Delete the files. Those of any other run in the same folder stay, since it may yet be resumed."""
        if self._witnessed:
            index = _read_index(self._run) | self._witnessed
            files.write(self._run / files.JOBS / INDEX, json.dumps(index, sort_keys=True))
        for file in self._files:
            with suppress(OSError):  # leftovers do no harm
                file.unlink()


def witnessed(run: Path, key: str, seed: int) -> Track | None:
    """Read the track of the episode with this key from a witness, or give None if no whole one holds it."""
    match _read_index(run).get(key):
        case [str(name), str(sha256)]:
            for folder in (witnesses.WITNESSES, files.JOBS):  # the second holds those of replaced runs
                with suppress(InputError, ValidationError):
                    entry = WitnessFile(eps=0, seeds=(seed,), file=name, sha256=sha256)
                    return witnesses.read_file(run / folder / entry.file, entry, seed).track
    return None


def _read_index(run: Path) -> dict[str, list[str]]:
    try:
        return files.read_json(run / files.JOBS / INDEX)
    except InputError:
        return {}
