"""Everything that the commands do, as functions. `robench` exports them, and imports each on first use."""
