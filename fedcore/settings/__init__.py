"""Checks for the settings of your own parts, which word their errors as fedcore does."""

from fedcore.settings.checks import did_you_mean, make_plain, number, whole_number
from fedcore.settings.run import fill

__all__ = ["did_you_mean", "fill", "make_plain", "number", "whole_number"]
