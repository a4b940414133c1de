import gc
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

import anyio
import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedcore import (
    ClientData,
    Context,
    TestResult,
    TrainResult,
    errors,
    events,
    executors,
    federate,
)
from fedcore.checkpointing import KeepEvery, KeepLastN
from fedcore.executors import payload
from fedcore.executors.cores import usable_cores
from fedcore.executors.processes import spread
from fedcore.executors.shared_memory import nameless_file
from tests import small


class Million(Mapping):
    def __len__(self):
        return 10**6

    def __iter__(self):
        return (f"phone-{i}" for i in range(10**6))

    def __getitem__(self, name):
        x = torch.randn(4 * (2 + int(name[-1]) % 3), 4)
        rows = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
        return ClientData(DataLoader(rows, 4, shuffle=True, generator=torch.Generator()))


def test_the_bytes_do_not_depend_on_the_workers_even_for_a_million_lazy_clients():
    results = [
        small.federation(clients=Million(), cohort=37, executor=executor).run()
        for executor in (executors.InProcess(), executors.Processes(3))
    ]
    assert results[0].weights_sha256 == results[1].weights_sha256
    assert results[0].metrics == results[1].metrics
    assert {event.worker for event in results[1].store.events(events.UpdateAccepted)} == {0, 1, 2}


def shared():
    return sum("memfd:fedcore" in line.path for line in psutil.Process().memory_maps(False))


@pytest.mark.parametrize(
    ("keeping", "overlap", "regions"), [(KeepLastN(1), False, 3), (KeepEvery(2), True, 7)]
)
def test_sums_become_weights_in_place_and_checkpoints_outlast_the_workers(
    keeping, overlap, regions
):
    counts, in_place = [], []

    class Watching:
        def checkpointing(self, round, store):
            newest = list(store._files._held.values())[-1]
            in_place.append(not newest["0.weight"].untyped_storage().resizable())
            counts.append(shared() - before)
            return keeping.checkpointing(round, store)

    settings = {"rounds": 20, "block_size": 2, "overlap": overlap}
    expected = small.federation(checkpointing=keeping, **settings).run().store
    gc.collect()
    before = shared()
    workers = executors.Processes(1)
    result = small.federation(checkpointing=Watching(), executor=workers, **settings).run()
    assert in_place[:2] == [True, True]
    assert all(in_place) == isinstance(keeping, KeepLastN)  # Kept rounds use up the loans.
    assert max(counts) <= regions + 1  # One more holds the worker's status.
    assert shared() == before
    assert result.store.checkpoints() == expected.checkpoints()
    assert all(small.same(result.store.load(r), expected.load(r)) for r in expected.checkpoints())


def misbehaving(**faults):
    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        result = small.train(model, data, context)
        if context.round == 1:
            faults.get(context.client, lambda: None)()
        return result

    return train


def test_a_dead_or_hung_worker_costs_one_update_and_its_block_mates_lose_nothing():
    fatal = {
        "c11": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "c2": lambda: os._exit(7),
        "c33": lambda: time.sleep(600),
    }
    settings = {"clients": small.clients(40), "rounds": 2}
    result = small.federation(
        misbehaving(**fatal), executor=executors.Processes(2), client_timeout=3, **settings
    ).run()
    failed = {event.client: event.error for event in result.store.events(events.ClientFailed)}
    assert failed.keys() == fatal.keys()
    assert ("SIGSEGV" in failed["c11"], "status 7" in failed["c2"]) == (True, True)
    assert "client_timeout=3" in failed["c33"]
    raising = misbehaving(**dict.fromkeys(fatal, sys.exit))
    assert result.weights_sha256 == small.federation(raising, **settings).run().weights_sha256


def test_a_deadline_leaves_a_straggler_behind():
    trainer = misbehaving(c0=lambda: time.sleep(600))
    federation = small.federation(
        trainer, rounds=2, round_deadline=4, executor=executors.Processes(2)
    )
    store = federation.run().store
    (late,) = store.events(events.UpdateRejected)
    assert (late.client, late.round, "deadline" in late.reason) == ("c0", 1, True)
    assert [event.accepted for event in store.events(events.RoundCompleted)] == [3, 4]


@pytest.mark.anyio
async def test_cancelling_leaves_no_process_and_no_shared_memory():
    @federate.trainer.pytorch
    def hang(model: nn.Module, data: Dataset, context: Context) -> TrainResult:
        context.log("worker", os.getpid())
        time.sleep(600)

    gc.collect()
    before = shared()
    with anyio.CancelScope() as scope:
        async with small.federation(hang, executor=executors.Processes(1)).start() as run:
            worker = psutil.Process(int((await anext(run.events(events.MetricRecorded))).value))
            assert shared() > before
            scope.cancel()
            await run.result()
    assert not worker.is_running()
    assert shared() == before


SCRIPT = """
import os, subprocess, time, torch
from torch.utils.data import Dataset
from fedcore import *

print("top level", flush=True)

class Net(torch.nn.Linear):
    pass

def make(step):
    @federate.trainer.pytorch
    def train(model: Net, data: Dataset, context: Context) -> TrainResult:
        model.bias.data += step
        if context.round == 2:
            subprocess.Popen(["sleep", "600"])
            print(os.getpid(), round(model.bias.item()), flush=True)
            time.sleep(600)
        return TrainResult()
    return train

Federation(FLTask(make(100)), Net(10000, 1), {"a": ClientData([1])}, 2, run_dir="run").run()
"""


@pytest.mark.parametrize(
    ("launch", "ending"),
    [(["script.py"], signal.SIGKILL), (["-c", "import script"], signal.SIGINT)],
)
def test_a_script_without_a_guard_runs_once_and_its_workers_die_with_it(tmp_path, launch, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, *launch],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as host:
        try:
            assert host.stdout.readline() == "top level\n"
            assert host.stdout.readline().split()[1] == "200"
            host.send_signal(ending)
            # The pipes close only once the worker and its child, which hold them too, are gone.
            rest, complaints = host.communicate(timeout=60)
        finally:
            host.kill()
    assert (rest, host.returncode) == ("", -ending)
    assert ("KeyboardInterrupt" in complaints) == (ending == signal.SIGINT)


def test_what_cannot_reach_a_worker_is_named():
    model = small.net()
    model.lock = threading.Lock()
    with pytest.raises(errors.InvalidInput, match=r"The model cannot be sent.*InProcess"):
        small.federation(model=model, executor=executors.Processes(1)).run()


def test_a_payload_keeps_views_together_and_writes_private():
    whole = torch.arange(6.0)
    value = {"whole": whole, "part": whole[2:], "array": np.arange(3), "none": torch.ones(0)}
    file = nameless_file()
    manifest = payload.PayloadWriter(file).pack("It", value)
    first, second = (payload.unpack(file, manifest, torch.device("cpu")) for _ in range(2))
    os.close(file)
    first["whole"].zero_()
    first["array"][:] = 0
    assert first["part"].tolist() == [0] * 4
    assert (second["part"].tolist(), second["array"].tolist()) == ([2, 3, 4, 5], [0, 1, 2])


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        (
            "3:cpu,cpuacct:/j",
            {"cpu,cpuacct/cpu.cfs_quota_us": "2", "cpu,cpuacct/cpu.cfs_period_us": "1"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cores_respect_affinity_and_quotas(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path / "membership", tmp_path) == cores


def test_workers_are_spread_over_the_visible_gpus():
    assert spread(torch.device("cuda"), 3) == ["cuda:0", "cuda:1", "cuda:2"]
    assert spread(torch.device("cuda:1"), 3) == ["cuda:1"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_a_gpu_gives_the_same_bytes_in_workers_as_in_process():
    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        batches = [(x.to(context.device), y.to(context.device)) for x, y in data]
        return TrainResult(loss=small.sgd(model, batches, 0.1))

    digests = {
        small.federation(train, None, device="cuda", executor=executor).run().weights_sha256
        for executor in (executors.InProcess(), executors.Processes(2))
    }
    assert len(digests) == 1


def test_overlapping_rounds_change_neither_the_bytes_nor_the_log(tmp_path):
    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        (tmp_path / str(context.round)).touch()
        context.log("step", 1)
        return small.train(model, data, context)

    @federate.tester.pytorch
    def wait_for_next_round(model: nn.Module, data: Dataset, context: Context) -> TestResult:
        while context.round < 3 and not (tmp_path / str(context.round + 1)).exists():
            time.sleep(0.01)
        return small.evaluate(model, data)

    def story(result):
        return [(type(e), e.round) for e in result.store.events() if not getattr(e, "progress", 0)]

    settings = {"overlap": True, "executor": executors.Processes(2), "strict": True}
    overlapped = small.federation(train, wait_for_next_round, **settings).run()
    plain = small.federation(train).run()
    assert (overlapped.weights_sha256, story(overlapped)) == (plain.weights_sha256, story(plain))
    rounds = [e.round for e in overlapped.store.events(events.MetricRecorded, events.RoundStarted)]
    assert rounds == sorted(rounds)
