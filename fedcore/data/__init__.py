"""From files to clients: sources, partitioners, federated statistics and preprocessing."""

from fedcore.data.federated import FederatedData
from fedcore.data.loading import load
from fedcore.data.normalizers import CDF, MinMax, ZScore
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
from fedcore.data.statistics import Summary
from fedcore.data.tables.options import TableOptions

__all__ = [
    "CDF",
    "IID",
    "ByColumn",
    "ByFile",
    "Dirichlet",
    "FederatedData",
    "LabelShards",
    "MinMax",
    "Partitioner",
    "Preprocessing",
    "QuantitySkew",
    "Summary",
    "TableOptions",
    "ZScore",
    "load",
]
