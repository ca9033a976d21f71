"""What Gymnasium documents of its own tasks. It holds for their classes, under whatever name a user makes them."""

from robench.envs.snapshots import layers
from robench.envs.wrappers import Env
from robench.specs.task import Termination, documented_termination

_ENDLESS = ("HalfCheetah", "HumanoidStandup", "Pendulum", "Pusher", "Reacher", "Swimmer")
_STEP_ATTRIBUTES = {"Acrobot": "dt", "CartPole": "tau", "Pendulum": "dt"}
# A subclass may replace these, and still step and end as Gymnasium's class does.
_BESIDE_THE_STEP = {"reset", "reset_model", "render", "metadata", "_get_obs", "_get_ob", "_get_rew", "_get_reset_info"}
# The wrappers of these packages pass on the end of an episode as it is.
_FAITHFUL_PACKAGES = ("gymnasium", "robench", "stable_baselines3", "sb3_contrib")


def _task_name(env: Env) -> str:
    """Name the class of Gymnasium whose steps the unwrapped task takes, such as "Hopper". It is empty for any other."""
    own_names: set[str] = set()
    for kind in type(env.unwrapped).__mro__:
        if kind.__module__.startswith("gymnasium.envs."):
            replaced = own_names & set(dir(kind))
            return kind.__name__.removesuffix("Env") if replaced <= _BESIDE_THE_STEP else ""
        own_names |= {name for name in vars(kind) if not name.startswith("__")}
    return ""


def _ends_as_documented(env: Env) -> bool:
    """Tell whether no code of the user's sees a step, since that might end episodes for reasons of its own."""
    modules = [str(getattr(type(layer).step, "__module__", "")) for layer in layers(env)]
    return all(module.partition(".")[0] in _FAITHFUL_PACKAGES for module in modules)


def termination(env: Env) -> Termination | None:
    """Look up what an early end means."""
    return documented_termination(_task_name(env)) if _ends_as_documented(env) else None


def never_ends_early(env: Env) -> bool:
    return _task_name(env) in _ENDLESS and _ends_as_documented(env)


def step_seconds(env: Env) -> float | None:
    """Read the length of the unwrapped task's step, for those that have no simulator to ask."""
    attribute = _STEP_ATTRIBUTES.get(_task_name(env))
    return None if attribute is None else float(getattr(env.unwrapped, attribute))
