"""CSV files that are safe to open in a spreadsheet, and that read the same after one has saved them."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from robench.errors import InputError
from robench.storage import files

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
MAX_BYTES = 256 << 20


def write(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    files.write(path, encoded(columns, rows))


def encoded(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """None becomes an empty cell, and text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in chain([columns], rows):
        writer.writerow([f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v for v in row])
    return text.getvalue().encode()


def _lines(path: Path) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter, and the number and the cells of each line that is not blank."""
    content = re.sub(r"\A\s*(sep=.\n)?", "", files.read_text(path, MAX_BYTES))
    delimiter = max(",;\t", key=content.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(content), delimiter=delimiter)
    try:
        return delimiter, [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: not valid CSV ({error}); restore the file") from None


def header(path: Path) -> list[str]:
    """The names of a file's columns, in lower case."""
    _, lines = _lines(path)
    return [name.strip().lower() for name in lines[0][1]] if lines else []


def read(
    path: Path, texts: Collection[str], numbers: Collection[str], optional: Collection[str] = ()
) -> list[dict[str, Any]]:
    """The named columns of each row. An empty number is NaN. Other columns and blank rows are passed over.

    The `optional` columns hold text, which is empty where a file lacks them.
    """
    delimiter, lines = _lines(path)
    header = [name.strip().lower() for name in lines[0][1]] if lines else []
    for name in (*texts, *numbers):
        if header.count(name) != 1:
            cause = f"has {header.count(name) or 'no'} column(s) named {name!r}" if lines else "is empty"
            raise InputError(f"{path}: the file {cause}; restore it, or run robench again")
    rows = []
    for line, cells in lines[1:]:
        if any(map(str.strip, cells[len(header) :])):
            raise InputError(f"{path}, line {line}: more cells than the header has; look for a stray {delimiter!r}")
        rows.append((line, dict(zip(header, [*map(str.strip, cells), *[""] * len(header)], strict=False))))
    decimal_comma = any("," in row[name] for _, row in rows for name in numbers)
    return [
        {name: row[name].removeprefix("'") if _FORMULA.match(row[name]) else row[name] for name in texts}
        | {name: row.get(name, "") for name in optional}
        | {name: _number(row[name], decimal_comma, f"{path}, line {line}: {name}") for name in numbers}
        for line, row in rows
    ]


def _number(text: str, decimal_comma: bool, place: str) -> float:
    if decimal_comma and "." in text:
        raise InputError(f"{place} is {text!r} in a file with commas in numbers; save it without thousands separators")
    try:
        return float(text.replace(",", ".").replace("−", "-")) if text else math.nan
    except ValueError:
        raise InputError(f"{place} is {text!r:.40}, which is not a number; restore the file") from None
