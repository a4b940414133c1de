"""The `fedcore` command. It is the one part of fedcore that prints, and that handles signals."""

from fedcore.cli.dispatch import main

__all__ = ["main"]
