"""What every spec file shares: strict keys, a format version, and one-line errors."""

import difflib
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from robench.errors import InputError
from robench.storage import files, formats

FORMAT_VERSION = 1  # of every kind of file that has no upgrades


def parse_eps(value: object) -> float:
    """A finite, non-negative number, or a fraction such as "1/255"."""
    try:
        top, slash, bottom = str(value).partition("/")
        eps = float(top) / (float(bottom) if slash else 1.0)
    except (ValueError, ZeroDivisionError):
        eps = math.nan
    if not 0 <= eps <= 1e6:
        raise ValueError(f"eps must be a number from 0 to 1e6, such as 0.075 or 1/255, not {value!r}")
    return eps + 0.0  # no negative zero


Eps = Annotated[float, BeforeValidator(parse_eps)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Steps = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=10**9)]


class Spec(BaseModel):
    """An immutable group of settings that refuses unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    upgrades: ClassVar[tuple[formats.Upgrade, ...]] = ()  # for a whole file: one for each format version after 1

    def plain(self) -> dict[str, Any]:
        """The settings as JSON or TOML values."""
        return self.model_dump(mode="json", exclude_none=True)


S = TypeVar("S", bound=Spec)


def check_version(content: Mapping[str, Any], source: object) -> None:
    """Refuse a file of a format that this release does not know."""
    formats.upgraded(content, (), source)


def validate(model: type[S], content: Mapping[str, Any], source: object) -> S:
    """Build `model`, or name the first setting in `source` that is wrong."""
    content = formats.upgraded(content, model.upgrades, source)
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(wrong := str(problem["loc"][-1]), _keys(model) - {wrong}, n=1)
            cause = f"unknown key {key!r}; " + (f"did you mean {close[0]!r}?" if close else "remove it")
        elif problem["type"] == "missing":
            cause = f"the key {key!r} is missing; add it"
        elif problem["type"] == "value_error":
            cause = f"{key}: {problem['ctx']['error']}".removeprefix(": ")
        else:
            cause = f"{key} is {problem['input']!r:.60}; {problem['msg'][0].lower()}{problem['msg'][1:]}"
        raise InputError(f"{source}: {cause}") from None


def _keys(model: type[Spec]) -> set[str]:
    schema = model.model_json_schema()
    return {key for part in [schema, *schema.get("$defs", {}).values()] for key in part.get("properties", ())}


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's content."""
    text = files.read_text(path, limit=4 << 20)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        # With escapes, so that a pasted curly quote or no-break space shows.
        raise InputError(f"{path}: not valid TOML: {error}; correct the line {line[:80]!a}") from None
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply; check that it is the right file") from None


def write_toml(path: Path, spec: Spec) -> None:
    """Store a spec so that `read_toml` and `validate` give it back."""
    files.write(path, tomli_w.dumps(spec.plain(), indent=2))


def parse_assignments(assignments: Iterable[str], flag: str) -> dict[str, Any]:
    """KEY=VALUE words as a dict. A value is TOML where it parses as TOML, and text otherwise."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise InputError(f"{flag} {assignment!r}: expected KEY=VALUE")
        try:
            values[key] = tomllib.loads(f"v = {text.lower() if text in ('True', 'False') else text}")["v"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, table by table."""
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = overlay(merged[key], value) if nested else value
    return merged
