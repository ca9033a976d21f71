"""The faults by name."""

from robench import plugins
from robench.errors import InputError, unknown
from robench.threats.faults.base import Fault
from robench.threats.faults.chosen import ActionAttack, Bias, Error, Push, RandomPush, RandomSparse, Sparse
from robench.threats.faults.dynamics import Argument, Friction, Mass
from robench.threats.faults.motors import ActionDelay, ActionNoise, WeakMotors
from robench.threats.faults.sensors import Delay, Dropout, Noise

FAULTS: dict[str, type[Fault]] = {
    "noise": Noise,
    "bias": Bias,
    "delay": Delay,
    "dropout": Dropout,
    "action_noise": ActionNoise,
    "action_delay": ActionDelay,
    "action_attack": ActionAttack,
    "weak_motors": WeakMotors,
    "mass": Mass,
    "friction": Friction,
    "push": Push,
    "sparse": Sparse,
    "error": Error,
    "argument": Argument,
    "random_push": RandomPush,
    "random_sparse": RandomSparse,
}


def find_fault(name: str) -> type[Fault]:
    """The class of a built-in fault, or of a user's own as `package.module:Class`."""
    if name in FAULTS:
        return FAULTS[name]
    if not plugins.is_reference(name):
        raise InputError(f"{unknown('fault', name, FAULTS)}, or give package.module:Class")
    kind = plugins.resolve(name)
    if not (isinstance(kind, type) and issubclass(kind, Fault)):
        raise InputError(f"{name} is no fault; make it a subclass of robench.Fault")
    return kind
