"""Federated algorithms, for `Federation(strategy=...)`. Combine them with `|`.

Each takes `server_lr`, which scales the round's change of the parameters. A run resumes only with
the strategy and the settings that it began with. Below, a client's *delta* is its trained weights
minus the global ones.

The server optimizers (`FedAvgM`, `FedAdam`, `FedYogi`, `FedAdagrad`, `DiLoCo`) touch parameters
only. Buffers, such as BatchNorm's statistics, keep their plain mean.

`FedProx`, `Scaffold`, `FedDyn`, `FedNova` and `Ditto` work with your trainer as it is, by hooking
`torch.optim.Optimizer.step` while it runs. They see only the steps that the trainer's own thread
takes on the federated parameters. A client that has examples and takes no such step fails, with a
message that says so.

The robust rules (`Median`, `TrimmedMean`, `Krum`, `MultiKrum`) count each client once, whatever
examples it claims, and hold the whole cohort's updates in memory. They assume that sound clients
resemble each other.
"""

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
