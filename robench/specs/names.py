"""Telling a mistyped name from a new one, where a file may define names of its own."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher

ALIKE = 0.8  # the share of their letters that a name and its misspelling have in common


def spelling(name: str) -> str:
    """The letters and digits of a name, in lower case."""
    return re.sub(r"[\W_]", "", name.casefold())


def meant(name: str, known: Collection[str]) -> str | None:
    """The known name that `name` misspells, or None if it is known itself or is a name of its own."""
    if name in known:
        return None
    return next((other for other in known if _misspells(spelling(name), spelling(other))), None)


def _misspells(typed: str, known: str) -> bool:
    """A number or a longer ending makes a new name, as in `quick2` and `fuller`."""
    if re.findall(r"\d", typed) != re.findall(r"\d", known):
        return False
    if sorted(typed) == sorted(known):
        return True
    return abs(len(typed) - len(known)) <= 1 and SequenceMatcher(None, typed, known).ratio() >= ALIKE
