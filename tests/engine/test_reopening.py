"""Reopening a run never lies or destroys, and nor does losing its folder."""

import re
import shutil
from functools import partial

import pytest
from torch import nn
from torch.utils.data import DataLoader

from fedcore import ClientData, Context, TrainResult, errors, federate, open_run, strategies
from fedcore.checkpointing import KeepEvery, KeepLastN
from tests import small


@federate.trainer.pytorch
def other_trainer(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
    return TrainResult(loss=small.sgd(model, data, 0.5))


class Stack(nn.Sequential):
    pass


def with_tanh():
    model = small.net()
    model[2] = nn.Tanh()
    return model


def with_more_dropout():
    model = small.net()
    model[3].p = 0.5
    return model


def relabelled():
    clients = small.clients()
    clients["c3"].train.tensors[1][5] ^= 1
    return clients


CHANGES = {
    "the trainer's code": {"trainer": other_trainer},
    "the trainer's lr (0.3, not 0.1)": {"trainer": partial(small.train, lr=0.3)},
    "the model's class (Stack, not Sequential)": {"model": Stack(*small.net())},
    "the model's layers": {"model": with_tanh()},
    "the model's architecture": {"model": with_more_dropout()},
    "the clients' data": {"clients": relabelled()},
    "the number of clients (5, not 4)": {"clients": small.clients(5)},
    "test_data": {"test_data": small.rows(40, 98)},
    "config ({lr: 0.3}, not {})": {"config": {"lr": 0.3}},
}


@pytest.mark.parametrize("what", CHANGES)
@pytest.mark.parametrize(("rounds", "outcome"), [(3, "nothing is trained"), (4, "From round 4 on")])
def test_a_start_with_something_else_says_what_differs(what, rounds, outcome, tmp_path):
    small.federation(run_dir=tmp_path).run()
    (warning,) = small.federation(**CHANGES[what], rounds=rounds, run_dir=tmp_path).run().warnings
    assert warning.code == "run-differs"
    assert what in warning.message
    assert outcome in warning.message


def test_the_same_federation_reopens_in_silence_even_after_a_mistaken_start(tmp_path):
    first = small.federation(run_dir=tmp_path).run()
    with pytest.raises(errors.WarningAsError, match="the trainer's code"):
        small.federation(other_trainer, rounds=9, run_dir=tmp_path, strict=True).run()
    again = small.federation(model=small.net(seed=5), run_dir=tmp_path, strict=True).run()
    assert (again.weights_sha256, again.warnings) == (first.weights_sha256, ())


def test_fewer_rounds_than_are_completed_are_reported(tmp_path):
    small.federation(run_dir=tmp_path).run()
    result = small.federation(rounds=2, run_dir=tmp_path).run()
    assert (result.rounds, small.codes(result)) == (3, ["fewer-rounds"])


def test_checkpoints_go_only_by_a_policy_that_was_passed_or_that_saved_them(tmp_path):
    def kept(rounds, **settings):
        small.federation(rounds=rounds, run_dir=tmp_path, **settings).run()
        with open_run(tmp_path) as store:
            return store.checkpoints()

    assert kept(3, checkpointing=KeepEvery(1)) == [1, 2, 3]
    assert kept(3) == [1, 2, 3]
    assert kept(6) == [1, 2, 3, 6]
    assert kept(7) == [1, 2, 3, 7]
    assert kept(8, checkpointing=KeepLastN(2)) == [7, 8]


def once_in_round_3(action):
    """A trainer that calls each action in the list, the first time that it is in round 3."""

    def act(model, context):
        while context.round == 3 and action:
            action.pop()()

    return small.doing(act)


def test_a_folder_that_is_moved_in_mid_run_goes_on_in_its_new_place(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    settings = {"trainer": once_in_round_3([lambda: old.rename(new)]), "rounds": 5}
    with pytest.raises(errors.RunFailed, match="was moved"):
        small.federation(**settings, run_dir=old).run()
    assert not old.exists()
    result = small.federation(**settings, run_dir=new, strict=True).run()
    assert result.weights_sha256 == small.federation(rounds=5).run().weights_sha256


def test_a_folder_that_is_deleted_in_mid_run_is_rescued_and_its_successor_left_alone(tmp_path):
    path, other = tmp_path / "run", tmp_path / "other"
    small.federation(seed=1, run_dir=other).run()
    files = {each.relative_to(other): each.read_bytes() for each in other.rglob("*.*")}
    trainer = once_in_round_3([lambda: other.rename(path), lambda: shutil.rmtree(path)])
    settings = {"trainer": trainer, "rounds": 5, "strategy": strategies.FedAdam()}
    with pytest.raises(errors.RunFailed, match="deleted") as raised:
        small.federation(**settings, run_dir=path).run()
    assert {each.relative_to(path): each.read_bytes() for each in path.rglob("*.*")} == files

    rescued = re.search(r"run_dir='(.*)'", str(raised.value))[1]
    with open_run(rescued) as store:
        assert store.latest()[0] == 2
    result = small.federation(**settings, run_dir=rescued).run()
    assert result.weights_sha256 == small.federation(**settings).run().weights_sha256


def test_fedbuff_goes_on_without_a_client_that_was_at_work(tmp_path):
    clients = {name: ClientData(train=small.rows(8)) for name in ("fast", "faster", "slow")}
    strategy = strategies.FedBuff(buffer=2, speeds={"fast": 1, "faster": 2, "slow": 0.2})
    small.federation(clients=clients, strategy=strategy, rounds=1, run_dir=tmp_path).run()
    del clients["slow"]
    result = small.federation(clients=clients, strategy=strategy, rounds=12, run_dir=tmp_path).run()
    assert (result.rounds, small.codes(result)) == (12, ["run-differs"])
