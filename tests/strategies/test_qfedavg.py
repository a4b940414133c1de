import pytest
import torch
from pytest import approx

from fedcore import ClientData, Context, Federation, FLTask, executors
from fedcore.errors import AllClientsFailed, InvalidInput
from fedcore.strategies import QFedAvg
from tests.strategies.toys import Bowl, Point, sgd

BOWLS = [Bowl([8, 1], 1, 3, examples=9), Bowl([-4, 0], 2, 2), Bowl([1, -2], 0.5, 5)]


def train(model, data, context: Context):
    sgd(0.1)(model, data, context)
    return data.loss(model).item()


def loss(model, data):
    return data.loss(model).item()


def weights(strategy, functions=(train, loss), bowls=BOWLS, rounds=4):
    return (
        Federation(
            task=FLTask(*functions),
            model=Point(2),
            clients={name: ClientData(train=bowl) for name, bowl in enumerate(bowls)},
            rounds=rounds,
            strategy=strategy,
            executor=executors.InProcess(),
        )
        .run()
        .weights["w"]
        .tolist()
    )


@pytest.mark.parametrize(("q", "source"), [(0, "tester"), (0.5, "trainer"), (3, "tester")])
def test_it_follows_the_papers_algorithm_2(q, source):
    w, lipschitz = torch.zeros(2, dtype=torch.float64), 1 / 0.1
    for _ in range(4):
        deltas, hs = [], []
        for bowl in BOWLS:
            end = bowl.centre + (w - bowl.centre) * (1 - 0.1 * bowl.curvature) ** bowl.steps
            at = w if source == "tester" else end
            f = bowl.curvature / 2 * (at - bowl.centre).square().sum()
            dw = lipschitz * (w - end)
            deltas.append(f**q * dw)
            hs.append(q * f ** (q - 1) * dw.square().sum() + lipschitz * f**q)
        w = w - sum(deltas) / sum(hs)
    assert weights(QFedAvg(q, 0.1, loss=source)) == approx(w.tolist())


def test_the_loss_may_be_one_of_the_metrics():
    def in_a_dict(model, data, context: Context):
        return {"loss": train(model, data, context)}

    assert weights(QFedAvg(1, 0.1), [in_a_dict]) == weights(QFedAvg(1, 0.1))


def test_a_client_without_rows_or_loss_changes_nothing():
    idle = [Bowl([0, 0], examples=0), Bowl([0, 0], curvature=0)]
    assert weights(QFedAvg(2, 0.1), bowls=BOWLS + idle) == approx(weights(QFedAvg(2, 0.1)))


@pytest.mark.parametrize(
    ("source", "returned", "message"),
    [("trainer", None, "return a loss"), ("trainer", -1.0, "0 or more"), ("tester", 1.0, "tester")],
)
def test_it_says_which_loss_it_lacks(source, returned, message):
    with pytest.raises(AllClientsFailed, match=message):
        weights(QFedAvg(1, 0.1, loss=source), [lambda model, data: returned])


def test_an_unknown_source_of_the_loss_is_refused():
    with pytest.raises(InvalidInput, match="loss must be"):
        QFedAvg(1, 0.1, loss="val")
