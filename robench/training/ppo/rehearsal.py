"""Training on the search's finds: episodes begin on the way to a fall, or at the edge of the reachable states."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from robench.envs import EnvFactory, snapshots
from robench.envs.stepper import Array
from robench.envs.steppers import open_stepper
from robench.errors import InputError
from robench.learning.collect import Collector, Midway, hidden_seed
from robench.specs import ppo as specs
from robench.training.ppo.drift import Drift
from robench.training.ppo.parts import View
from robench.training.ppo.sweep import SEGMENT, PushedAgent, Route, Sweep

KEPT_ROUTES = 64
FALL_ODDS = 3  # of a route to a fall, beside 1 for any other
FIRST_LEAD, JITTER = 10, 2  # in segments: how far before a route's end its rehearsals begin, and how much that varies
EARLIER, LATER = 2, 1  # the segments by which that place moves after a fall, and after a rehearsal without one
EASIER, HARDER = 0.95, 1.08  # what multiplies the sweeps' eps after one that found a fall soon, and after any other
SOON = 0.7  # a share of the sweep's steps
BOOSTS = (0.1, 2.0)  # the limits of the sweeps' eps, as multiples of the recipe's


@dataclass
class _Scene:
    """A route, and the segment around which its rehearsals begin."""

    route: Route
    place: int
    starts: list[Midway] = field(default_factory=list)  # one for each segment, once it has been needed


class Rehearsal(Drift):
    """Replays a route's pushes from a state on that route. Past its end, and after a reset, it pushes as `Drift` does.

    Nothing is learned where a fall is certain, so a rehearsal that ends in one moves the route's next ones earlier.
    """

    def __init__(self, settings: specs.Rehearsal, make_env: EnvFactory, envs: int, actions: int) -> None:
        if reason := snapshots.why_not_restorable(make_env):
            raise InputError(f"robust.rehearsal must copy the task in mid-episode, but {reason}; use robust.drift")
        super().__init__(settings.hold, envs, actions)
        self.settings = settings
        self.make_env = make_env
        self.boost = np.ones(())  # the sweeps' eps, as a multiple of the recipe's
        self.scenes: list[_Scene] = []  # the latest last
        self.playing = np.full(envs, -1)  # each environment's scene, or -1
        self.times = np.zeros(envs, int)  # the steps since each episode's reset
        self.ends = np.full(envs, settings.length)  # the time at which each episode is broken off

    def search(
        self, agent_at: Callable[[float], PushedAgent], memory_size: int, unit: Array, rng: np.random.Generator
    ) -> None:
        """Sweep once against `agent_at(boost)`. The routes that it finds replace the oldest."""
        width = self.settings.width
        memories = np.zeros((width, memory_size), np.float32)
        directions = rng.standard_normal((width, self.directions.shape[1]), dtype=np.float32)
        with closing(open_stepper(self.make_env)) as stepper:
            sweep = Sweep(stepper, agent_at(float(self.boost)), unit, rng)
            routes = sweep.run(hidden_seed(rng), self.settings.depth, memories, directions)
        fell_soon = any(route.fell and len(route.actions) < SOON * self.settings.depth for route in routes)
        self.boost[...] = np.clip(self.boost * (EASIER if fell_soon else HARDER), *BOOSTS)
        self.scenes += [_Scene(route, max(0, len(route.directions) - FIRST_LEAD)) for route in routes]
        dropped = max(0, len(self.scenes) - KEPT_ROUTES)
        del self.scenes[:dropped]
        self.playing[:] = np.maximum(self.playing - dropped, -1)

    def _steer(self, rng: np.random.Generator) -> Tensor:
        directions = super()._steer(rng)
        for row in np.flatnonzero(self.playing >= 0):
            route = self.scenes[self.playing[row]].route
            if self.times[row] < len(route.actions):
                direction = torch.from_numpy(route.directions[self.times[row] // SEGMENT])
                directions[row] = direction / direction.square().mean().sqrt()  # a push of full strength
        return directions

    def push(self, view: View) -> Tensor:
        pushes = super().push(view)
        self.times += 1
        return pushes

    def is_over(self) -> Array:
        """Tell for each environment whether its episode has lasted long enough."""
        return self.times >= self.ends

    def begin(self, row: int, fell: bool, collector: Collector, memory: Array, rng: np.random.Generator) -> None:
        """Begin an environment's next episode. `memory` is the agent's there, and is set in place."""
        if self.playing[row] >= 0:
            last = self.scenes[self.playing[row]]
            last.place = _on_route(last.place + (-EARLIER if fell else LATER), last.route)
        if not self.scenes or rng.random() >= self.settings.share:
            collector.restart(row)
            self.playing[row] = -1
            self.times[row] = 0
            self.ends[row] = self.settings.length
            return
        odds = np.array([FALL_ODDS if scene.route.fell else 1 for scene in self.scenes])
        self.playing[row] = rng.choice(len(odds), p=odds / odds.sum())
        scene = self.scenes[self.playing[row]]
        route = scene.route
        segment = _on_route(scene.place + int(rng.integers(-JITTER, JITTER + 1)), route)
        scene.starts = scene.starts or collector.retrace(row, route.seed, route.actions, SEGMENT)
        collector.resume(row, scene.starts[segment])
        memory[:] = route.memories[segment]
        self.times[row] = segment * SEGMENT
        self.ends[row] = len(route.actions) + self.settings.length

    def tensors(self) -> dict[str, Tensor]:
        arrays = {"boost": self.boost, "playing": self.playing, "times": self.times, "ends": self.ends}
        return super().tensors() | {name: torch.from_numpy(array) for name, array in arrays.items()}

    def state(self) -> dict[str, Array]:
        """The scenes, whose sizes change. They hold no simulator's state, which their seeds and actions give again."""
        state = {"scenes.places": np.array([scene.place for scene in self.scenes], int)}
        for index, scene in enumerate(self.scenes):
            state |= {f"scenes.{name}{index}": np.array(value) for name, value in scene.route._asdict().items()}
        return state

    def restore(self, state: Mapping[str, Array]) -> None:
        self.scenes = []
        for index, place in enumerate(state["scenes.places"].tolist()):
            seed, actions, directions, memories, fell = (state[f"scenes.{name}{index}"] for name in Route._fields)
            self.scenes.append(_Scene(Route(int(seed), actions, directions, memories, bool(fell)), place))


def _on_route(segment: int, route: Route) -> int:
    return min(max(segment, 0), len(route.directions) - 1)
