"""The command line. Each command calls the function of the same name, which is imported only then."""

from robench.cli.app import main

__all__ = ["main"]
