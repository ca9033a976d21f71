"""What every trainer gets: progress, metrics, the best agent kept, checkpoints, and a stop on divergence."""

import time
from pathlib import Path

import torch

from robench import envs, zoo
from robench.errors import InputError, RunError, describe
from robench.policies import Policy
from robench.progress import progress, warn
from robench.reporting.learning import write_metrics, write_tensorboard
from robench.rollout import HIDDEN_SEEDS, mean_return
from robench.specs.base import write_toml
from robench.specs.card import Card, Training
from robench.specs.recipe import RECIPE, Recipe
from robench.storage import files
from robench.training import checkpoint
from robench.training.checkpoint import CHECKPOINT, DamagedCheckpointError
from robench.training.folder import (
    foreign,
    holds_finished_agent,
    require_free_for,
    require_no_foreign_files,
    require_same_recipe,
    set_aside,
)
from robench.training.trainer import Trainer

HEALTH_EVERY = 200  # steps


class Session:
    """One training run in one folder. `start` fingerprints the pretrained agent, if there is one."""

    def __init__(self, trainer: Trainer, recipe: Recipe, folder: Path, start: str) -> None:
        self.trainer, self.recipe, self.folder, self.start = trainer, recipe, folder, start
        self.make_env = envs.TaskFactory(recipe.task)
        self.history: list[dict[str, float]] = []
        self.best: Policy = trainer.policy()
        self.began = time.monotonic()
        # An agent that was trained to the end stays as it is, with its metrics, until this run has ended too.
        self.replaces_at_end = holds_finished_agent(recipe, folder)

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
            """Whether this advance passed a multiple of `every`, or ended the run."""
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
        if is_best := self._best_row() is row:
            self.best = policy
        if not self.replaces_at_end:
            if is_best:
                self._save_agent(score, episodes)
            write_metrics(self.folder, self.history, self.trainer.metric_names)
        write_tensorboard(self.folder, row)

    def _seconds(self) -> float:
        return round(time.monotonic() - self.began, 1)

    def _save_agent(self, clean_return: float, episodes: int) -> None:
        recipe, best = self.recipe, self._best_row()
        assert best is not None
        shared_by_seeds = {
            key: value for key, value in recipe.plain().items() if key not in ("seed", "name", "pretrained")
        }
        training = Training(
            seed=recipe.seed,
            steps=self.trainer.step,
            best_step=int(best["step"]),
            wall_seconds=self.history[-1]["seconds"],
            clean_return=round(clean_return, 3),
            clean_episodes=episodes,
            pretrained=recipe.pretrained,
            settings=files.digest(shared_by_seeds),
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
            "recipe": self.recipe.plain(),
            "start": self.start,
            "history": self.history,
            "seconds": self._seconds(),
        }
        best = {f"best.{name}": tensor.numpy() for name, tensor in self.best.state_dict().items()}
        checkpoint.save(self.folder / CHECKPOINT, header, best | self.trainer.state())

    def _resume_or_begin(self) -> None:
        """Nothing in the folder changes until every check has passed."""
        path, damage = self.folder / CHECKPOINT, None
        if path.exists():
            try:
                self._resume(path)
            except DamagedCheckpointError as error:
                if not (self.folder / RECIPE).exists():
                    raise foreign(path) from None
                damage = error
            else:
                require_no_foreign_files(self.recipe, self.folder)
                return
        require_free_for(self.recipe, self.folder)
        require_no_foreign_files(self.recipe, self.folder)
        if damage:
            warn(f"{damage}; it is kept as {set_aside(path).name}, and training begins again")
        if not (self.folder / RECIPE).exists():
            write_toml(self.folder / RECIPE, self.recipe)

    def _resume(self, path: Path) -> None:
        with checkpoint.opened(path) as (header, state):
            require_same_recipe(self.recipe, header["recipe"], path)
            if header["start"] != self.start:
                raise InputError(f"{path}: the pretrained agent has changed since; choose another --out")
            try:
                self.trainer.restore(state)
                best = {name: torch.from_numpy(state[f"best.{name}"]) for name in self.best.state_dict()}
                self.best.load_state_dict(best)
            except (KeyError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"{path}: does not fit the task as it is now ({describe(error):.100}); "
                    "delete it to train from the start"
                ) from None
        self.history = header["history"]
        self.began -= header["seconds"]
