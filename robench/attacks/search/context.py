"""What all the sweeps of one search share: the world, the aim, and each seed's worst episode so far."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from robench.attacks.base import Target
from robench.attacks.search.aim import Aim, ObservationAim
from robench.attacks.search.edges import Edges
from robench.attacks.search.fault_aim import FaultAim
from robench.attacks.search.landmarks import Landmarks
from robench.attacks.search.paths import Path
from robench.attacks.search.problem import Problem
from robench.attacks.search.robot_aim import RobotAim
from robench.envs.gym_stepper import Copying
from robench.envs.steppers import open_stepper
from robench.envs.wrappers import Meter
from robench.rollout.world import World
from robench.threats.faults import Faults


class Context:
    """Seeds are known by their places in the problem's list. The aim's target must be `metered`."""

    def __init__(self, aim: Aim, world: World, worst: list[Path]) -> None:
        assert aim.target.agent.meter is not None
        self.aim = aim
        self.world = world
        self.worst = worst
        self.seeds = aim.problem.seeds
        self.rng = aim.rng
        self.meter = aim.target.agent.meter
        self.clean = Landmarks(aim.usual, aim.unit)
        self.edges: Edges | None = None  # once a survey has seen episodes end

    @property
    def clean_length(self) -> int:
        return max((len(track.actions) for track in self.aim.problem.clean), default=1)

    @property
    def longest(self) -> int:
        """The steps of the longest episode that is known, clean or attacked."""
        return max(self.clean_length, *(len(path.rewards) for path in self.worst))

    @property
    def lowest(self) -> Path:
        return min(self.worst, key=lambda path: path.total)


def metered(target: Target) -> Target:
    """Make sure that the target's simulator steps are counted."""
    return replace(target, agent=replace(target.agent, meter=target.agent.meter or Meter()))


def aim_at(target: Target, problem: Problem) -> Aim:
    """Choose the aim for the problem's threat."""
    budget = target.budget.search
    rng = np.random.default_rng([budget.seed, budget.steps, problem.seeds[0]])
    clean = np.concatenate([track.shown(target.policy.observation_shape) for track in problem.clean])
    if isinstance(problem.threat, Faults):
        return (RobotAim if RobotAim.suits(target) else FaultAim)(target, problem, clean, rng)
    return ObservationAim(replace(target, threat=problem.threat), problem, clean, rng)


@contextmanager
def opened(aim: Aim, worst: list[Path], copying: Copying) -> Iterator[Context]:
    """Open a world for a search that has to beat `worst`."""
    with closing(open_stepper(aim.make_env, copying)) as stepper:
        yield Context(aim, World(stepper, aim.target.policy, aim.act), list(worst))
