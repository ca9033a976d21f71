"""The weights and prepared attacks that a run keeps, so that it can serve as a baseline.

They lie in the run's replay folder, under names that are hashes. A run may leave out those that the zoo ships.
"""

import copy
from dataclasses import replace
from pathlib import Path

import torch

from robench import zoo
from robench.attacks.base import COST
from robench.errors import InputError
from robench.nn import weights
from robench.planning.threat_settings import SHIPPED
from robench.specs.card import CARD, zoo_folders
from robench.specs.manifest import MANIFEST, REPLAY, AgentRecord, changed_files

SAMPLE = ("sample_inputs", "sample_outputs")  # stored beside the weights of a user's own module
_RESTORE = "restore it, or make the run again"


def store(agent: zoo.Agent, out: Path) -> str:
    """Keep the agent's weights, and return their folder's name. A user's module is kept with sample outputs."""
    folder = out / REPLAY / _name_of(agent)
    if agent.card.policy:
        zoo.save(replace(agent, card=agent.card.model_copy(update={"sarsa": None}), released_sarsa={}), folder)
    else:
        weights.save(folder / zoo.WEIGHTS, agent.policy.state_dict() | dict(zip(SAMPLE, agent.sample(), strict=True)))
    return folder.name


def _name_of(agent: zoo.Agent) -> str:
    return f"agent-{agent.fingerprint()}"


def in_zoo(entry: AgentRecord) -> Path | None:
    """The folder of the zoo's agent with the weights and layers of a run's agent, whatever that is called."""
    namesakes_first = sorted(zoo_folders().values(), key=lambda folder: folder.name != entry.agent)
    for folder in namesakes_first:
        if folder.parent.name == entry.task.env and _name_of(zoo.load(folder)) == entry.stored:
            return folder
    return None


def locate(run: Path, entry: AgentRecord) -> Path | None:
    """The folder with the weights of a run's agent, in the run or else in the zoo. Damaged ones are refused."""
    if entry.stored is None:
        return None
    folder = run / REPLAY / entry.stored
    if not (folder / zoo.WEIGHTS).exists():
        return in_zoo(entry)
    tensors = {name: tensor for name, tensor in weights.load(folder / zoo.WEIGHTS).items() if name not in SAMPLE}
    if weights.fingerprint(tensors) != entry.weights_sha256:
        raise InputError(f"{folder / zoo.WEIGHTS}: is damaged, since its hash is not the one in {MANIFEST}; {_RESTORE}")
    if not entry.structure and _name_of(zoo.load(folder)) != entry.stored:
        raise InputError(f"{folder / CARD}: is damaged, since its layers are not those that were measured; {_RESTORE}")
    return folder


def restore(run: Path, entry: AgentRecord, successor: zoo.Agent) -> zoo.Agent | None:
    """A run's agent, on its successor's task, or None if its weights are not at hand.

    A user's module is rebuilt with the successor's code. That gives None too if the code has changed.
    """
    if (folder := locate(run, entry)) is None:
        return None
    if (folder / CARD).is_file():
        stored = zoo.load(folder)
        card = stored.card.model_copy(update={"name": entry.agent, "task": entry.task})
        return replace(stored, card=card, env_factory=successor.env_factory)
    if entry.structure != successor.structure or changed_files(entry.policy_code or {}, successor.sources):
        return None
    tensors, policy = weights.load(folder / zoo.WEIGHTS), copy.deepcopy(successor.policy)
    try:
        inputs, outputs = map(tensors.pop, SAMPLE)
        policy.load_state_dict(tensors)
    except (KeyError, RuntimeError):
        return None
    if not torch.allclose(policy(inputs), outputs, rtol=1e-4, atol=1e-4, equal_nan=True):
        return None
    return replace(successor, card=successor.card.model_copy(update={"name": entry.agent}), policy=policy)


def prepared(run: Path, entry: AgentRecord) -> dict[str, weights.Tensors]:
    """The tensors of each attack that was prepared for a run's agent. Any damage to what it stored is refused."""
    locate(run, entry)
    found: dict[str, weights.Tensors] = {}
    for attack, names in entry.prepared.items():
        found[attack] = {}
        for path in (_prepared_file(run, name) for name in names):
            found[attack] |= _load_checked(path, entry.costs.get(attack, {}))
    return found


def _prepared_file(run: Path, name: str) -> Path:
    if (path := run / REPLAY / name).is_file():
        return path
    for folder in zoo_folders().values():
        if (folder / SHIPPED / name).is_file():
            return folder / SHIPPED / name
    raise InputError(f"{path}: is missing; a baseline needs its whole folder, so see that git ignores none of it")


def _load_checked(path: Path, costs: dict[str, int]) -> weights.Tensors:
    """A file of robench 0.1.0 has no checksum. But it counts its simulator steps, so a blanked one shows."""
    tensors = weights.load(path)
    for name, steps in tensors.items():
        if name.startswith(COST) and int(steps) == 0 and costs.get(name.removeprefix(COST)):
            raise InputError(f"{path}: is damaged, since it lacks the steps that {MANIFEST} gives; {_RESTORE}")
    return tensors
