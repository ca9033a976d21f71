"""The jobs that tell how fragile a robot's fall is, by making its moves again where things differ a little."""

from contextlib import closing

import numpy as np
import torch

from robench.attacks import Target
from robench.envs.stepper import Array
from robench.envs.steppers import open_stepper
from robench.policies import State
from robench.rollout.world import View, World
from robench.runner.batteries import play_adversaries
from robench.runner.episodes import StoredEpisode, reading
from robench.runner.execution.jobs import Chain, together
from robench.runner.line_up import Battery
from robench.runner.plan import Plan
from robench.specs.fragility import SMALL_NOISE, Fragility
from robench.storage.tracks import FaultDetails
from robench.threats.faults import Faults, Reach
from robench.threats.faults.model import FaultsAtWork

REPLAYS_IN_A_RUN = 5  # of each kind, for each fall
GRACE = 50  # steps after the last move, within which a fall still counts
NOISE_STREAM = 9  # of a seed's random streams


def of_run(plan: Plan, battery: Battery) -> Chain[list[Fragility]]:
    """Measure each fall that the search found under one fault."""
    episodes = yield from play_adversaries(plan, battery, battery.playable)
    chains = []
    for played in episodes.under(battery.threat):
        falls = [episode for episode in played.episodes if not (episode.outcome.truncated or played.drew)]
        chains += [of_fall(plan, battery, played.cell.level, fall, REPLAYS_IN_A_RUN) for fall in falls]
    return (yield from together(chains))


def of_fall(plan: Plan, battery: Battery, level: float, fall: StoredEpisode, replays: int) -> Chain[Fragility]:
    """Measure one fall, with so many `replays` of each kind."""
    name = battery.faced.name
    arguments = battery.threat, fall.seed, replays
    key = [battery.threat.key, fall.key, replays]
    job = plan.job(f"{name} at {level:.4g}, replays", list, _replay, arguments, key)
    (fell,) = yield [reading(job, [fall], lambda: [fall.track().fault])]
    with_noise = sum(fell[:replays])
    from_others = sum(fell[replays:])
    return Fragility(
        fault=name, eps=level, seed=fall.seed, replays=replays, with_noise=with_noise, from_other_starts=from_others
    )


@torch.no_grad()
def _replay(target: Target, device: str, faults: Faults, seed: int, replays: int, details: FaultDetails) -> list[bool]:
    """Tell whether each replay falls: first those with noise, and then those from other starts."""
    faults = faults.at(details.level, details.variant)
    seeds = [seed] * replays + list(range(seed + 1, seed + 1 + replays))
    noise = np.zeros((len(seeds), *target.policy.observation_shape), np.float32)
    noise[:replays] = SMALL_NOISE * target.threat.scale.numpy()
    rng = np.random.default_rng([seed, NOISE_STREAM])

    def act(view: View, shown: Array) -> tuple[Array, State | None]:
        noisy = shown + noise[view.rows] * rng.uniform(-1, 1, shown.shape).astype(np.float32)
        outputs, memory = target.policy.step(torch.from_numpy(noisy), view.memory)
        return target.policy.action(outputs).numpy(), memory

    with closing(open_stepper(faults.configure(target.agent.make_env))) as stepper:
        world = World(stepper, target.policy, act)
        world.reset(seeds, FaultsAtWork(faults, None, seeds))
        lasting = any(fault.reaches is Reach.OFFSET for fault in faults.stack(0).chosen)
        return _falls(world, len(seeds), details.moves, lasting)


def _falls(world: World, count: int, moves: Array, lasting: bool) -> list[bool]:
    """Make the `moves` in every row, and then none. A `lasting` offset is played to the episode's end."""
    fell = np.zeros(count, bool)
    rows = np.arange(count)
    time = 0
    while len(rows) and (lasting or time < len(moves) + GRACE):
        move = moves[time] if time < len(moves) else np.zeros_like(moves[0])
        _, step = world.step(world.look(rows), np.tile(move, (len(rows), 1)))
        fell[rows] = step.terminated & ~step.unstable
        rows = rows[~step.ended]
        time += 1
    return list(fell.tolist())
