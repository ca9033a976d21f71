"""The weights and prepared attacks that a run keeps, so that it can serve as a baseline."""

import copy
from dataclasses import replace
from pathlib import Path

import torch

from robench import zoo
from robench.errors import InputError
from robench.nn import weights
from robench.specs.card import CARD
from robench.specs.manifest import REPLAY, AgentRecord


def store(agent: zoo.Agent, out: Path) -> str:
    """Keep the agent's weights, and return their folder's name. A user's module is kept with sample outputs."""
    folder = out / REPLAY / f"agent-{agent.fingerprint()}"
    if agent.card.policy:
        zoo.save(replace(agent, card=agent.card.model_copy(update={"sarsa": None}), released_sarsa={}), folder)
    else:
        sample = dict(zip(("sample_inputs", "sample_outputs"), agent.sample(), strict=True))
        weights.save(folder / zoo.WEIGHTS, agent.policy.state_dict() | sample)
    return folder.name


def restore(run: Path, entry: AgentRecord, successor: zoo.Agent) -> zoo.Agent | None:
    """A run's agent, on its successor's task.

    A user's module is rebuilt with the successor's code. That gives None if the code has changed.
    """
    if entry.stored is None:
        return None
    folder = run / REPLAY / entry.stored
    if (folder / CARD).is_file():
        stored = zoo.load(folder)
        card = stored.card.model_copy(update={"name": entry.agent, "task": entry.task})
        return replace(stored, card=card, env_factory=successor.env_factory)
    if entry.structure != successor.structure:
        return None
    tensors, policy = weights.load(folder / zoo.WEIGHTS), copy.deepcopy(successor.policy)
    try:
        inputs, outputs = tensors.pop("sample_inputs"), tensors.pop("sample_outputs")
        policy.load_state_dict(tensors)
    except (KeyError, RuntimeError):
        return None
    if not torch.allclose(policy(inputs), outputs, rtol=1e-4, atol=1e-4, equal_nan=True):
        return None
    return replace(successor, card=successor.card.model_copy(update={"name": entry.agent}), policy=policy)


def prepared(run: Path, entry: AgentRecord) -> dict[str, weights.Tensors]:
    """The tensors of each attack that was prepared for a run's agent."""
    for path in (run / REPLAY / name for names in entry.prepared.values() for name in names):
        if not path.is_file():
            raise InputError(
                f"{path}: is missing; a baseline needs its whole folder, so see that git ignores none of it"
            )
    return {
        attack: {key: value for name in names for key, value in weights.load(run / REPLAY / name).items()}
        for attack, names in entry.prepared.items()
    }
