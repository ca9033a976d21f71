"""What acts: frozen policies, from raw observations to actions."""

from robench.policies.base import Policy, State, Streams, masked
from robench.policies.continuous import ContinuousPolicy, Critic
from robench.policies.discrete import DiscretePolicy
from robench.policies.inspection import is_unmodified

__all__ = ["ContinuousPolicy", "Critic", "DiscretePolicy", "Policy", "State", "Streams", "is_unmodified", "masked"]
