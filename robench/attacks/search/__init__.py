"""Attacks that search copies of the simulator."""
