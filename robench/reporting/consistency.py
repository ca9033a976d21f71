"""Checking that the tables of a run's folder follow from its records."""

import math
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from robench import __version__
from robench.reporting import export, page, tables
from robench.storage import csvfile, files
from robench.storage.records import EPISODES, FLAGS, LEADERBOARD, Run

NAMING = ("env", "agent", "method", "attack")  # with eps, the columns that tell a table's rows apart
# The figures that every release has computed alike. Intervals, ranks and failure rates have changed.
LASTING = {
    LEADERBOARD: "eps|episodes|mean|std|mean_length",
    "reward_vs_eps.csv": ".*=.*",
    "methods.csv": "eps|train_seeds|iqm",
}
ROUNDING = 1e-4  # a spreadsheet keeps only the digits that it shows

Row = dict[str, Any]


def is_of_this_release(run: Run) -> bool:
    return run.manifest.versions.get("robench") == __version__


def mismatches(run: Run) -> list[str]:
    """Make the tables again, and say where the stored figures differ. Of another release, only the lasting count."""
    found = [] if (run.folder / LEADERBOARD).is_file() else [f"{LEADERBOARD}: is missing"]
    whole = is_of_this_release(run)
    for name, table in tables.csv_tables(run).items():
        if (run.folder / name).is_file() and (whole or name in LASTING):
            found += _compare(run.folder / name, table, ".*" if whole else LASTING[name])
    if whole:
        found += _compare_falls(run)
        for name, content in (export.printed(run) | {page.REPORT: page.without_plots(run)}).items():
            found += _compare_printed(run.folder / name, content)
    return found


def _compare(path: Path, table: tables.Table, wanted: str) -> Iterator[str]:
    """Compare the columns of figures that match `wanted`. Rows may be in any order, and columns may be absent."""
    columns = [column.lower() for column in table.columns]
    expected: list[Row] = [dict(zip(columns, row, strict=True)) for row in table.rows]
    texts = [column for column in NAMING if column in columns]
    numeric = {column for row in expected for column, value in row.items() if not isinstance(value, str)}
    figures = [column for column in csvfile.header(path) if column in numeric and re.fullmatch(wanted, column)]
    for row in csvfile.read(path, texts, figures):
        place = f"{path.name}, {_label(row)}"
        namesakes = [other for other in expected if all(row[column] == other[column].strip() for column in texts)]
        candidates = [other for other in namesakes if "eps" not in row or _agrees(row, other, "eps")]
        if not candidates:
            yield f"{place}: the records give no such row"
            continue
        twin = max(candidates, key=lambda other: sum(_agrees(row, other, column) for column in figures))
        expected.remove(twin)
        for column in figures:
            if not _agrees(row, twin, column):
                yield f"{place}: {column} is {_shown(row[column])}, and the records give {_shown(twin[column])}"
    yield from (f"{path.name}, {_label(row)}: the row is missing" for row in expected)


def _compare_falls(run: Run) -> Iterator[str]:
    """Compare the one column of the episodes that follows from the others."""
    stored = csvfile.read(run.folder / EPISODES, (), (), ["fell"])
    for row, episode in zip(stored, run.episodes, strict=True):
        if row["fell"] and FLAGS.get(row["fell"].lower()) != run.fell(episode):
            yield f"{EPISODES}, {_label(episode._asdict())}: `fell` is wrong for seed {episode.seed}"


def _is_empty(figure: float | None) -> bool:
    return figure is None or math.isnan(figure)


def _agrees(stored: Row, expected: Row, column: str) -> bool:
    """Compare one figure. A spreadsheet may have rounded it to two decimals or more, and the returns behind it."""
    ours = stored[column]
    theirs = expected[column]
    if _is_empty(ours) or _is_empty(theirs):
        return _is_empty(ours) and _is_empty(theirs)
    from_returns = 1e-7 * abs(expected["mean"]) if column == "std" else 0
    if math.isclose(ours, theirs, rel_tol=ROUNDING, abs_tol=from_returns + 1e-9):
        return True
    return column != "eps" and any(ours == round(theirs, decimals) for decimals in range(2, 9))


def _label(row: Row) -> str:
    names = " ".join(row[column] for column in NAMING if column in row)
    return f"{names} at eps {_shown(row['eps'])}" if "eps" in row else names


def _shown(figure: float | None) -> str:
    return "empty" if _is_empty(figure) else f"{figure:.9g}"


def _compare_printed(path: Path, expected: str) -> list[str]:
    """Compare only the numbers, so that a table's wording and layout may be changed."""
    if path.is_file():
        for ours, theirs in zip_longest(
            _numbers(path, files.read_text(path, csvfile.MAX_BYTES)), _numbers(path, expected)
        ):
            if ours != theirs:
                return [f"{path.name}: has {ours or 'nothing'} where the records give {theirs or 'nothing'}"]
    return []


def _numbers(path: Path, content: str) -> list[str]:
    """List the numbers of a file. Of the page, only those that its tables of returns show count."""
    if path.name == page.REPORT:
        returns = re.findall(r'<table class="(?:ranking|faults)">.*?</table>', content, re.DOTALL)
        content = re.sub("<[^>]*>", " ", "".join(returns))
    return re.findall(r"(?:[-−]\$?)?\d+(?:\.\d+)?", content)
