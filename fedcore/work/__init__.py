"""The parts that every executor runs: a client's turn, the check of its update, and a block's sum.

You need them only to write an executor or a task of your own. In a simulation a `Runner` does all
three in one worker. With real sites the turn runs at the site, and the `UpdateValidator` and the
`Block` run at the coordinator. The arithmetic is the same code either way, and so the weights are
the same too.
"""

from fedcore.work.advice import before_starting
from fedcore.work.client import Observer
from fedcore.work.data_forms import as_dataset, as_tensor, is_pair
from fedcore.work.dynamic import state_dict
from fedcore.work.examples import checked_count, length_of, rows_in
from fedcore.work.locks import ProcessLock
from fedcore.work.logs import LogEntry
from fedcore.work.notices import notice
from fedcore.work.reporting import slow_matmuls
from fedcore.work.runner import Runner, require_data
from fedcore.work.seeding import borrowed_globals, seed_globals
from fedcore.work.sums import Block, Sum
from fedcore.work.validation import UpdateValidator

__all__ = [
    "Block",
    "LogEntry",
    "Observer",
    "ProcessLock",
    "Runner",
    "Sum",
    "UpdateValidator",
    "as_dataset",
    "as_tensor",
    "before_starting",
    "borrowed_globals",
    "checked_count",
    "is_pair",
    "length_of",
    "notice",
    "require_data",
    "rows_in",
    "seed_globals",
    "slow_matmuls",
    "state_dict",
]
