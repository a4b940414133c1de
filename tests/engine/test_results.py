"""What people need of a run besides its last weights."""

import _thread
import io
import signal
import time

import pandas
import pytest
import torch
from torch.utils.data import TensorDataset

from fedcore import ClientData, FedcoreWarning, LazyClients, errors, events, executors, strategies
from fedcore.checkpointing import KeepBest, KeepEvery
from fedcore.subscribers import ProgressBar
from fedcore.training import LocalSGD
from tests import small


def scores(model, rows):
    own = small.evaluate(model.eval(), rows)
    return pytest.approx({"loss": own.loss.item(), "accuracy": own.metrics["accuracy"].item()})


def test_evaluating_trains_nothing_and_takes_weights_in_any_form(tmp_path):
    test, federation = small.rows(40, 99), small.federation(run_dir=tmp_path / "run")
    assert federation.evaluate() == {"test": scores(small.net(), test)}
    assert not (tmp_path / "run").exists()
    result = federation.run()
    logged = result.store.count()
    for weights in (None, result, result.weights, result.model, torch.compile(result.model)):
        assert federation.evaluate(weights) == {"test": result.metrics["test"]}
    assert federation.evaluate(small.net(3).state_dict()) == {"test": scores(small.net(3), test)}
    assert result.store.count() == logged


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({}, "lack '0.weight'"),
        (small.net().state_dict() | {"0.weight": torch.ones(1)}, "'0.weight' has another shape"),
        (small.net().state_dict() | {"9.bias": torch.ones(1)}, "'9.bias' is unknown"),
        ("model.pt", "must be a state_dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(weights, words):
    with pytest.raises(errors.InvalidInput, match=words):
        small.federation().evaluate(weights)


def test_clients_with_test_data_alone_are_tested_and_never_drawn():
    rows = {"far": small.rows(10, 1), "near": small.rows(30, 2)}
    held_out = {name: ClientData(test=each) for name, each in rows.items()}
    pooled = TensorDataset(*map(torch.cat, zip(*(r.tensors for r in rows.values()), strict=True)))
    only = small.federation(clients=held_out, test_data=None, executor=executors.Processes(1))
    assert only.evaluate() == {"test": scores(small.net(), pooled)}
    with pytest.raises(errors.InvalidInput, match="'far' has no training data"):
        only.run()
    result = small.federation(clients=small.clients() | held_out, test_data=None, strict=True).run()
    assert result.weights_sha256 == small.federation().run().weights_sha256
    assert result.metrics["test"] == scores(result.model, pooled)
    with pytest.raises(errors.InvalidInput, match="nothing to evaluate on"):
        small.federation(test_data=None).evaluate()
    untested = LazyClients(2, lambda number: ClientData(train=small.rows(4)))
    with pytest.raises(errors.InvalidInput, match="nothing to evaluate on"):
        small.federation(test_data=None, clients=untested).evaluate()


def test_a_baseline_is_taken_once_and_changes_nothing_else(tmp_path):
    small.federation(baseline=True, rounds=1, run_dir=tmp_path).run()
    result = small.federation(baseline=True, run_dir=tmp_path, strict=True).run()
    assert result.baseline == {"test": scores(small.net(), small.rows(40, 99))}
    assert result.store.count(events.ModelTested) == 1
    plain = small.federation(rounds=3, run_dir=tmp_path / "plain").run()
    assert (result.store.series("loss"), plain.baseline) == (plain.store.series("loss"), {})
    late = small.federation(baseline=True, run_dir=tmp_path / "plain").run()
    assert small.codes(late) == ["baseline-too-late"]


def test_the_model_of_the_best_or_any_kept_round():
    losses = [3.0, 1.0, 2.0, 4.0]
    second = small.scripted(losses[:2]).run().weights
    for keeping in (KeepBest("loss"), KeepEvery(1)):
        result = small.scripted(losses, checkpointing=keeping).run()
        assert small.same(result.model_at("best").state_dict(), second)
        assert small.same(result.model_at(4).state_dict(), result.weights)
    assert small.scripted(losses, checkpointing=KeepBest("loss", "highest")).run().best_round == 4
    with pytest.raises(errors.InvalidInput, match=r"Round 2 is not kept.*KeepBest"):
        small.scripted(losses).run().model_at("best")
    with pytest.raises(errors.InvalidInput, match="which is best"):
        small.federation(tester=None).run().model_at("best")


def opposed():
    """Two clients whose labels contradict each other, so that only personal heads can do well."""
    x, y = small.rows(200).tensors
    return {
        name: ClientData(TensorDataset(x[:150], own[:150]), test=TensorDataset(x[150:], own[150:]))
        for name, own in (("north", y), ("south", 1 - y))
    }


def test_each_client_has_its_model_and_the_matrix_tests_all_on_all():
    clients = opposed()
    federation = small.federation(
        task=LocalSGD(), clients=clients, strategy=strategies.FedPer(), test_data=None
    )
    result = federation.run()
    matrix = federation.cross_evaluate(result)
    assert matrix == {
        owner: {n: {"test": scores(result.client_model(owner), d.test)} for n, d in clients.items()}
        for owner in clients
    }
    accuracy = {a: [matrix[a][b]["test"]["accuracy"] for b in clients] for a in clients}
    assert min(accuracy["north"][0], accuracy["south"][1]) > 0.85
    assert max(accuracy["north"][1], accuracy["south"][0]) < 0.15
    assert federation.evaluate(result) == {"test": result.metrics["test"]}
    with pytest.warns(FedcoreWarning, match="lack the clients' local layers"):
        federation.evaluate(result.weights)
    with pytest.raises(errors.InvalidInput, match="Check the name"):
        result.client_model("west")


def test_an_older_round_is_tested_with_the_local_layers_of_then_or_not_at_all(tmp_path):
    def federation(seed):
        settings = {"strategy": strategies.FedPer(), "rounds": 6, "run_dir": tmp_path}
        keeping = {"checkpointing": KeepEvery(1), "snapshots": KeepEvery(2)}
        model = small.net(seed)
        return small.federation(model=model, clients=opposed(), **settings, **keeping)

    result = federation(0).run()
    later = federation(1)  # As in another process, whose model has other random numbers.
    for round in (2, 5, 6):
        (done,) = result.store.events(events.RoundCompleted, round=round)
        for weights in (result.store.load(round), result.model_at(round)):
            assert later.evaluate(weights) == {"test": done.metrics["test"]}
    with pytest.raises(errors.InvalidInput, match=r"of round 3.*\[0, 2, 4, 5, 6\].*at=3"):
        later.evaluate(result.store.load(3))
    (done,) = result.store.events(events.RoundCompleted, round=3)
    rebuilt = federation(0).fork(3, rounds=3)
    assert rebuilt.evaluate(rebuilt.run()) == {"test": done.metrics["test"]}


def test_a_client_state_can_be_read_and_without_local_layers_all_have_one_model():
    federation = small.federation(clients=opposed())
    result = federation.run()
    assert result.store.client_state("north") == {"visits": 3}
    assert small.same(result.client_model("south").state_dict(), result.weights)
    matrix = federation.cross_evaluate(result)
    assert matrix["north"] == matrix["south"]
    assert matrix["south"]["north"] == {"test": scores(result.model, opposed()["north"].test)}


def test_the_table_has_each_client_and_each_round():
    def chatter(model, context):
        context.log("loss", 99)

    result = small.federation(small.doing(chatter), clients=opposed(), baseline=True).run()
    table = pandas.DataFrame(result.store.table())
    assert list(table) == ["round", "split", "client", "name", "value", "weight"]
    assert sorted({*table["round"]}) == [0, 1, 2, 3]
    losses = table.query("split == 'train' and name == 'loss'")
    own, merged = losses[losses.client.notna()], losses[losses.client.isna()].set_index("round")
    assert merged.value.to_dict() == result.store.series("loss", "train")
    assert own.groupby("round").value.mean().to_dict() == pytest.approx(merged.value.to_dict())
    assert (len(own), {*own.weight}, {*merged.weight}) == (6, {150}, {300})
    assert {*table.query("name == 'clients/loss'").weight} == {100}


def test_a_notebook_gets_a_bar_short_reprs_and_a_hint_after_an_interrupt(tmp_path):
    shown, interrupts = io.StringIO(), [3]

    def interrupt(model, context):
        if interrupts == [context.round]:
            interrupts.clear()
            _thread.interrupt_main()
            time.sleep(0.5)

    federation = small.federation(
        small.doing(interrupt), rounds=60, run_dir=tmp_path, subscribers=[ProgressBar(shown)]
    )
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as raised:
        federation.run()
    signal.signal(signal.SIGINT, before)
    assert "Call run() again" in raised.value.__notes__[0]
    result = federation.run()
    last = shown.getvalue().rpartition("\r")[2]
    assert "60/60" in last
    assert f"test loss={result.metrics['test']['loss']:.4g}" in last
    assert repr(federation) == (
        "Federation(model=Sequential, clients=4, rounds=60, cohort=all, strategy=FedAvg, "
        f"run_dir={str(tmp_path)!r})"
    )
    assert repr(result.store) == f"Store({str(tmp_path)!r}, rounds=60, checkpoints=[60])"


def test_a_federation_does_not_pretend_to_remember_a_run_or_to_take_a_late_setting():
    federation = small.federation(rounds=1)
    with pytest.warns(errors.FedcoreWarning, match="Setting rounds .* has no effect"):
        federation.rounds = 2
    result = federation.run()
    with pytest.warns(errors.FedcoreWarning, match="tests the starting weights"):
        assert federation.evaluate() == federation.evaluate(small.net())
    (strict := small.federation(rounds=1, strict=True)).run()
    with pytest.raises(errors.WarningAsError, match="Pass the result"):
        strict.evaluate()
    assert federation.evaluate(result)["test"] == result.metrics["test"]
