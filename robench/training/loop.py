"""What every trainer gets: progress, metrics, the best agent kept, checkpoints, and a stop on divergence."""

import json
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from robench import envs, zoo
from robench.errors import InputError, RunError, describe
from robench.learning.replay_buffer import Array
from robench.policies import Policy
from robench.progress import progress
from robench.reporting.learning import write_metrics, write_tensorboard
from robench.rollout import HIDDEN_SEEDS, mean_return
from robench.specs.base import FORMAT_VERSION, check_version, read_toml, validate, write_toml
from robench.specs.card import CARD, Card, Training
from robench.specs.recipe import RECIPE, Recipe
from robench.specs.task import Scale
from robench.storage import files

CHECKPOINT = "checkpoint.npz"
HEALTH_EVERY = 200  # steps


class Trainer(Protocol):
    step: int  # environment steps so far
    scale: Scale | None  # the threat it trains against, for the card
    eps: float | None

    @property
    def metric_names(self) -> Sequence[str]: ...

    def advance(self) -> None:
        """Take a few steps and learn from them."""

    def healthy(self) -> bool:
        """Whether every weight and optimiser moment is finite."""

    def metrics(self) -> dict[str, float]:
        """The latest values of those of `metric_names` that apply."""

    def policy(self) -> Policy:
        """A frozen copy of the current policy, on the CPU."""

    def state(self) -> dict[str, Array]:
        """Everything that the rest of the run depends on."""

    def restore(self, state: Mapping[str, Array]) -> None:
        """Go back to a `state`."""


class Session:
    """One training run in one folder. `start` fingerprints the pretrained agent, if there is one."""

    def __init__(self, trainer: Trainer, recipe: Recipe, folder: Path, start: str) -> None:
        self.trainer, self.recipe, self.folder, self.start = trainer, recipe, folder, start
        self.make_env = envs.TaskFactory(recipe.task)
        self.history: list[dict[str, float]] = []
        self.best: Policy = trainer.policy()
        self.began = time.monotonic()

    def run(self) -> None:
        trainer, recipe = self.trainer, self.recipe
        self._resume_or_begin()
        torch.set_flush_denormal(True)  # Adam's moments for dead units decay into slow denormal numbers
        try:
            with progress("training", recipe.steps, trainer.step) as report:
                while trainer.step < recipe.steps:
                    self._advance()
                    report(trainer.step, f"return {self.history[-1]['return']:.4g}" if self.history else "")
        finally:
            torch.set_flush_denormal(False)
        self._save_agent(mean_return(self.best, self.make_env, range(recipe.card_episodes)), recipe.card_episodes)
        write_metrics(self.folder, self.history, trainer.metric_names, plot=f"{recipe.env}: {recipe.method}")

    def _advance(self) -> None:
        trainer, recipe, before = self.trainer, self.recipe, self.trainer.step
        trainer.advance()

        def due(every: int) -> bool:
            return trainer.step // every > before // every or trainer.step >= recipe.steps

        if any(map(due, (HEALTH_EVERY, recipe.eval_every, recipe.checkpoint_every))) and not trainer.healthy():
            kept = self.folder / CHECKPOINT
            raise RunError(
                f"training diverged by step {trainer.step}: a weight or gradient is no longer finite; "
                + (f"the last good checkpoint is {kept}; " if kept.exists() else "")
                + "lower the learning rates or the robust weights, and train into a new folder"
            )
        if due(recipe.eval_every):
            self._evaluate()
        if due(recipe.checkpoint_every):
            self._checkpoint()

    def _best_row(self) -> dict[str, float] | None:
        """The latest evaluation with the highest return, among those that may be kept."""
        eligible = [row for row in self.history if row["step"] >= self.recipe.selectable_from]
        return max(reversed(eligible), key=lambda row: row["return"], default=None)

    def _evaluate(self) -> None:
        policy, episodes = self.trainer.policy(), self.recipe.eval_episodes
        score = mean_return(policy, self.make_env, range(HIDDEN_SEEDS, HIDDEN_SEEDS + episodes))
        row = {"step": self.trainer.step, "seconds": self._seconds(), "return": score, **self.trainer.metrics()}
        self.history.append(row)
        if self._best_row() is row:
            self.best = policy
            self._save_agent(score, episodes)
        write_metrics(self.folder, self.history, self.trainer.metric_names)
        write_tensorboard(self.folder, row)

    def _seconds(self) -> float:
        return round(time.monotonic() - self.began, 1)

    def _save_agent(self, clean_return: float, episodes: int) -> None:
        recipe, best = self.recipe, self._best_row()
        assert best is not None
        training = Training(
            seed=recipe.seed,
            steps=self.trainer.step,
            best_step=int(best["step"]),
            wall_seconds=self.history[-1]["seconds"],
            clean_return=round(clean_return, 3),
            clean_episodes=episodes,
            pretrained=recipe.pretrained,
            settings=files.digest({k: v for k, v in recipe.plain().items() if k not in ("seed", "name", "pretrained")}),
        )
        card = Card(
            name=recipe.name or self.folder.resolve().name,
            method=recipe.method,
            task=recipe.task,
            policy=zoo.architecture(self.best),
            scale=self.trainer.scale,
            eps=self.trainer.eps,
            training=training,
        )
        zoo.save(zoo.Agent(card, self.best, str(self.folder)), self.folder)

    def _checkpoint(self) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "recipe": self.recipe.plain(),
            "start": self.start,
            "history": self.history,
            "seconds": self._seconds(),
        }
        best = {f"best.{name}": tensor.numpy() for name, tensor in self.best.state_dict().items()}
        with files.atomic(self.folder / CHECKPOINT) as stream:
            np.savez(stream, allow_pickle=False, header=np.array(json.dumps(header)), **best, **self.trainer.state())

    def _resume_or_begin(self) -> None:
        path, recipe_path = self.folder / CHECKPOINT, self.folder / RECIPE
        if not path.exists():
            stored = read_toml(recipe_path) if recipe_path.exists() else None
            if stored is None and any((self.folder / name).exists() for name in (CARD, zoo.WEIGHTS)):
                raise InputError(f"{self.folder}: holds another agent; choose another --out")
            if stored is None:
                write_toml(recipe_path, self.recipe)
            else:
                self._require_same_recipe(stored, recipe_path)
            return
        try:
            with np.load(path, allow_pickle=False) as state:
                header = json.loads(str(state["header"]))
                check_version(header, path)
                self._require_same_recipe(header["recipe"], path)
                if header["start"] != self.start:
                    raise InputError(f"{path}: the pretrained agent has changed since; choose another --out")
                self.trainer.restore(state)
                self.best.load_state_dict({k: torch.from_numpy(state[f"best.{k}"]) for k in self.best.state_dict()})
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: damaged ({describe(error):.100}); delete it to train from the start") from None
        self.history = header["history"]
        self.began -= header["seconds"]

    def _require_same_recipe(self, stored: Mapping[str, object], source: Path) -> None:
        old, new = validate(type(self.recipe), stored, source).plain(), self.recipe.plain()
        if changed := sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
            raise InputError(
                f"{source}: belongs to a run with other settings ({', '.join(changed)}); repeat them to resume, "
                "or choose another --out (`pretrained` goes on from this run's agent)"
            )
