"""The `fedcore` command, which is the only part of fedcore that prints and handles signals."""

from fedcore.cli.dispatch import main

__all__ = ["main"]
