"""From whatever a user calls an agent to an `Agent`."""

from robench.importers.context import Context, EnvLike, StatisticsLike, env_name
from robench.importers.opening import AgentLike, Named, contexts, is_factory, names_its_task, open_agent, open_policy

__all__ = [
    "AgentLike",
    "Context",
    "EnvLike",
    "Named",
    "StatisticsLike",
    "contexts",
    "env_name",
    "is_factory",
    "names_its_task",
    "open_agent",
    "open_policy",
]
