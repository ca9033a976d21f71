"""Certificates: what no perturbation within eps can do to an agent's actions or return."""

from robench.certificates.actions import certify
from robench.certificates.states import States, visited

__all__ = ["States", "certify", "visited"]
