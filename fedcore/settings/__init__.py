"""Declaring and checking settings, so that your parts word their errors as fedcore's do."""

from fedcore.settings.checks import number, whole_number
from fedcore.settings.run import fill

__all__ = ["fill", "number", "whole_number"]
