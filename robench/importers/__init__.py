"""From whatever a user calls an agent to an `Agent`."""

from robench.importers.opening import (
    AgentLike,
    Context,
    EnvLike,
    contexts,
    env_name,
    names_its_task,
    open_agent,
    open_policy,
)

__all__ = ["AgentLike", "Context", "EnvLike", "contexts", "env_name", "names_its_task", "open_agent", "open_policy"]
