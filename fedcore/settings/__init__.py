"""Declaring and checking settings, so that your parts word their errors as fedcore's do."""

from fedcore.settings.checks import did_you_mean, number, whole_number
from fedcore.settings.run import fill

__all__ = ["did_you_mean", "fill", "number", "whole_number"]
