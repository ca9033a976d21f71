"""What the commands do. Each study only picks the next cells for `runner.evaluate`, and reads their episodes."""
