"""Faults of the physics itself. Each is played in both directions, and the worse mean counts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from robench.envs import Env
from robench.envs.dynamics import ScaledModel
from robench.envs.snapshots import is_mujoco
from robench.errors import InputError
from robench.threats.faults.base import Fault

NO_MUJOCO = "needs a MuJoCo model; for another simulator, a suite can sweep a task argument"
RELATIVE = "relative change"


class _TwoWays(Fault):
    unit, style, affects, highest = RELATIVE, "share", "body", 100

    @property
    def factor(self) -> float:
        return 1 + self.level if self.variant == self.variants[0] else 1 / (1 + self.level)


class ModelScaling(_TwoWays):
    """Multiplies some `arrays` of a MuJoCo model. It is the only `configure` that the fast stepper can follow."""

    arrays: ClassVar[tuple[str, ...]]

    def why_not_applicable(self, env: Env) -> str | None:
        return None if is_mujoco(env.unwrapped) else NO_MUJOCO

    def configure(self, env: Env) -> Env | None:
        return ScaledModel(env, dict.fromkeys(self.arrays, self.factor)) if self.level else None


class Mass(ModelScaling):
    """Every body's mass and inertia, times 1 + level or divided by it."""

    levels, meaning, variants = (0.1, 0.25, 0.5), "change in mass", ("heavier", "lighter")
    arrays = ("body_mass", "body_inertia")


class Friction(ModelScaling):
    """The friction of every contact, times 1 + level or divided by it."""

    levels, meaning, variants = (0.25, 0.5, 1), "change in friction", ("more friction", "less friction")
    arrays = ("geom_friction", "pair_friction")  # a contact takes the larger friction of its geoms, so all change

    def why_not_applicable(self, env: Env) -> str | None:
        core: Any = env.unwrapped
        if is_mujoco(core) and not core.model.npair:
            touching = core.model.geom_contype[:, None] & core.model.geom_conaffinity
            if not (touching * (core.model.geom_bodyid[:, None] != core.model.geom_bodyid)).any():
                return "nothing in the model can touch"
        return super().why_not_applicable(env)


class Argument(_TwoWays):
    """The task's argument `name`, as its `nominal` value times 1 + level, or divided by it.

    With `change` set to "increase" or "decrease", the level is added to the nominal value, or taken from it.
    """

    levels = (0.1, 0.25, 0.5)
    variants: tuple[str, ...] = ("higher", "lower")
    name, nominal, change = "", 0.0, "factor"

    @classmethod
    def checked_options(cls, options: dict[str, Any], eps: float, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if not options.get("name"):
            raise InputError('it needs the argument\'s name, as in options = { name = "g" }')
        if options.get("change", "factor") not in ("factor", "increase", "decrease"):
            raise InputError("the option change must be factor, increase or decrease")
        usual = arguments.get(options["name"])
        return {"nominal": float(usual)} | options if isinstance(usual, int | float) else options

    def why_not_applicable(self, env: Env) -> str | None:
        if "nominal" not in vars(self):
            return f"robench finds no number for the task's argument {self.name}; give the option nominal"
        if self.change == "factor" and not self.nominal:
            return f"no factor changes {self.name}, which is 0; set the option change to increase or decrease"
        return None

    def begin(self) -> None:
        if self.change != "factor":
            self.variants = ("",)

    def arguments(self) -> dict[str, Any]:
        if self.change == "factor":
            return {self.name: self.nominal * self.factor}
        return {self.name: self.nominal + (self.level if self.change == "increase" else -self.level)}
