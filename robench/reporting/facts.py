"""A record of facts as a table."""

from typing import Any

from robench.specs.facts import Fact, PolicyFacts, TaskFacts

JOINTS = {"declared": "declared by ", "proved": "proved: ", "unknown": "unknown: "}


def rows(record: TaskFacts | PolicyFacts) -> list[list[str]]:
    """List each fact's title, value and source. A value of several sensors or motors has a row for each."""
    found = []
    for name, field in type(record).model_fields.items():
        held = getattr(record, name) or ()
        title = field.title or name
        for fact in [held] if isinstance(held, Fact) else held:
            first, *others = _lines(fact)
            found.append([title, first, JOINTS[fact.source] + fact.basis])
            found += [["", line, ""] for line in others]
            title = ""
    return found


def _lines(fact: Fact[Any]) -> list[str]:
    if fact.source == "unknown":
        return ["?"]
    if fact.value is None:
        return ["none"]
    if isinstance(fact.value, bool):
        return ["yes" if fact.value else "no"]
    return [str(part) for part in fact.value] if isinstance(fact.value, tuple) else [str(fact.value)]
