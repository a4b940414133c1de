"""Workers are forked from one clean process, which a pool keeps from run to run."""

import bisect
import copy
import importlib
import inspect
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedcore import ClientData, TrainResult, events, executors, federate
from fedcore.executors.torch_settings import TorchSettings
from tests import small


def asking(executor, question):
    """What `question()` answers in a worker, as numbers by name."""

    @federate.trainer.pytorch
    def train(model: nn.Module, data: Dataset) -> TrainResult:
        return TrainResult(metrics=question())

    settings = {"clients": {"a": ClientData([0])}, "rounds": 1, "executor": executor}
    return small.federation(train, None, **settings).run().metrics["train"]


def parents():
    worker, server = psutil.Process(), psutil.Process().parent()
    forked = worker.cmdline() == server.cmdline()
    return {"server": server.pid, "threads": server.num_threads(), "forked": forked}


def test_a_pool_forks_all_workers_from_one_process_and_passes_nothing_on(tmp_path, monkeypatch):
    def spoil_and_tell():
        found = {
            "marked": hasattr(torch, "mark") or "MARK" in os.environ,
            "version": importlib.import_module("edited").VERSION,
            "here": Path("edited.py").exists(),
        }
        torch.mark, os.environ["MARK"] = True, "1"
        return found | parents()

    answers = []
    with executors.Processes(1) as pool:
        for version in (1, 2):
            (folder := tmp_path / str(version)).mkdir()
            (folder / "edited.py").write_text(f"VERSION = {version}")
            monkeypatch.syspath_prepend(folder)
            monkeypatch.chdir(folder)
            answers.append(asking(pool, spoil_and_tell))
            monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))  # As an optimizer would.
        server = psutil.Process(int(answers[0]["server"]))
        assert server.children() == []
        assert copy.deepcopy(pool).workers == 1
    assert not server.is_running()
    assert answers[1] == answers[0] | {"version": 2}
    assert [answers[0][key] for key in ("marked", "here", "forked", "threads")] == [0, 1, 1, 1]


def test_a_pool_follows_the_hosts_environment_and_outlives_its_server(monkeypatch, tmp_path):
    def kill_server_once(model, context):
        assert os.environ["SET_LATER"] == "yes"
        if (context.round, context.client) == (2, "c1") and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()

    with executors.Processes(2) as pool:
        monkeypatch.setenv("SET_LATER", "yes")
        result = small.federation(small.doing(kill_server_once), executor=pool).run()
    assert ((tmp_path / "killed").exists(), result.store.events(events.ClientFailed)) == (True, [])
    assert result.weights_sha256 == small.federation().run().weights_sha256


def test_a_worker_is_a_new_interpreter_where_a_fork_would_have_the_wrong_module(
    tmp_path, monkeypatch
):
    (tmp_path / "bisect.py").write_text(inspect.getsource(bisect) + "\nOWN = 1\n")

    def question():
        return parents() | {"own": hasattr(bisect, "OWN")}

    assert asking(executors.Processes(1), question)["forked"]
    monkeypatch.syspath_prepend(tmp_path)
    answer = asking(executors.Processes(1), question)
    assert (answer["forked"], answer["own"]) == (0, 1)


@pytest.mark.parametrize(
    ("owner", "flag", "value"),
    [
        ("cudnn", "deterministic", True),
        ("cudnn", "benchmark", True),
        ("cudnn", "allow_tf32", False),
        ("cuda.matmul", "allow_tf32", True),
        ("cuda.matmul", "allow_bf16_reduced_precision_reduction", False),
        ("cudnn.conv", "fp32_precision", "ieee"),
        ("mkldnn", "enabled", False),
        ("mkldnn.matmul", "fp32_precision", "bf16"),
    ],
)
def test_a_backend_flag_of_the_host_holds_in_its_workers(owner, flag, value):
    def holder():
        found = importlib.import_module("torch.backends")
        for name in owner.split("."):
            found = getattr(found, name)
        return found

    usual = TorchSettings.current()
    assert getattr(holder(), flag) != value
    try:
        setattr(holder(), flag, value)
        wanted = TorchSettings.current()

        def question():
            return {"set": getattr(holder(), flag) == value, "all": wanted == wanted.current()}

        assert asking(executors.Processes(1), question) == {"set": 1, "all": 1}
    finally:
        usual.apply()
    assert TorchSettings.current() == usual


def test_a_scripts_own_classes_reach_a_loaders_spawned_workers_and_come_back():
    class Batch(list):
        pass

    class Rows(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, row):
            return row

    def question():
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": Batch}
        batches = list(DataLoader(Rows(), 2, **options))
        return {"sum": sum(map(sum, batches)), "own": type(batches[0]) is Batch}

    assert asking(executors.Processes(1), question) == {"sum": 6, "own": 1}
