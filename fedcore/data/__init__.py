"""From files to clients: sources, partitioners, federated statistics and preprocessing."""

from fedcore.data.federated import FederatedData
from fedcore.data.loading import load
from fedcore.data.partition import (
    IID,
    ByColumn,
    ByFile,
    Dirichlet,
    LabelShards,
    Partitioner,
    QuantitySkew,
)
from fedcore.data.preprocessing import Preprocessing

__all__ = [
    "IID",
    "ByColumn",
    "ByFile",
    "Dirichlet",
    "FederatedData",
    "LabelShards",
    "Partitioner",
    "Preprocessing",
    "QuantitySkew",
    "load",
]
