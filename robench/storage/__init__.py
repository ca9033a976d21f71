"""What robench stores and how: atomic files, formats and their upgrades, and the records of a run."""
