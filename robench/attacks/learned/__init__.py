"""Attacks that are learned by reinforcement learning against the agent."""
