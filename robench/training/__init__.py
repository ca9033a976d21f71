"""Trainers, and the loop that runs any of them. A new trainer is one package and one entry in `registry.TRAINERS`."""
