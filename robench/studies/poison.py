"""The jobs of a poison suite: each trains one agent from one seed, and plays its last policy on the true task."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from robench import envs
from robench.errors import RobenchError, RunError
from robench.nn import compute
from robench.rollout import Episode, Outcome, play
from robench.runner import task_identity
from robench.runner.execution.jobs import JOBS, Chain, Job, open_store
from robench.runner.execution.schedule import attempt
from robench.runner.execution.workers import Workers
from robench.runner.plan import Workspace
from robench.runner.provenance import software, versions
from robench.specs.manifest import AgentRecord, Manifest, RunSettings
from robench.specs.trpo import Poison, TRPORecipe
from robench.storage import files
from robench.storage.records import CLEAN, CurveRow, EpisodeRow, Run
from robench.studies.benchmark import Measured
from robench.training.trpo import TRPO

Rows = tuple[list[EpisodeRow], list[CurveRow]]
CURVE_METRICS = CurveRow._fields[CurveRow._fields.index("batch") + 1 :]


class Trained(NamedTuple):
    outcomes: list[Outcome]
    curve: list[list[int | float | None]]  # for each batch, the figures of its `CurveRow`


def _train(recipe: TRPORecipe, device: str, seeds: Sequence[int], stochastic: bool) -> Trained:
    """The last policy counts, not the best: choosing by true returns would be a defence of its own."""
    curve = []
    with closing(TRPO(recipe, compute.find_device(device), None)) as trainer:
        while trainer.step < recipe.steps:
            trainer.advance()
            curve.append([trainer.metrics().get(name) for name in CURVE_METRICS])
        if not trainer.healthy():
            raise RunError("training diverged; lower delta, or the value function's learning rate")
        episodes = [Episode(seed) for seed in seeds]
        return Trained(play(trainer.policy(), envs.TaskFactory(recipe.task), episodes, None, stochastic), curve)


def _poisoned_recipe(entry: AgentRecord, attack: str, fraction: float, seed: int) -> TRPORecipe:
    """The recipe of one training run. An informed filter is told the true `fraction`, if it assumes less."""
    recipe = TRPORecipe.model_validate(entry.recipe)
    poison = entry.poisons.get(attack, Poison()).model_copy(update={"fraction": fraction})
    sever = recipe.sever
    if sever and entry.informed and fraction > sever.assumed:
        sever = sever.model_copy(update={"assumed": fraction})
    return recipe.model_copy(update={"poison": poison, "sever": sever, "seed": seed})


def _cells(entry: AgentRecord, attack: str, protocol: RunSettings, out: Path, device: str) -> Chain[Rows]:
    """One agent under one poison: a job for each fraction and training seed, and then their rows."""
    seeds, stochastic = list(protocol.seeds), protocol.action_mode == "stochastic"
    runs = [(eps, seed) for eps in ([0.0] if attack == CLEAN else entry.eps) for seed in entry.train_seeds]
    jobs, behaviour = [], task_identity.behaviour(entry.task)[0]
    for eps, seed in runs:
        recipe = _poisoned_recipe(entry, attack, eps, seed)
        key = files.digest(recipe.plain(), (device, seeds, stochastic), behaviour, software())
        title = f"{entry.label}, {attack} {eps:g}, seed {seed}"
        jobs.append(Job(title, partial(_train, recipe, device, seeds, stochastic), out / JOBS / f"{key}.json", Trained))
    episodes: list[EpisodeRow] = []
    curves: list[CurveRow] = []
    for (eps, seed), (outcomes, curve) in zip(runs, (yield jobs), strict=True):
        cell = *entry.key, seed, attack, eps
        episodes.extend(EpisodeRow(*cell, episode, *outcome) for episode, outcome in zip(seeds, outcomes, strict=True))
        curves.extend(CurveRow(*cell, batch, *values) for batch, values in enumerate(curve, start=1))
    return episodes, curves


def measure(entries: Sequence[AgentRecord], workspace: Workspace) -> Measured:
    """Train and play every entry, going on from whatever the folder holds of this work already."""
    protocol = workspace.settings
    open_store(workspace.folder)
    cells = [(entry, attack) for entry in entries for attack in (CLEAN, *entry.attacks)]
    chains = [_cells(entry, attack, protocol, workspace.folder, workspace.resources.device) for entry, attack in cells]
    results = attempt(chains, Workers(workspace.resources, (entry.task.env for entry in entries)), "training")
    failed: dict[tuple[str, str], dict[str, str]] = {entry.key: {} for entry in entries}
    episodes: list[EpisodeRow] = []
    curves: list[CurveRow] = []
    for (entry, attack), result in zip(cells, results, strict=True):
        if isinstance(result, RobenchError):
            failed[entry.key][attack] = str(result)
        else:
            episodes += result[0]
            curves += result[1]
    agents = tuple(entry.model_copy(update={"failed": failed[entry.key]}) for entry in entries)
    manifest = Manifest(protocol=protocol, agents=agents, versions=versions())
    run = Run(manifest, episodes, [], workspace.folder, curves=curves)
    return Measured(run, [result for result in results if isinstance(result, RobenchError)])
