"""A run that does not do what its user thinks says so, once, and a healthy one says nothing."""

import copy
import logging
import math
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedcore import (
    ClientData,
    Context,
    FedcoreWarning,
    TestResult,
    TrainResult,
    errors,
    events,
    executors,
    federate,
    open_run,
)
from fedcore.checkpointing import KeepBest, KeepLastN
from fedcore.ports.stage import Stage
from fedcore.schedules import Plateau
from fedcore.stopping import EarlyStopping
from fedcore.training import float32_matmuls
from fedcore.weights import torch_private
from fedcore.work import validation
from tests import small


@federate.trainer.pytorch
def trains_a_copy(model: nn.Module, data: DataLoader) -> TrainResult:
    return TrainResult(loss=small.sgd(copy.deepcopy(model), data, 0.1))


@federate.trainer.pytorch
def never_steps(model: nn.Module, data: DataLoader) -> TrainResult:
    """BatchNorm's statistics move all the same."""
    for x, y in data:
        nn.functional.cross_entropy(model(x), y).backward()
    return TrainResult()


@federate.trainer.pytorch
def idle_at_c1(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
    return TrainResult() if context.client == "c1" else small.train(model, data, context)


def reporting(metrics):
    @federate.tester.pytorch
    def tester(model: nn.Module, data: Dataset) -> TestResult:
        return TestResult(loss=1.0, metrics=metrics)

    return tester


def fail_at(client, round=None):
    def action(model, context):
        if context.client == client and round in (None, context.round):
            raise KeyError("no such column")

    return small.doing(action)


def diverge(model, context):
    model[0].weight.data.fill_(math.nan)


def with_client(data):
    return {"clients": small.clients(2) | {"odd": data}}


TROUBLE = {
    "a copy is trained": ({"trainer": trains_a_copy}, ["zero-update"], "do not train a copy"),
    "no step": ({"trainer": never_steps}, ["zero-update"], "optimizer.step()"),
    "a rate of zero": ({"config": {"lr": 0.0}, "rounds": 1}, ["zero-update"], "exactly zero"),
    "one lost turn": ({"trainer": fail_at("c2", 2)}, ["client-failed"], "no such column"),
    "a client that always fails": (
        {"trainer": fail_at("c2")},
        ["client-failed", "client-never-counted"],
        "'c2' (its turns failed)",
    ),
    "a client that does nothing": ({"trainer": idle_at_c1}, ["client-never-counted"], "'c1'"),
    "a client without rows": (
        with_client(ClientData(train=DataLoader(small.rows(3), 4, drop_last=True)))
        | {"trainer": never_steps},
        ["no-rows", "zero-update"],
        "drop_last=True",
    ),
    "every update is NaN": (
        {"trainer": small.doing(diverge)},
        ["no-progress", "round-skipped", "update-rejected"],
        "Lower the learning rate",
    ),
    "too few for the quorum": (
        {"trainer": fail_at("c2", 2), "quorum": 4},
        ["client-failed", "round-skipped"],
        "Round 2 kept the old model",
    ),
    "a misspelt metric": (
        {"stopping": EarlyStopping("acuracy", "highest")},
        ["metric-missing"],
        "'accuracy'",
    ),
    "a metric that never comes": (
        {"checkpointing": KeepLastN(1) | KeepBest("auc", "highest")},
        ["metric-missing"],
        "KeepBest follows the test metric 'auc'",
    ),
    "a metric of another split": (
        {
            "schedules": Plateau("lr"),
            "config": {"lr": 0.1},
            "test_data": ClientData(val=small.rows(9)),
        },
        ["metric-missing"],
        "split='val'",
    ),
    "a rule for no metric": ({"merge": {"visit": "sum"}}, ["metric-missing"], "'visits'"),
    "a vector": ({"tester": reporting({"recall": [0.5, 1.0]})}, ["metric-dropped"], "'recall'"),
    "a NaN metric": ({"tester": reporting({"auc": math.nan})}, ["metric-not-finite"], "auc"),
    "a subscriber that raises": (
        {"subscribers": [lambda event: 1 / 0]},
        ["subscriber-failed"],
        "ZeroDivisionError",
    ),
}


@pytest.mark.parametrize(("settings", "codes", "words"), TROUBLE.values(), ids=TROUBLE)
def test_trouble_is_told_once_in_every_place(settings, codes, words, tmp_path):
    with pytest.warns(FedcoreWarning) as issued:
        result = small.federation(**settings, run_dir=tmp_path).run()
    assert result.reason == "completed"
    assert small.codes(result) == codes
    assert any(words in each.message for each in result.warnings)
    told = [(each.code, each.message) for each in result.warnings]
    assert [(each.message.code, str(each.message)) for each in issued] == told
    assert {each.filename for each in issued} == {small.__file__}
    with open_run(tmp_path) as store:
        assert [(e.code, e.message) for e in store.events(events.WarningRaised)] == told
    assert all(code in repr(result) for code in codes)


@pytest.mark.parametrize(("settings", "codes", "words"), TROUBLE.values(), ids=TROUBLE)
def test_strict_raises_instead(settings, codes, words):
    with warnings.catch_warnings(record=True) as issued:
        warnings.simplefilter("always")
        with pytest.raises(errors.WarningAsError) as raised:
            small.federation(**settings, strict=True).run()
    assert raised.value.code in codes
    assert issued == []


HEALTHY = {
    "the defaults": {},
    "a warm-up from zero": {"config": lambda round: {"lr": 0.1 * (round - 1)}},
    "a sampled cohort": {"cohort": 1, "clients": small.clients(9)},
    "over-selection": {"cohort": 2, "over_select": 2},
    "rare tests": {"test_every": 2, "stopping": EarlyStopping(), "rounds": 5},
    "no tester": {"tester": None},
}


@pytest.mark.parametrize("settings", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_run_warns_of_nothing(settings):
    assert small.federation(**settings, strict=True).run().warnings == ()


@pytest.mark.parametrize(("trainer", "codes"), [(never_steps, ["zero-update"]), (small.train, [])])
def test_a_large_model_is_watched_as_it_is_summed(trainer, codes, monkeypatch):
    monkeypatch.setattr(validation, "_LARGE", 0)
    assert small.codes(small.federation(trainer).run()) == codes


def test_a_run_that_strict_ended_goes_on_and_remembers_why(tmp_path):
    trainer = fail_at("c2", 2)
    with pytest.raises(errors.RunFailed, match="no such column"):
        small.federation(trainer, strict=True, run_dir=tmp_path).run()
    result = small.federation(trainer, run_dir=tmp_path).run()
    assert result.weights_sha256 == small.federation(trainer).run().weights_sha256
    assert (small.codes(result), result.store.count(events.WarningRaised)) == (["client-failed"], 1)


def test_a_filter_that_makes_warnings_errors_ends_the_run_cleanly(tmp_path):
    with (
        warnings.catch_warnings(action="error", category=FedcoreWarning),
        pytest.raises(FedcoreWarning, match="exactly zero"),
    ):
        small.federation(trains_a_copy, rounds=50, run_dir=tmp_path).run()
    with open_run(tmp_path) as store:
        assert (store.has_writer(), store.last(events.RunFinished).round) == (False, 3)


def test_a_stage_can_warn_as_it_starts():
    class Wary(Stage, frozen=True):
        def start(self, server):
            server.warn("wary", "Mind the gap.")

    assert small.codes(small.federation(rounds=1, strategy=Wary()).run()) == ["wary"]


def test_a_subscribers_error_is_named_by_its_first_line():
    def broken(event):
        raise ValueError("No disk.\nSee the manual.")

    (warning,) = small.federation(rounds=1, subscribers=[broken]).run().warnings
    assert "ValueError: No disk." in warning.message


def test_a_flood_of_causes_stays_short_and_is_safe_to_print():
    @federate.tester.pytorch
    def tester(model: nn.Module, data: Dataset, context: Context) -> TestResult:
        return TestResult(loss=1.0, metrics={f"\x1b[2J{context.round}": math.inf})

    result = small.federation(tester=tester, rounds=30).run()
    assert len(result.warnings) == 10
    assert all(each.message.isprintable() for each in result.warnings)


def test_a_gpu_that_is_left_idle_is_mentioned_unless_the_cpu_was_asked_for(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        unasked, asked = small.federation(), small.federation(device="cpu")
    assert (small.codes(unasked.run()), small.codes(asked.run())) == (["gpu-unused"], [])


def test_slow_bf16_is_mentioned_unless_its_products_are_widened(monkeypatch):
    monkeypatch.setattr(torch_private, "is_slow_on_this_cpu", lambda dtype: dtype is torch.bfloat16)

    def train(model: nn.Module, data: DataLoader) -> TrainResult:
        return TrainResult(loss=small.sgd(model, [(x.bfloat16(), y) for x, y in data], 0.1))

    for trainer, codes in ((train, ["slow-dtype"]), (float32_matmuls()(train), [])):
        trainer = federate.trainer.pytorch(trainer)
        result = small.federation(trainer, None, model=small.net().bfloat16()).run()
        assert small.codes(result) == codes


@pytest.mark.anyio
async def test_a_live_host_hears_that_the_default_executor_shares_its_generators(monkeypatch):
    monkeypatch.setattr(executors.Processes, "SUPPORTED", False)
    for executor, codes in ((None, ["shared-generators"]), (executors.InProcess(), [])):
        async with small.federation(executor=executor).start() as run:
            assert small.codes(await run.result()) == codes
    assert small.codes(small.federation(executor=None).run()) == []


def test_log_records_of_a_worker_reach_the_handlers_of_the_host(caplog):
    def chatter(model, context):
        logging.getLogger("clinic").info("%s began", context.client)
        logging.getLogger("clinic").debug("below the host's level")

    with caplog.at_level(logging.INFO, "clinic"):
        executor = executors.Processes(1)
        small.federation(small.doing(chatter), rounds=1, executor=executor).run()
    assert sorted(caplog.record_tuples) == [
        ("clinic", logging.INFO, f"c{i} began") for i in range(4)
    ]


SCRIPT = """
from torch import nn
from torch.utils.data import DataLoader
from fedcore import Federation, FLTask, TrainResult, data, federate
from fedcore.training import float32_matmuls

@federate.trainer.pytorch
@float32_matmuls()
def train(model: nn.Module, loader: DataLoader) -> TrainResult:
    model(next(iter(loader))[0])

task = FLTask.from_trainer_and_tester(train)
Federation(task, nn.Linear(3, 1), data.load().clients, 1, cohort=2).run()
"""


def test_the_error_of_a_worker_begins_with_the_line_of_the_script(tmp_path):
    (script := tmp_path / "study.py").write_text(SCRIPT)
    error = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    said = error.partition("AllClientsFailed: ")[2]
    assert f"{script}:10, in train: RuntimeError: mat1 and mat2" in said.partition("Traceback")[0]
    assert "model(next(iter(loader))[0])" in said
