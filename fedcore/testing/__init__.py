"""Conformance suites for the ports. Call one from your own tests, with your own part.

A suite needs no test framework. It returns nothing, or raises `Nonconformance` with the promise
that was broken. Every built-in part passes its suite.
"""

from fedcore.testing.assertions import Nonconformance
from fedcore.testing.executor import check_executor
from fedcore.testing.platform import check_platform
from fedcore.testing.policies import check_checkpointing, check_sampler
from fedcore.testing.scripted import ScriptedStore
from fedcore.testing.store import check_event_store
from fedcore.testing.strategy import check_strategy

__all__ = [
    "Nonconformance",
    "ScriptedStore",
    "check_checkpointing",
    "check_event_store",
    "check_executor",
    "check_platform",
    "check_sampler",
    "check_strategy",
]
