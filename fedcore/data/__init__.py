"""Read files, and split them into clients and a test set.

Start with [`load`][fedcore.data.load]. This module is a convenience: a
[`Federation`][fedcore.Federation] takes any mapping of names to [`ClientData`][fedcore.ClientData].

All data is held in memory. Input past one of these limits raises `InvalidInput`, and what a file
declares is checked before the memory is taken. Data that exhausts a memory cap raises it too;
without a cap, the operating system may end the process first. For larger data, give `Federation` a
`Dataset` that reads it piece by piece.

| What | Limit |
| --- | --- |
| A file, the arrays in it, or all inputs as float32 | 8 GiB |
| A pipe | 1 GiB |
| Unpacked gzip, workbook or Parquet | 4 GiB, and beyond 128 MiB 200 times the packed size |
| An array | 8 axes, with its values in the file itself |
| An image | 80 million pixels |
| A table | 100,000 columns and a billion cells |
| A nearly empty table or `.xlsx` sheet | Beyond 10 million cells, 200 for each that is filled |
| A text file | 4 MiB a row, 131,072 characters a cell, 100 lines each of title and footer |
"""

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
