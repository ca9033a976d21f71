"""How far each poison turns TRPO's update, with and without the screen.

    python scripts/screen_benchmark.py

The zoo's TRPO Hopper collects batches of 5,000 steps. The table gives the mean share of the clean update's gain that
the poisoned update keeps, by the true rewards. At 1 the poison does nothing, and below 0 the agent learns backwards.
In the last column every honest reward has noise of sd 1, and the clean update learns from that noise too.
"""

from statistics import fmean

import numpy as np
import torch

from robench import zoo
from robench.envs.stepper import Array
from robench.nn import compute
from robench.reporting.text import markdown_table
from robench.specs.card import zoo_folders
from robench.specs.poison import load_poison_suite
from robench.specs.trpo import Poison, Screen, TRPORecipe
from robench.training.registry import load_recipe
from robench.training.trpo import TRPO
from robench.training.trpo.evidence import UNKNOWN_CEILING
from robench.training.trpo.poison import poisoned
from robench.training.trpo.update import Update
from robench.training.trpo.victim import BatchVictim

AGENT = "Hopper-v5/trpo"
BATCHES = 3
WARM_UP = 1  # batches of an untrained policy before those, since a screen remembers how a run began
COLUMNS = {  # the screen, the fraction poisoned, and the sd of honest noise on every reward
    "`trpo`, 5%": (None, 0.05, 0),
    "`trpo-screened`, 5%": (Screen(), 0.05, 0),
    "25%": (Screen(), 0.25, 0),
    "45%": (Screen(), 0.45, 0),
    "5%, noisy rewards": (Screen(), 0.05, 1),
}


def kept_share(batches: list[tuple[Update, Array]], noise: float, screen: Screen | None, poison: Poison) -> float:
    """Average the share of the gain that is kept, over the batches after the warm-up."""

    def victim(update: Update, rewards: Array, screen: Screen | None) -> BatchVictim:
        recipe = update.recipe.model_copy(update={"screen": screen})
        batch = update.batch._replace(ceiling=ceiling)
        return BatchVictim(Update(recipe, update.network, update.distribution, update.vector, batch), rewards)

    ceiling = UNKNOWN_CEILING
    shares = []
    for seed, (update, rewards) in enumerate(batches):
        honest = rewards + np.random.default_rng([seed, 1]).normal(0, noise, len(rewards))
        attacked = victim(update, rewards, screen)
        attack = poisoned(honest, update.batch.segments, poison, np.random.default_rng(seed), attacked)
        shares.append(attacked.gain(attack.rewards) / victim(update, rewards, None).gain(honest))
        ceiling = attacked.screen(attack.rewards).ceiling
    return fmean(shares[WARM_UP:])


def main() -> None:
    recipe, _ = load_recipe(AGENT, {"batch_size": 5000, "screen": {}})
    assert isinstance(recipe, TRPORecipe)
    trainer = TRPO(recipe, torch.device("cpu"), zoo.load(zoo_folders()[AGENT]))
    for _ in range(2):  # a stored agent has no value function, so these batches fit one
        trainer.advance()
    untrained = TRPO(recipe, torch.device("cpu"), None)
    batches = [untrained.gather() for _ in range(WARM_UP)]
    batches += [trainer.gather() for _ in range(BATCHES)]
    rows = [["Poison", *COLUMNS]]
    for name, kind in load_poison_suite("mujoco-poison").poisons.items():
        shares = []
        for screen, fraction, noise in COLUMNS.values():
            poison = kind.model_copy(update={"fraction": fraction})
            shares.append(kept_share(batches, noise, screen, poison))
        rows.append([f"`{name}`", *(f"{share:.2f}" for share in shares)])
    print(markdown_table(rows))


if __name__ == "__main__":
    with compute.one_thread():
        main()
