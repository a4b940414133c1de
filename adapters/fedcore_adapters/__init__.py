"""Adapters between fedcore and outside systems, one module or folder for each."""
