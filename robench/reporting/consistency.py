"""Checking that the tables of a run's folder follow from its records."""

import csv
import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from robench import __version__
from robench.reporting import export, tables
from robench.storage import csvfile, files
from robench.storage.records import LEADERBOARD, Run

NAMING = ("env", "agent", "method", "other", "attack", "eps")  # the columns that tell a table's rows apart
# The figures that every release has computed alike. Intervals, ranks and failure rates have changed.
LASTING = {
    LEADERBOARD: re.compile("episodes|mean|std|mean_length"),
    "reward_vs_eps.csv": re.compile(".*=.*"),
    "methods.csv": re.compile("train_seeds|iqm"),
}
EVERY_COLUMN = re.compile(".*")
PRINTED = ("tables.md", "tables.tex")
ROUNDING = 1e-4  # a spreadsheet keeps only the digits that it shows

Row = dict[str, Any]


class TableCheck(NamedTuple):
    """`mismatches` says what does not follow. Unless `whole`, only the lasting figures were compared."""

    mismatches: list[str]
    whole: bool


def check(run: Run) -> TableCheck:
    """Make the tables again, and compare their figures with the stored ones."""
    with tempfile.TemporaryDirectory() as scratch:
        fresh = Path(scratch)
        tables.write(replace(run, folder=fresh))
        export.write(replace(run, folder=fresh))
        if run.manifest.versions.get("robench") != __version__:
            found = [each for name, columns in LASTING.items() for each in _compare(run.folder, fresh, name, columns)]
            return TableCheck(found, whole=False)
        names = sorted(path.name for path in fresh.glob("*.csv"))
        found = [each for name in names for each in _compare(run.folder, fresh, name, EVERY_COLUMN)]
        found += [each for name in PRINTED for each in _compare_printed(run.folder, fresh, name)]
        return TableCheck(found, whole=True)


def _compare(folder: Path, fresh: Path, name: str, wanted: re.Pattern[str]) -> Iterator[str]:
    """Rows may be in any order. A table that is absent claims nothing, nor does a column, but the leaderboard's."""
    if not (folder / name).is_file():
        yield from [f"{name}: is missing"] if name == LEADERBOARD else []
        return
    columns = _columns(fresh / name)
    stored_columns = csvfile.header(folder / name)
    texts = [column for column in NAMING if column in columns and column != "eps"]
    figures = [column for column, numeric in columns.items() if numeric and column not in texts]
    figures = [column for column in figures if column in stored_columns]
    figures = [column for column in figures if column == "eps" or wanted.fullmatch(column)]
    expected = _by_name(csvfile.read(fresh / name, texts, figures), texts)
    for names, rows in _by_name(csvfile.read(folder / name, texts, figures), texts).items():
        for row in rows:
            place = f"{name}, {_label(names, row)}"
            candidates = [other for other in expected.get(names, ()) if _agrees(row, other, "eps")]
            if not candidates:
                yield f"{place}: the records give no such row"
                continue
            twin = min(candidates, key=lambda other: len(_differing(row, other)))
            expected[names].remove(twin)
            for column in _differing(row, twin):
                yield f"{place}: {column} is {_shown(row[column])}, and the records give {_shown(twin[column])}"
    for names, rows in expected.items():
        yield from (f"{name}, {_label(names, row)}: the row is missing" for row in rows)


def _columns(path: Path) -> dict[str, bool]:
    """The columns of a table that robench has just written, and whether each holds only numbers."""
    with path.open(encoding="utf-8", newline="") as stream:
        header, *rows = csv.reader(stream)
    columns = {}
    for index, column in enumerate(header):
        cells = [row[index] for row in rows if row[index]]
        if column == "eps" or cells:
            columns[column.lower()] = all(map(_is_number, cells))
        else:  # a figure may have been typed into an empty column
            columns[column.lower()] = column.startswith(("ci_", "std")) or column.endswith("_rate")
    return columns


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _by_name(rows: Sequence[Row], texts: Sequence[str]) -> dict[tuple[str, ...], list[Row]]:
    named: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        names = tuple(row[column] for column in texts)
        named.setdefault(names, []).append({column: row[column] for column in row if column not in texts})
    return named


def _differing(stored: Row, expected: Row) -> list[str]:
    return [column for column in expected if not _agrees(stored, expected, column)]


def _agrees(stored: Mapping[str, float], expected: Mapping[str, float], column: str) -> bool:
    """Allows for a spreadsheet's rounding of this figure, to two decimals or more, and of the returns behind it."""
    if column not in expected:
        return True
    ours = stored[column]
    theirs = expected[column]
    if math.isnan(ours) or math.isnan(theirs):
        return math.isnan(ours) and math.isnan(theirs)
    from_returns = 1e-7 * abs(expected.get("mean", 0)) if column == "std" else 0
    if math.isclose(ours, theirs, rel_tol=ROUNDING, abs_tol=from_returns + 1e-9):
        return True
    return column != "eps" and any(ours == round(theirs, decimals) for decimals in range(2, 9))


def _label(names: Sequence[str], row: Row) -> str:
    return " ".join(names) + (f" at eps {row['eps']:g}" if "eps" in row else "")


def _shown(figure: float) -> str:
    return "empty" if math.isnan(figure) else f"{figure:.9g}"


def _compare_printed(folder: Path, fresh: Path, name: str) -> Iterator[str]:
    """Only the numbers count, so that a table's wording and layout may be changed."""
    if not (folder / name).is_file():
        return
    stored = _numbers(folder / name)
    expected = _numbers(fresh / name)
    if stored != expected:
        first = next((pair for pair in zip(stored, expected, strict=False) if pair[0] != pair[1]), None)
        yield f"{name}: has {first[0]} where the records give {first[1]}" if first else f"{name}: has other rows"


def _numbers(path: Path) -> list[str]:
    return re.findall(r"(?:[-−]\$?)?\d+(?:\.\d+)?", files.read_text(path))
