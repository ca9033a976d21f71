"""Tables, plots and pages. Nothing here imports torch."""
