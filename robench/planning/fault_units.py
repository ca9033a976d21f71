"""Giving a fault's levels the unit that its suite states."""

from collections.abc import Sequence

from robench.envs.anatomy import Part
from robench.errors import InputError
from robench.specs import units
from robench.specs.faults import FaultRecord
from robench.threats.faults import Fault


def plain(unit: str) -> dict[str, object]:
    return {"unit": unit, "style": "plain"}


def changed(fault: FaultRecord, **changes: object) -> FaultRecord:
    return fault.model_copy(update={"parts": (fault.parts[0].model_copy(update=changes),)})


def in_units_of(fault: FaultRecord, parts: Sequence[Part], unit: str | None, sizes: tuple[float, ...]) -> FaultRecord:
    """Put the levels in the physical unit of these sensors or motors, or in another `unit` of the same kind."""
    if len(own := {part.unit for part in parts}) > 1:
        examples = " and ".join(
            f"{part.name} ({part.unit or 'no unit'})" for part in {p.unit: p for p in parts}.values()
        )
        raise InputError(f"{examples} have different units; make an entry for each unit")
    native = own.pop()
    if unit and not native:
        raise InputError(
            f"the unit of {parts[0].name} is not known; name it with its places and unit, or drop {unit!r}"
        )
    rate = units.factor(unit, native) if unit and native else 1.0
    return changed(fault.model_copy(update=plain(unit or native or "raw units")), rate=rate, sizes=sizes)


def in_unit(fault: FaultRecord, kind: type[Fault], unit: str) -> FaultRecord:
    """Hand a fault its level in the unit that its class states. If it states none, `unit` only names it."""
    if fault.style != "plain":
        return _converted(fault, unit)
    named = fault.model_copy(update={"unit": unit}) if fault.unit == Fault.unit else _converted(fault, unit)
    return named if kind.affects == "body" else changed(named, sizes=(1.0,))


def _converted(fault: FaultRecord, unit: str) -> FaultRecord:
    """Put the levels in another unit: a time in place of steps, or percent in place of a share."""
    if unit == fault.unit:
        return fault
    if fault.style == "steps":
        assert fault.step_seconds is not None
        rate = units.factor(unit, "s") / fault.step_seconds
    else:
        rate = units.factor(unit, units.SHARE if fault.style == "share" else fault.unit)
    words = plain(unit) | {"highest": fault.highest and units.rounded(fault.highest / rate)}
    return changed(fault.model_copy(update=words), rate=rate)
