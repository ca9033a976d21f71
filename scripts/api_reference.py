"""Write docs/api.md from the docstrings of the public names, and from the commands' help.

    python scripts/api_reference.py

Run it after changing a public function, class or flag. It lists whatever lacks an explanation, and then exits with 1.
"""

import inspect
import pkgutil
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

import typer
from docstring_parser import Docstring, google

import robench
from robench.cli.app import app

PAGE = Path(__file__).resolve().parent.parent / "docs" / "api.md"
WIDTH = 120
INTRODUCTION = """# API reference

<!-- scripts/api_reference.py writes this page. Edit the docstrings and the commands' help, and run it. -->

This page explains robench's public functions and classes, and every flag of its commands. Each command calls the
Python function of its name, whose entry says more about the options. An argument that recurs is explained where it
first appears. A path may be a string or a `Path`. The pytest fixture is under [gating CI](gate.md#in-pytest)."""
# Paths below `robench`. A public name that is not listed here goes at the end of the first section.
SECTIONS = {
    "Functions": """run certify check tolerance explain report verify witness replay describe load_agent import_agent
        train experiment rank output_bounds list_agents list_attacks list_faults list_recipes list_sensors
        list_suites""",
    "What they return": """Results Verdict Finding Verification Checked Witness Tolerances Tolerance Explanations
        Explanation Description TaskFacts PolicyFacts Fact""",
    "Agents": "Policy ContinuousPolicy DiscretePolicy Critic Named Normalise defend Surrogate",
    "Your own attack": "Attack GradientAttack Turn Box Target Stage attacks.find",
    "Your own fault": "Fault Robot Chosen Reach",
    "Errors": "RobenchError InputError NotComparableError UnsupportedNetworkError RunError",
}
# Arguments that mean in every function what they do in `run`, and the places where there is more to say.
AS_IN_RUN = {"budget", "cluster", "config", "device", "env_args", "jobs", "samples", "smooth", "stochastic", "timeout"}
AS_IN_RUN |= {"units", "vecnormalize"}
UNLIKE_RUN = {"robench.certify.jobs", "robench.certify.units", "robench.check.budget", "robench.check.env_args"}


def _bullet(words: str) -> str:
    return textwrap.fill(words, WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)


def _heading(path: str) -> str:
    """Mark a class that has a function's name, as `Witness` has, since anchors know no capitals."""
    name = path.removeprefix("robench.")
    has_namesake = name[0].isupper() and name.lower() in dir(robench)
    return f"`{path}` (class)" if has_namesake else f"`{path}`"


def _anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def _one_line(words: str | None) -> str:
    return " ".join((words or "").split())


def _arguments(thing: Any) -> list[inspect.Parameter]:
    """Without their types, which the explanations give in words. An error's arguments are Python's own."""
    if isinstance(thing, property | cached_property) or (
        inspect.isclass(thing) and issubclass(thing, Exception | Enum)
    ):
        return []
    arguments = inspect.signature(thing).parameters.values()
    return [each.replace(annotation=each.empty) for each in arguments if each.name != "self"]


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """Its public methods and properties, but for overrides that add nothing to what robench's base class says."""
    ours = [base for base in cls.__mro__[1:] if base.__module__.startswith("robench.")]
    for name in vars(cls):
        member = getattr(cls, name, None)
        if name.startswith("_") or not (inspect.isroutine(member) or isinstance(member, property | cached_property)):
            continue
        if member.__doc__ or not any(hasattr(base, name) for base in ours):
            yield name, member


def _references(recurring: dict[str, list[str]]) -> list[str]:
    return [f"{', '.join(names)}: As in `{entry.removeprefix('robench.')}`." for entry, names in recurring.items()]


def _outcomes(doc: Docstring) -> list[str]:
    returns = [f"*Returns:* {_one_line(each.description)}" for each in doc.many_returns]
    return returns + [f"*Raises* `{each.type_name}`: {_one_line(each.description)}" for each in doc.raises]


def _options(command: Any) -> list[Any]:
    return [option for option in command.params if not option.hidden]


def _name(option: Any) -> str:
    is_argument = option.param_type_name == "argument"
    return str(option.name.upper() + ("..." if option.nargs < 0 else "") if is_argument else option.opts[0])


def _row(option: Any) -> str:
    """An option's row of a table, with its default."""
    takes_value = option.param_type_name != "argument" and not option.is_flag
    usage = f"{_name(option)} {option.metavar or 'VALUE'}" if takes_value else _name(option)
    meaning = _one_line(option.help).replace("<", "&lt;")
    if option.required:
        meaning += " Required."
    elif option.default is not None and option.default is not False:
        meaning += f" Default: `{Path(str(option.default)).as_posix()}`."
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{usage}`", meaning)) + " |"


def _shared_rows(commands: Iterable[Any]) -> list[str]:
    """For each option, the row that most commands have, if that is more than two."""
    counts = Counter((_name(option), _row(option)) for command in commands for option in _options(command))
    rows: dict[str, str] = {}
    for (name, row), count in counts.most_common():
        if count > 2:
            rows.setdefault(name, row)
    return sorted(rows.values())


def _table(rows: Iterable[str]) -> str:
    return "\n".join(["| Option | Meaning |", "|---|---|", *rows])


class Reference:
    """Writes the parts of the page, and gathers in `gaps` what is not explained."""

    def __init__(self) -> None:
        self.gaps: list[str] = []
        self._first_entry: dict[tuple[str, str], str] = {}  # for each argument and its explanation

    def page(self) -> str:
        sections = {title: names.split() for title, names in SECTIONS.items()}
        listed = " ".join(SECTIONS.values()).split()
        sections["Functions"] += [name for name in vars(robench)["__all__"] if name not in listed]
        commands = typer.main.get_command(app).commands  # type: ignore[attr-defined]
        contents = []
        parts = []
        for title, names in sections.items():
            contents.append(self._contents(title, {name.rpartition(".")[2]: f"robench.{name}" for name in names}))
            parts.append(f"## {title}")
            for name in names:
                parts += self.entry(f"robench.{name}", pkgutil.resolve_name(f"robench.{name}"))
        contents.append(self._contents("Commands", {name: f"robench {name}" for name in commands}))
        shared = _shared_rows(commands.values())
        parts += ["## Commands", "Several commands share these options.", _table(shared)]
        for name, command in commands.items():
            parts += self.command(name, command, shared)
        return "\n\n".join([INTRODUCTION, "\n".join(contents), *parts]) + "\n"

    @staticmethod
    def _contents(title: str, headings: dict[str, str]) -> str:
        links = [f"[{name}](#{_anchor(_heading(path))})" for name, path in headings.items()]
        return _bullet(f"**{title}:** {', '.join(links)}")

    def entry(self, name: str, thing: Any) -> Iterator[str]:
        """The paragraphs on one function, or on one class and its members."""
        yield f"### {_heading(name)}"
        if _arguments(thing) and "Args:" in (thing.__doc__ or ""):  # a class with only attributes is made by robench
            call = textwrap.fill(self._call(name.rpartition(".")[2], thing), WIDTH, subsequent_indent="    ")
            yield f"```python\n{call}\n```"
        if inspect.isclass(thing) and thing.__base__ and thing.__base__.__name__ in dir(robench):
            yield f"A subclass of `{thing.__base__.__name__}`."
        doc = self._parsed(name, thing)
        yield (doc.description or "").strip()
        bullets, recurring = self._arguments_of(name, doc)
        bullets += _references(recurring) + _outcomes(doc)
        for short, member in _members(thing) if inspect.isclass(thing) else ():
            call = short if isinstance(member, property | cached_property) else self._call(short, member)
            kind = ", a class method" if inspect.ismethod(member) else ""
            doc = self._parsed(f"{name}.{short}", member)
            arguments, recurring = self._arguments_of(name, doc)
            arguments += _references({entry: names for entry, names in recurring.items() if entry != name})
            bullets.append(" ".join([f"**`{call}`**{kind}:", _one_line(doc.description), *arguments, *_outcomes(doc)]))
        if bullets:
            yield "\n".join(map(_bullet, bullets))

    def _arguments_of(self, entry: str, doc: Docstring) -> tuple[list[str], dict[str, list[str]]]:
        """Explain the new arguments, and list the recurring ones by the entry that explained them."""
        new = []
        recurring: dict[str, list[str]] = {}
        for each in doc.params:
            words = _one_line(each.description)
            as_in_run = each.arg_name in AS_IN_RUN and f"{entry}.{each.arg_name}" not in UNLIKE_RUN
            key = each.arg_name, "" if as_in_run and entry.islower() else words  # only classes have capitals
            if key in self._first_entry and each.args[0] == "param":  # an attribute is always explained
                recurring.setdefault(self._first_entry[key], []).append(f"`{each.arg_name}`")
            else:
                self._first_entry[key] = entry
                new.append(f"`{each.arg_name}`: {words}")
        return new, recurring

    @staticmethod
    def _call(name: str, thing: Any) -> str:
        return f"{name}{inspect.Signature(_arguments(thing))}".replace("'", '"')

    def _parsed(self, name: str, thing: Any) -> Docstring:
        """Read a docstring, and note what it leaves unexplained."""
        written = thing.__doc__ or ""
        if written.startswith(f"{getattr(thing, '__name__', name)}("):  # what Python gives a dataclass that has none
            written = ""
        doc = google.parse(written)
        if not doc.short_description:
            self.gaps.append(f"{name} has no docstring")
        arguments = [each.name for each in _arguments(thing)]
        explained = [each.arg_name.lstrip("*") for each in doc.params if each.description]
        self.gaps += [f"{name} does not explain {each}" for each in arguments if each not in explained]
        if not inspect.isclass(thing):  # a class may also explain attributes that are no arguments
            self.gaps += [f"{name} explains {each}, and takes none" for each in explained if each not in arguments]
        return doc

    def command(self, name: str, command: Any, shared: Collection[str] = ()) -> Iterator[str]:
        """The paragraphs on one command. It only names those of its options whose rows are `shared`."""
        options = _options(command)
        self.gaps += [f"robench {name} does not explain {option.opts[0]}" for option in options if not option.help]
        yield from [f"### `robench {name}`", inspect.cleandoc(command.help)]
        if common := [f"`{_name(option)}`" for option in options if _row(option) in shared]:
            yield textwrap.fill(f"Shared options: {', '.join(common)}.", WIDTH, break_on_hyphens=False)
        if own := [_row(option) for option in options if _row(option) not in shared]:
            yield _table(own)


def main() -> None:
    reference = Reference()
    PAGE.write_text(reference.page(), encoding="utf-8")
    sys.exit("\n".join(reference.gaps) or 0)


if __name__ == "__main__":
    main()
