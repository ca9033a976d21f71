"""An episode's readings, perturbations and actions, by the names of the sensors and motors."""

from collections.abc import Sequence

import numpy as np

from robench.envs.anatomy import Part
from robench.envs.stepper import Array
from robench.planning import named_parts
from robench.reporting.explaining import MOST_ROWS, Timeline
from robench.rollout.interrupted import Course
from robench.runner.plan import Plan
from robench.storage.witnesses import Witness


def timeline_of(plan: Plan, course: Course, witness: Witness | None) -> Timeline:
    """A sensor of several inputs is shown by the one of the largest size at each step."""

    def by_part(values: Array, parts: Sequence[Part]) -> dict[str, Array]:
        own = {part.name: values.reshape(course.length, -1)[:, part.places] for part in parts}
        return {name: each[np.arange(course.length), np.abs(each).argmax(1)] for name, each in own.items()}

    sensors = named_parts.sensors(plan.agent, plan.threat.sensors)
    sensors = sensors if len(sensors) <= MOST_ROWS else named_parts.grouped(sensors)
    motors = named_parts.motors(plan.agent, plan.threat.motors) or [Part("action", (0,))]
    scale = np.array(plan.threat.scale.state)
    changes = (course.shown - course.observations).reshape(course.length, -1) / np.where(scale > 0, scale, np.inf)
    added = {}
    if witness and witness.fault:
        added = by_part(course.actions - witness.fault.chosen, motors)
        added = {name: values for name, values in added.items() if values.any()}
        if velocities := witness.fault.kicks.shape[1]:
            added |= by_part(witness.fault.kicks, [Part("kick, m/s", tuple(range(velocities)))])
    readings = by_part(course.observations, sensors)
    return Timeline(course.rewards, readings, by_part(course.actions, motors), by_part(changes, sensors), added)
