import pytest

from fedcore import ClientData, errors, events, strategies
from fedcore.checkpointing import KeepBest, KeepLastN
from fedcore.subscribers import ProgressBar, Subscription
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
