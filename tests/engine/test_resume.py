import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from fedcore import FLTask, TrainResult, errors, events, federate, open_run, strategies
from fedcore.checkpointing import KeepBest, KeepLastN
from fedcore.schedules import Plateau
from fedcore.stores import verify
from tests import small


def stateful(**settings):
    """Every kind of state at once: the server's, the clients', retention and a schedule."""
    defaults = {
        "rounds": 5,
        "cohort": 3,
        "strategy": strategies.FedAdam(),
        "config": {"lr": 0.1},
        "schedules": Plateau("lr", patience=0, threshold=10),
        "checkpointing": KeepBest("loss", "highest") | KeepLastN(1),
    }
    return small.federation(**defaults | settings)


def story(store):
    """What must not show that a run was ever broken off."""
    kinds = events.UpdateAccepted, events.RoundCompleted, events.SettingChanged
    facts = [(type(e), e.round, getattr(e, "client", None)) for e in store.events(*kinds)]
    kept = {round: store.load(round)["0.weight"].tolist() for round in store.checkpoints()}
    return facts, store.series("loss"), store.series("visits", "train"), kept


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "strategy",
    [
        strategies.FedAdam(),
        strategies.FedBuff(),
        strategies.FedAvgM() | strategies.EMA() | strategies.FedBN(),
    ],
)
def test_a_moved_run_is_extended_to_the_bytes_of_an_unbroken_one(tmp_path, strategy):
    whole = stateful(strategy=strategy).run()
    stateful(strategy=strategy, rounds=3, run_dir=tmp_path / "here").run()
    shutil.move(tmp_path / "here", tmp_path / "there")
    resumed = stateful(strategy=strategy, model=small.net(seed=1), run_dir=tmp_path / "there").run()
    assert resumed.weights_sha256 == whole.weights_sha256
    assert story(resumed.store) == story(whole.store)


def test_a_finished_run_returns_its_result_without_training(tmp_path):
    first, heard = stateful(run_dir=tmp_path).run(), []
    again = stateful(run_dir=tmp_path, subscribers=[heard.append]).run()
    assert (again.rounds, again.weights_sha256) == (5, first.weights_sha256)
    assert [type(event) for event in heard] == [events.RunStarted, events.RunFinished]


def frozen(seed):
    model = small.net(seed)
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"seed": 1}, "the seed is 1, not 0"),
        ({"strategy": strategies.FedAvg()}, "name is 'FedAvg', not 'FedAdam'"),
        ({"strategy": strategies.FedAdam(beta1=0.25)}, "beta1 is 0.25, not 0.5"),
        ({"model": frozen(0).append(nn.Linear(2, 2))}, "tensor '5.weight' is new"),
        ({"model": frozen(0).double()}, r"'1.weight' has shape and dtype float64\[8\]"),
        ({"model": frozen(1)}, "frozen tensors have other values"),
    ],
)
def test_another_federation_is_refused_with_the_difference(tmp_path, settings, words):
    same = {"model": frozen(0), "run_dir": tmp_path}
    stateful(task=idle_task(), config=None, schedules=None, rounds=1, **same).run()
    before = contents(tmp_path)
    with pytest.raises(errors.RunMismatch, match=words):
        stateful(**same | settings).run()
    assert contents(tmp_path) == before


def idle_task():
    @federate.trainer.pytorch
    def idle(model: nn.Module, data: Dataset) -> TrainResult:
        return TrainResult()

    return FLTask(idle, small.evaluate)


@pytest.mark.anyio
async def test_a_second_writer_is_refused(tmp_path):
    async with stateful(run_dir=tmp_path).start() as run:
        with pytest.raises(errors.RunLocked):
            stateful(run_dir=tmp_path).run()
        assert (await run.result()).rounds == 5


def test_a_folder_that_holds_something_else_is_never_written_into(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    for place, words in ((tmp_path, "holds 'thesis.tex'"), (tmp_path / "thesis.tex", "is a file")):
        with pytest.raises(errors.InvalidInput, match=words):
            stateful(run_dir=place).run()
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "fedcore-run.json").write_text(json.dumps({"format": 2}))
    for attempt in (stateful(run_dir=tmp_path).run, lambda: open_run(tmp_path)):
        with pytest.raises(errors.NewerFormat, match="format 2"):
            attempt()
    assert len(list(tmp_path.iterdir())) == 1


def spoil_client_state(folder):
    with closing(sqlite3.connect(folder / "log.sqlite")) as log, log:
        log.execute("UPDATE client_states SET body = zeroblob(9) WHERE round = 3")


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip(next(folder.glob("state/round-000003-0.fct"))),
        lambda folder: flip(next(folder.glob("state/round-000003-*.server.fct"))),
        lambda folder: next(folder.glob("state/round-000003-0.fct")).unlink(),
        spoil_client_state,
    ],
)
def test_a_damaged_newest_state_falls_back_and_deletes_nothing(tmp_path, damage):
    stateful(rounds=3, run_dir=tmp_path).run()
    assert verify(tmp_path).problems == []
    damage(tmp_path)
    assert verify(tmp_path).problems
    evidence = {path: data for path, data in contents(tmp_path).items() if "000003" in path.name}

    resumed, whole = stateful(run_dir=tmp_path).run(), stateful().run()
    assert resumed.weights_sha256 == whole.weights_sha256
    assert story(resumed.store) == story(whole.store)
    assert [event.round for event in resumed.store.events(events.StateDamaged)] == [3]
    stateful(run_dir=tmp_path).run()
    assert evidence.items() <= contents(tmp_path).items()
    assert verify(tmp_path).problems == []


@pytest.mark.parametrize("lost", ["state/*.fct", "log.sqlite", "fedcore-run.json"])
@pytest.mark.parametrize("garbage", [b"", b"garbage" * 999])
def test_a_run_beyond_repair_is_refused_and_left_alone(tmp_path, lost, garbage):
    stateful(rounds=3, run_dir=tmp_path).run()
    for path in tmp_path.glob(lost):
        path.write_bytes(garbage)
    before = contents(tmp_path)
    with pytest.raises(errors.RunDamaged):
        stateful(run_dir=tmp_path).run()
    assert contents(tmp_path) == before


def test_a_run_folder_of_format_1_opens_and_continues(tmp_path):
    """The fixture is `stateful(rounds=3, assets=...)` as format 1 wrote it. Never remake it."""
    shutil.copytree(Path(__file__).with_name("format-1"), folder := tmp_path / "run")
    assert verify(folder).problems == []
    with open_run(folder) as store:
        assert (store.latest()[0], list(store.series("loss"))) == (3, [1, 2, 3])
        assert store.assets() == {"note.txt": b"kept with the run"}
        assert not store.events(events.UnknownEvent)
    resumed, whole = stateful(run_dir=folder).run(), stateful().run()
    assert story(resumed.store)[0] == story(whole.store)[0]
    assert resumed.store.series("visits", "train") == whole.store.series("visits", "train")
    # Other hardware may round the first three rounds differently.
    torch.testing.assert_close(
        resumed.weights["4.weight"], whole.weights["4.weight"], atol=1e-3, rtol=0
    )
