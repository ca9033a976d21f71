"""Attacks that follow gradients, one step at a time."""
