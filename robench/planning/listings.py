"""Which entry of a suite gives a task its eps and its scale."""

from typing import NamedTuple

import numpy as np

from robench import envs
from robench.errors import InputError
from robench.specs import versions
from robench.specs.faults import load_either
from robench.specs.suite import Suite, SuiteTask, builtin_suites
from robench.specs.task import Scale, Task, family
from robench.zoo import Agent

COMPARED_SEEDS, COMPARED_STEPS = 3, 10


class Listing(NamedTuple):
    """The eps and the scale that the suite's entry for `env` gives a task. The scale is None if it may not fit."""

    env: str
    eps: float
    scale: Scale | None


def listing_of(agent: Agent, suite: Suite) -> Listing | None:
    """The entry for the agent's task, or else for another version of it, or for the task with other arguments."""
    task = agent.card.task
    if listed := suite.find(task) or _with_other_arguments(task, suite):
        return Listing(listed.env, listed.eps, listed.scale)
    relatives = [listed for listed in suite.tasks if family(listed.env) == family(task.env)]
    relatives.sort(key=lambda listed: listed.args != task.args)
    for listed in relatives:
        if scale := _proved_scale(agent, listed):
            return Listing(listed.env, listed.eps, scale)
    return Listing(relatives[0].env, relatives[0].eps, None) if relatives else None


def _with_other_arguments(task: Task, suite: Suite) -> SuiteTask | None:
    """A user's own suite declares its scale for the task under any arguments."""
    namesakes = [listed for listed in suite.tasks if listed.env == task.env]
    if not namesakes or _is_builtin(suite):
        return None
    fitting = [listed for listed in namesakes if all(task.args.get(key) == value for key, value in listed.args.items())]
    most = max((len(listed.args) for listed in fitting), default=0)
    closest = [listed for listed in fitting if len(listed.args) == most] or namesakes
    if any((listed.scale, listed.eps) != (closest[0].scale, closest[0].eps) for listed in closest):
        raise InputError(f"{suite.name} lists {task.env} with several scales, and none is for {task}; list that too")
    return closest[0]


def _is_builtin(suite: Suite) -> bool:
    return suite.name in builtin_suites() and suite == load_either(suite.name)


def _proved_scale(agent: Agent, listed: SuiteTask) -> Scale | None:
    """The entry's scale, if the agent's task shows the same inputs as a task which that scale is known to fit."""
    bare = Task(env=agent.card.task.env, args=agent.card.task.args)
    reference = versions.stock(bare)
    scale = versions.carried_over(listed.scale, listed.task, reference)
    if scale is None:
        reference = listed.task
        scale = listed.scale
    if reference == bare:
        return scale
    with envs.make(bare, agent.env_factory) as ours, envs.make(reference) as theirs:
        same = _show_the_same(ours, theirs)
    return scale if same else None


def _show_the_same(ours: envs.Env, theirs: envs.Env) -> bool:
    """Whether two tasks give the same observations for the same seeds and actions."""
    if ours.observation_space.shape != theirs.observation_space.shape or ours.action_space != theirs.action_space:
        return False
    ours.action_space.seed(0)
    for seed in range(COMPARED_SEEDS):
        seen, info = ours.reset(seed=seed)
        if not np.allclose(np.array(seen), theirs.reset(seed=seed)[0]):
            return False
        for _ in range(COMPARED_STEPS):
            action = envs.random_action(ours, info)
            seen, _, terminated, truncated, info = ours.step(action.copy())
            seen = np.array(seen)
            expected, _, they_terminated, they_truncated, _ = theirs.step(action)
            if not np.allclose(seen, expected):
                return False
            if terminated or truncated or they_terminated or they_truncated:
                break
    return True
