"""Trainers, and the loop that runs any of them. A new trainer is one file and one line of `TRAINERS`."""
