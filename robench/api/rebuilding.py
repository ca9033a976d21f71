"""A finished run's agent, made playable again."""

from robench import importers, zoo
from robench.errors import InputError
from robench.importers import AgentLike, EnvLike
from robench.nn import weights
from robench.runner import stored_agents
from robench.specs.card import CARD
from robench.specs.manifest import AgentRecord
from robench.storage.records import Run


def rebuilt_agent(run: Run, record: AgentRecord, given: AgentLike | None, env: EnvLike | None) -> zoo.Agent:
    """A run stores no code, so a user's module must be `given`, and so must an `env` that cannot be imported."""
    folder = stored_agents.locate(run.folder, record)
    factory = env if callable(env) and importers.env_name(env) == record.task.env else None
    if folder is not None and (folder / CARD).is_file():
        stored = zoo.load(folder)
        return zoo.Agent(
            stored.card.model_copy(update={"task": record.task}), stored.policy, record.label, None, factory
        )
    if (source := record.factory if given is None else given) is None:
        raise InputError(
            f"{run.folder}: cannot rebuild {record.label}, since a run stores no code; give the module as --agent"
        )
    rebuilt = importers.open_agent(source, importers.Context(factory or record.task.env, record.task.args))
    if weights.fingerprint(rebuilt.policy.state_dict()) == record.weights_sha256:
        return rebuilt
    if (restored := stored_agents.restore(run.folder, record, rebuilt)) is None:
        raise InputError(f"{rebuilt.origin}: is not the module that {run.folder} measured as {record.label}; give that")
    return restored
