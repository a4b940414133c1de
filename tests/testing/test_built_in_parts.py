"""Every part that ships with fedcore passes its port's suite."""

import re

import pytest

from fedcore import compression, executors, open_run, samplers, strategies, testing
from fedcore.checkpointing import KeepBest, KeepEvery, KeepLastN
from fedcore.platform import GenericPlatform


def test_in_process():
    testing.check_executor(executors.InProcess(), isolates=False)


def test_processes():
    testing.check_executor(executors.Processes(workers=1))


def test_generic_platform(tmp_path):
    testing.check_platform(GenericPlatform(tmp_path))


def test_store():
    testing.check_event_store(open_run)


@pytest.mark.parametrize("sampler", [samplers.Uniform(), samplers.Poisson(), samplers.ByLoss()])
def test_samplers(sampler):
    testing.check_sampler(sampler)


def test_weighted_sampler():
    weights = {"a": 1, "b": 0, "c": 5, "d": 2}
    testing.check_sampler(samplers.Weighted(weights), clients=weights)


@pytest.mark.parametrize(
    "policy",
    [
        KeepLastN(2),
        KeepEvery(3),
        KeepBest("loss"),
        KeepBest("accuracy", "highest", "val"),
        KeepLastN(1) | KeepBest("loss") | KeepEvery(4),
    ],
    ids=lambda case: re.sub(r" at 0x\w+", "", repr(case)),
)
def test_checkpointing(policy):
    testing.check_checkpointing(policy)


@pytest.mark.parametrize("name", sorted(set(strategies.__all__) - {"Strategy"}))
def test_strategies(name):
    kind = getattr(strategies, name)
    arguments = {"FedProx": [0.1], "KeepLocal": ["3.*"], "QFedAvg": [1, 0.1]}.get(name, [])
    testing.check_strategy(kind(*arguments))


@pytest.mark.parametrize("name", compression.__all__)
def test_compression(name):
    testing.check_strategy(strategies.FedAvg(), compression=getattr(compression, name)())
