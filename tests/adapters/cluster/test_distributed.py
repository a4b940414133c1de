import json
import sys
from pathlib import Path

import pytest
import torch

from fedcore import ClientData, LazyClients, events, open_run, testing
from fedcore.errors import InvalidInput
from fedcore.executors import InProcess
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Assignment, Job
from fedcore_adapters.distributed import DistributedExecutor
from fedcore_adapters.distributed.balance import Balance, examples_in
from tests.adapters.cluster import seeded
from tests.adapters.cluster.sandbox import sandboxed

HERE = Path(__file__).parent
SCENARIOS = ("dying", "finished", "together", "conformance", "mismatch", "code_in_config")


def test_two_torchrun_ranks():
    """One launch does it all, since each costs seconds. torchrun relaunches after the death."""
    with sandboxed() as box:
        launch = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
        box.run("torchrun", *launch, HERE / "on_ranks.py", *SCENARIOS)

        def outcomes(scenario):
            return [json.loads((box.home / f"{scenario}-{r}.json").read_text()) for r in (0, 1)]

        whole = {"sha256": seeded.expected_sha256(), "rounds": seeded.ROUNDS}
        assert outcomes("dying") == outcomes("finished") == [whole, whole]
        assert all(on_ranks == alone for on_ranks, alone in outcomes("together"))
        assert outcomes("conformance") == ["passed", "passed"]
        assert all("Rank 1 built another federation" in each for each in outcomes("mismatch"))
        assert all("its threads is 2, not 1" in each for each in outcomes("mismatch"))
        assert all("config['lr'] is a builtin" in each for each in outcomes("code_in_config"))
        assert not (box.home / "run-1").exists()
        with open_run(box.home / "run-0") as store:
            check_log(store)


def check_log(store):
    first, second = store.events(events.RunStarted)[:2]
    assert (first.round, second.round) == (0, 2)
    assert (first.context["torchrun_restarts"], second.context["torchrun_restarts"]) == ("0", "1")
    assert (first.context["platform"], first.context["ranks"]) == ("TorchrunPlatform", 2)
    assert not store.events(events.ClientFailed)
    accepted = store.events(events.UpdateAccepted)
    assert len(accepted) == seeded.ROUNDS * seeded.COHORT
    assert {each.worker for each in accepted} == {0, 1}
    recorded = {(e.round, e.client, e.name) for e in store.events(events.MetricRecorded)}
    assert all((e.round, e.client, n) in recorded for e in accepted for n in ("loss", "visits"))


def test_links(sandbox):
    sandbox.run(sys.executable, HERE / "on_links.py")


def test_without_a_launcher_it_is_the_local_executor():
    testing.check_executor(DistributedExecutor(local=InProcess()), isolates=False)


def makespan(sizes, ranks):
    """Simulate ranks that each run one job at a time, at one example a second."""
    balance, queues, now = Balance([1] * ranks), [[] for _ in range(ranks)], 0
    for job, size in enumerate(sizes):
        balance.add(job, size)
    for _ in sizes:
        for job, rank in balance.deal():
            queues[rank].append((max([now, *(end for end, _ in queues[rank])]) + sizes[job], job))
        now, job, rank = min((*queue[0], rank) for rank, queue in enumerate(queues) if queue)
        queues[rank].pop(0)
        balance.finish(job, rank)
    return now


def test_one_large_client_gets_a_rank_to_itself():
    assert makespan([10] * 10 + [100], ranks=2) == 100


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_finish_close_together_on_skewed_sizes(ranks):
    sizes = [1000 // (1 + n * 7 % 40) + 20 for n in range(40)]
    assert makespan(sizes, ranks) <= 1.05 * max(sum(sizes) / ranks, max(sizes))


def test_sizes_come_from_the_data_but_load_none():
    def size(clients, kind, *names):
        setup = WorkerConfig(terms=None, task=None, model=None, clients=clients, test_data=range(9))
        job = Job(id=0, kind=kind, broadcast=None, assignments=tuple(map(Assignment, names)))
        return examples_in(job, setup)

    held = {0: ClientData(train=range(30), val=range(4)), 1: ClientData(train=range(7))}
    assert size(held, "train", 0, 1) == 37
    assert size(held, "test", 0, None) == 13
    assert size(LazyClients(2, lambda client: pytest.fail("loaded")), "train", 0, 1) == 2


def test_bad_settings_are_refused(monkeypatch):
    with pytest.raises(InvalidInput, match='"gloo" or "nccl"'):
        DistributedExecutor(backend="mpi")
    with pytest.raises(InvalidInput, match="timeout must be"):
        DistributedExecutor(timeout=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InvalidInput, match="NCCL needs a GPU"):
        DistributedExecutor(backend="nccl")
