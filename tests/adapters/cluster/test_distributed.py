import json
import sys
from pathlib import Path

import pytest
import torch

from bench.sandbox import finish
from fedcore import events, open_run, testing
from fedcore.errors import InvalidInput
from fedcore.executors import InProcess
from fedcore_adapters.distributed import DistributedExecutor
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


def test_ranks_meet_again_when_their_nodes_count_restarts_differently(sandbox):
    launch = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=node01"]
    for agent in [sandbox.start("torchrun", *launch, HERE / "on_nodes.py") for _ in range(2)]:
        finish(agent)
    assert sorted(path.name for path in sandbox.home.glob("met-*")) == [
        "met-after-0",
        "met-after-1",
    ]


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


def test_bad_settings_are_refused(monkeypatch):
    with pytest.raises(InvalidInput, match='"gloo" or "nccl"'):
        DistributedExecutor(backend="mpi")
    with pytest.raises(InvalidInput, match="timeout must be"):
        DistributedExecutor(timeout=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InvalidInput, match="NCCL needs a GPU"):
        DistributedExecutor(backend="nccl")
