"""The study behind `check`. It plays what `robench.gate` needs for a verdict."""
