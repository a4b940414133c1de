"""Federated algorithms, built from stages. Combine them with `|`."""

from fedcore.strategies.strategy import FedAvg, Strategy

__all__ = ["FedAvg", "Strategy"]
