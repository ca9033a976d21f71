"""Whether fast paths and bounds may look inside a policy."""

from robench.policies.base import Policy
from robench.policies.continuous import ContinuousPolicy
from robench.policies.discrete import DiscretePolicy


def is_unmodified(policy: Policy) -> bool:
    """Whether the actions follow from `policy.net` alone: no subclass, hook or replaced method."""
    altered = policy._forward_hooks or policy._forward_pre_hooks or any(map(callable, vars(policy).values()))
    return type(policy) in (ContinuousPolicy, DiscretePolicy) and not altered
