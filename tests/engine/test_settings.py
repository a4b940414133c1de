import pytest
from torch.utils.data import DataLoader, default_collate

from fedcore import ClientData, errors, events, privacy, samplers, stopping, strategies
from fedcore.checkpointing import KeepBest, KeepLastN
from fedcore.subscribers import ProgressBar, Subscription
from fedcore.training import LocalSGD
from tests import small


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rounds": 0}, "rounds must be a whole number of at least 1"),
        ({"rounds": 2.5}, "rounds must be a whole number"),
        ({"cohort": 5}, "more than the 4 clients"),
        ({"cohort": 2, "quorum": 3}, "can never be met"),
        ({"clients": {}}, "no clients"),
        ({"clients": small.rows(2)}, "cannot be one TensorDataset"),
        ({"clients": {"a": ClientData()}}, "no training data"),
        ({"clients": dict.fromkeys(["a", 1], ClientData(small.rows(2)))}, "all with integers"),
        ({"clients": ["a", "a"]}, "listed twice"),
        ({"task": "train"}, r"FLTask\(train, test\)"),
        ({"strategy": strategies.FedAvg}, r"Call it: FedAvg\(...\)"),
        ({"strategy": "fedavg"}, "cannot be a str"),
        ({"config": 3}, "config must be a dict"),
        ({"device": "abacus"}, "is unknown"),
        ({"device": "cuda:99"}, "is not available"),
        ({"client_timeout": 0}, "client_timeout must be a finite number above 0"),
        ({"subscribers": ["print"]}, "not callable"),
        ({"subscribers": [ProgressBar]}, r"Call it: ProgressBar\(...\)"),
        ({"merge": {"loss": "mode"}}, "no merge rule"),
        ({"merge": {"loss": ["sum"]}}, "no merge rule"),
        ({"merge": "sum"}, "merge must map metrics to rules"),
        ({"assets": {"notes": "text"}}, "assets must map names to bytes"),
        ({"test_clients": ["c9"]}, "not a client"),
        (
            {"test_data": None, "checkpointing": KeepLastN(1) | KeepBest("loss")},
            "nothing is tested",
        ),
        ({"platform": object()}, "not a platform"),
        ({"storage": "memory://run"}, "Pass run_dir="),
        ({"strategy": strategies.FedBuff(), "round_deadline": 1}, "simulated clock"),
    ],
)
def test_a_mistake_fails_when_the_federation_is_built(settings, words):
    with pytest.raises(errors.InvalidInput, match=words):
        small.federation(**settings)


DP = {"epsilon": 8, "delta": 1e-3, "clip": 1.0}
LOADERS = [DataLoader(small.rows(8), 4, shuffle=True)]
TESTED = {"a": ClientData(small.rows(8), test=small.rows(4)), "b": ClientData(small.rows(8))}
UNTESTED = {"test_data": None}
FAVOURED = {"c0": 9, "c1": 1, "c2": 1, "c3": 1}


@pytest.mark.parametrize(
    ("words", "settings", "cure"),
    [
        (
            "no tester",
            {"clients": TESTED, "test_clients": ["a"], "tester": None},
            {"tester": small.evaluate},
        ),
        (
            "test_clients has no effect, since privacy",
            {"clients": TESTED, "test_clients": ["a"], "privacy": privacy.LocalDP(**DP)},
            {"privacy": privacy.LocalDP(**DP, client_metrics=True)},
        ),
        (
            "'b' in test_clients",
            {"clients": TESTED, "test_clients": ["a", "b"]},
            {"test_clients": ["a"]},
        ),
        ("test_every has", {"test_every": 2, **UNTESTED}, {"clients": TESTED}),
        ("test_timeout has", {"test_timeout": 60, **UNTESTED}, {"test_data": small.rows(4)}),
        ("over_select has", {"over_select": 1}, {"cohort": 2}),
        ("sampler has", {"sampler": samplers.ByLoss()}, {"cohort": 2}),
        (
            "sampler has",
            {"sampler": samplers.Weighted(FAVOURED)},
            {"sampler": samplers.Weighted(FAVOURED | {"c3": 0})},
        ),
        ("quorum has", {"quorum": 2, "privacy": privacy.CentralDP(**DP)}, {"quorum": 1}),
        ("block_size has", {"block_size": 2, "round_deadline": 60}, {"round_deadline": None}),
        (
            "last one's result",
            {"overlap": True, "stopping": stopping.EarlyStopping()},
            {"overlap": None},
        ),
        ("one round at a time", {"overlap": True}, {"overlap": None}),
        ("epochs has", {"task": LocalSGD(epochs=2), "config": {"steps": 1}}, {"config": None}),
        (
            "metrics has",
            {"task": LocalSGD(metrics={"one": lambda *_: 1}), **UNTESTED},
            {"clients": TESTED},
        ),
        (
            "batch_size has",
            {"task": LocalSGD(batch_size=2), "clients": LOADERS},
            {"config": {"batch_size": 4}},
        ),
        (
            "shuffle has",
            {"task": LocalSGD(shuffle=False), "clients": LOADERS},
            {"clients": [DataLoader(small.rows(8), 4)]},
        ),
        (
            "collate has",
            {"task": LocalSGD(collate=default_collate), "clients": LOADERS, **UNTESTED},
            {"test_data": small.rows(4)},
        ),
        ("Krum needs 3", {"strategy": strategies.Krum(), "cohort": 2}, {"cohort": 3}),
        (
            "Krum needs 3",
            {"strategy": strategies.Krum() | strategies.FedBuff()},
            {"strategy": strategies.Krum() | strategies.FedBuff(buffer=3)},
        ),
        (
            "quorum needs 3",
            {"strategy": strategies.FedBuff(), "quorum": 3},
            {"quorum": 2},
        ),
    ],
)
def test_a_setting_that_cannot_work_is_reported_before_any_training(words, settings, cure):
    seen = []
    with pytest.raises(errors.WarningAsError, match=words):
        small.federation(rounds=1, strict=True, subscribers=[seen.append], **settings).run()
    assert events.WarningRaised in map(type, seen)
    assert events.RoundStarted not in map(type, seen)
    assert not small.federation(rounds=1, **settings | cure).run().warnings


def test_a_run_with_an_unused_setting_still_trains():
    result = small.federation(tester=None, test_clients=iter(["c0"])).run()
    assert small.codes(result) == ["setting-unused"]
    assert small.same(result.weights, small.federation(tester=None).run().weights)


def test_a_merge_rule_for_a_metric_of_the_central_test_alone_is_reported():
    settings = {"rounds": 1, "merge": {"accuracy": "min"}}
    assert small.codes(small.federation(**settings).run()) == ["metric-missing"]
    assert not small.federation(**settings, clients=TESTED).run().warnings


def test_central_data_that_would_never_be_tested_is_reported():
    result = small.federation(rounds=1, test_data=ClientData(small.rows(4))).run()
    assert small.codes(result) == ["no-rows"]


def test_a_mistaken_subscription_fails_at_once():
    with pytest.raises(errors.InvalidInput, match=r"Pass \[RunFinished\]"):
        Subscription(print, events.RunFinished)
    with pytest.raises(errors.InvalidInput, match="not callable"):
        Subscription("print")


def test_names_alone_need_real_sites():
    with pytest.raises(errors.InvalidInput, match="holds only their names"):
        small.federation(clients=["a", "b"]).run()
