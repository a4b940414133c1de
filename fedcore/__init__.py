"""Federated learning that embeds in a Python application."""
