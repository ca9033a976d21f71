"""The jobs of a poison suite: each trains one agent from one seed, and plays its last policy on the true task."""

from collections.abc import Mapping, Sequence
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
from robench.runner.measuring import Measured
from robench.runner.provenance import software, versions
from robench.runner.workspace import Workspace
from robench.specs.manifest import AgentRecord, Manifest, RunSettings
from robench.specs.trpo import Poison, TRPORecipe
from robench.storage import files
from robench.storage.records import CLEAN, CurveRow, EpisodeRow, Run
from robench.training.trpo import TRPO

Rows = tuple[list[EpisodeRow], list[CurveRow]]


class Trained(NamedTuple):
    outcomes: list[Outcome]
    curve: list[list[int | float | None]]  # for each batch, the figures of its `CurveRow`


def _train(recipe: TRPORecipe, device: str, seeds: Sequence[int], stochastic: bool) -> Trained:
    """The last policy counts, not the best: choosing by true returns would be a defence of its own."""
    curve = []
    with closing(TRPO(recipe, compute.find_device(device), None)) as trainer:
        while trainer.step < recipe.steps:
            trainer.advance()
            curve.append([trainer.metrics().get(name) for name in CurveRow._fields[6:]])
        if not trainer.healthy():
            raise RunError("training diverged; lower delta, or the value function's learning rate")
        episodes = [Episode(seed) for seed in seeds]
        return Trained(play(trainer.policy(), envs.TaskFactory(recipe.task), episodes, None, stochastic), curve)


def _under(recipe: TRPORecipe, poison: Poison, fraction: float, seed: int, informed: bool) -> TRPORecipe:
    sever = recipe.sever and recipe.sever.model_copy(update={"assumed": max(recipe.sever.assumed, informed * fraction)})
    return recipe.model_copy(
        update={"poison": poison.model_copy(update={"fraction": fraction}), "sever": sever, "seed": seed}
    )


def _cells(entry: AgentRecord, attack: str, protocol: RunSettings, out: Path, device: str) -> Chain[Rows]:
    recipe = TRPORecipe.model_validate(entry.recipe)
    seeds, stochastic = protocol.seeds, protocol.action_mode == "stochastic"
    runs = [(eps, seed) for eps in ([0.0] if attack == CLEAN else entry.eps) for seed in entry.train_seeds]
    jobs, behaviour = [], task_identity.behaviour(entry.task)[0]
    for eps, seed in runs:
        settings = (
            _under(recipe, entry.poisons.get(attack, Poison()), eps, seed, entry.informed),
            device,
            list(seeds),
            stochastic,
        )
        key = files.digest(settings[0].plain(), settings[1:], behaviour, software())
        title = f"{entry.label}, {attack} {eps:g}, seed {seed}"
        jobs.append(Job(title, partial(_train, *settings), out / JOBS / f"{key}.json", Trained))
    rows: Rows = [], []
    for (eps, seed), (outcomes, curve) in zip(runs, (yield jobs), strict=True):
        start = *entry.key, seed, attack, eps
        rows[0].extend(EpisodeRow(*start, episode, *outcome) for episode, outcome in zip(seeds, outcomes, strict=True))
        rows[1].extend(CurveRow(*start, batch, *values) for batch, values in enumerate(curve, start=1))
    return rows


def measure(entries: Sequence[AgentRecord], workspace: Workspace) -> Measured:
    """Train and play every entry, going on from whatever the folder holds of this work already."""
    protocol, out, resources = workspace.settings, workspace.folder, workspace.resources
    open_store(out)
    cells = [(entry, attack) for entry in entries for attack in (CLEAN, *entry.attacks)]
    chains = [_cells(entry, attack, protocol, out, resources.device) for entry, attack in cells]
    results = attempt(chains, Workers(resources, (entry.task.env for entry in entries)), "training")
    done = [result for result in results if not isinstance(result, RobenchError)]

    def failures(entry: AgentRecord) -> Mapping[str, str]:
        pairs = zip(cells, results, strict=True)
        return {
            attack: str(result) for (own, attack), result in pairs if own is entry and isinstance(result, RobenchError)
        }

    agents = tuple(entry.model_copy(update={"failed": failures(entry)}) for entry in entries)
    manifest = Manifest(protocol=protocol, agents=agents, versions=versions())
    run = Run(
        manifest, [row for rows, _ in done for row in rows], [], out, curves=[row for _, rows in done for row in rows]
    )
    return Measured(run, [result for result in results if isinstance(result, RobenchError)])
