"""Faults as a threat model, so that the rollout can play episodes under them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from robench.envs import Env, EnvFactory, TaskFactory
from robench.envs.stepper import Array
from robench.errors import RunError
from robench.specs.threat import ThreatIdentity
from robench.threats.faults.base import Builtin, Fault
from robench.threats.faults.chosen import Chosen
from robench.threats.faults.stack import FIRST_STREAM, Installed, Stack
from robench.threats.model import Disturbance, Episode, Situation

WITHOUT_RANDOM = "without the random faults"


class Adversary(Protocol):
    def moves(self, time: int, situation: Situation, sensed: Array) -> Array:
        """One for each running episode. `sensed` holds the observations that the moves are added to."""


class Variant(NamedTuple):
    """One way in which a level can go wrong: a variant of each fault, or None to leave that fault out."""

    ways: tuple[str | None, ...]

    def __str__(self) -> str:
        return ", ".join([*filter(None, self.ways), *([WITHOUT_RANDOM] if None in self.ways else [])])


@dataclass(frozen=True)
class Faults:
    """Some faults at once, all at one `level`, in one of their variants."""

    installed: tuple[Installed, ...]
    level: float
    variant: int = 0

    def at(self, level: float, variant: int = 0) -> Self:
        return replace(self, level=level, variant=variant)

    @property
    def searched(self) -> bool:
        return any(issubclass(part.kind, Chosen) and not part.kind.at_random for part in self.installed)

    @cached_property
    def variants(self) -> list[Variant]:
        """The search is weaker where it cannot foresee the episode. So it also gets its turn without random faults."""
        rng = np.random.default_rng(0)
        each = [part.begin(self.level, "", rng).variants for part in self.installed]
        random = [issubclass(part.kind, Builtin) and part.kind.random for part in self.installed]
        found = [Variant(ways) for ways in product(*each)]
        if self.searched and any(random):
            calm = [(None,) if drawing else ways for ways, drawing in zip(each, random, strict=True)]
            found += map(Variant, product(*calm))
        return found

    def stack(self, seed: int, boost: float = 1.0) -> Stack:
        """`boost` multiplies the level of the adversary's faults, for a search that looks beyond the budget."""
        faults = []
        for index, (part, way) in enumerate(zip(self.installed, self.variants[self.variant].ways, strict=True)):
            level = 0 if way is None else self.level * (boost if issubclass(part.kind, Chosen) else 1)
            faults.append(part.begin(level, way or "", np.random.default_rng([seed, FIRST_STREAM + index])))
        return Stack(faults)

    def configure(self, make_env: EnvFactory) -> TaskFactory:
        assert isinstance(make_env, TaskFactory)
        faults = self.stack(0).faults
        changing = [fault for fault in faults if type(fault).configure is not Fault.configure]
        arguments = {name: value for fault in faults for name, value in fault.arguments().items()}
        return replace(
            make_env,
            task=make_env.task.model_copy(update={"args": make_env.task.args | arguments}),
            changes=tuple(partial(_configured, fault) for fault in changing),
            only_model_changes=all(type(fault).configure.__module__.startswith("robench.") for fault in changing),
        )

    def identity(self) -> ThreatIdentity:
        names = ", ".join(part.kind.__name__ for part in self.installed)
        return ThreatIdentity.of(f"faults: {names}", self.installed[0].robot.scale.ravel().tolist(), None)

    def begin(self, attack: Adversary | None, episodes: Sequence[Episode]) -> "FaultsAtWork":
        """Without an `attack`, no moves are made but those of the faults that move at random."""
        return FaultsAtWork(self, attack, episodes)


def _configured(fault: Fault, env: Env) -> Env:
    return fault.configure(env) or env


class FaultsAtWork(Disturbance):
    """After each step, `chosen` holds the agent's own actions, and `moves` what the budgets allowed of the moves."""

    def __init__(self, model: Faults, adversary: Adversary | None, episodes: Sequence[Episode]) -> None:
        self._model, self._adversary, self.time = model, adversary, 0
        self.stacks = [model.stack(episode.seed) for episode in episodes]
        self._unused_streams = self._streams()

    def _streams(self) -> list[object]:
        return [fault.rng.bit_generator.state for stack in self.stacks for fault in stack.faults if fault.level]

    @property
    def drew(self) -> bool:
        """Whether a fault has drawn at random."""
        return self._streams() != self._unused_streams

    def configure(self, make_env: EnvFactory) -> EnvFactory:
        return self._model.configure(make_env)

    def observe(self, situation: Situation) -> Tensor:
        stacks, true = [self.stacks[row] for row in situation.rows], situation.observations.numpy()
        sensed = np.array([stack.sense(observation) for stack, observation in zip(stacks, true, strict=True)])
        self.moves = np.zeros((len(stacks), stacks[0].move_size), np.float32)
        if self._adversary is not None:
            self.moves[:] = self._adversary.moves(self.time, situation, sensed)
            if not np.isfinite(self.moves).all():
                raise RunError("the adversary made a move that is not finite")
        shown = [stack.mislead(*own) for stack, *own in zip(stacks, sensed, self.moves, strict=True)]
        return torch.from_numpy(np.array(shown, np.float32))

    def act(self, situation: Situation, actions: Tensor) -> Tensor:
        self.chosen, self.time, sent = actions.numpy(), self.time + 1, []
        for index, row in enumerate(situation.rows.tolist()):
            mask = None if situation.mask is None else situation.mask[index].numpy()
            sent.append(self.stacks[row].act(self.chosen[index, ...], mask))
            if (kick := self.stacks[row].kick()) is not None:
                situation.stepper.kick(row, kick)
        return torch.from_numpy(np.array(sent, self.chosen.dtype))
