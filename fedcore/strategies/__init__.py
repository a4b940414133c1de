"""Federated algorithms, built from stages. Combine them with `|`."""

from fedcore.strategies.clock import Synchronous
from fedcore.strategies.diloco import DiLoCo
from fedcore.strategies.ditto import Ditto
from fedcore.strategies.ema import EMA
from fedcore.strategies.fedbuff import FedBuff
from fedcore.strategies.feddyn import FedDyn
from fedcore.strategies.fednova import FedNova
from fedcore.strategies.fedprox import FedProx
from fedcore.strategies.optimizers import FedAdagrad, FedAdam, FedAvgM, FedYogi
from fedcore.strategies.personal import FedBN, FedPer, KeepLocal
from fedcore.strategies.qfedavg import QFedAvg
from fedcore.strategies.robust import Krum, Median, MultiKrum, TrimmedMean
from fedcore.strategies.scaffold import Scaffold
from fedcore.strategies.strategy import FedAvg, Strategy

__all__ = [
    "EMA",
    "DiLoCo",
    "Ditto",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBN",
    "FedBuff",
    "FedDyn",
    "FedNova",
    "FedPer",
    "FedProx",
    "FedYogi",
    "KeepLocal",
    "Krum",
    "Median",
    "MultiKrum",
    "QFedAvg",
    "Scaffold",
    "Strategy",
    "Synchronous",
    "TrimmedMean",
]
