from pytest import approx

from fedcore.strategies import EMA
from tests.strategies.toys import Bowl, run, shift


def test_the_average_is_tested_and_returned_while_clients_train_from_the_newest():
    starts = []

    def train(model, bowl, context):
        starts.append(model.w.item())
        shift(model, bowl, context)

    result = run(EMA(0.5), [Bowl(1)], train, 3)
    expected = [1, (2 + 1 / 2) / 1.5, (3 + 2 / 2 + 1 / 4) / 1.75]
    assert starts == [0, 1, 2]
    assert list(result.store.series("w").values()) == approx(expected)
    assert result.model.w.item() == result.model.seen.item() == approx(expected[-1])
