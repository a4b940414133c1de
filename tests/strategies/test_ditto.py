import pytest
from pytest import approx

from fedcore import ClientData, Context, Federation, FLTask, TestResult, executors
from fedcore.errors import AllClientsFailed
from fedcore.events import MetricRecorded, UpdateAccepted
from fedcore.strategies import Ditto, FedAvg, FedProx
from tests.strategies.toys import Bowl, Point, final, run, sgd, shift

BOWLS = [Bowl(8, 1, 3, examples=2), Bowl(-4, 2, 2), Bowl(1, 0.5, 5, examples=4)]


def personal(strategy, trainer, rounds, bowls=BOWLS, **settings):
    def train(model, data, context: Context):
        trainer(model, data, context)

    def test(model, data):
        return TestResult(metrics={"w": model.w.item()})

    return Federation(
        task=FLTask(train, test),
        model=Point(),
        clients={name: ClientData(train=bowl, test=bowl) for name, bowl in enumerate(bowls)},
        rounds=rounds,
        strategy=strategy,
        executor=executors.InProcess(),
        **settings,
    ).run()


def own_weights(result, round):
    points = result.store.events(MetricRecorded, round=round)
    return {each.client: each.value for each in points if each.name == "w"}


@pytest.mark.parametrize("mu", [None, 0.4])
def test_a_sampled_cohort_follows_the_papers_algorithm(mu):
    """FedProx changes the global model's training, and not the clients' own."""
    strategy = Ditto(0.7) if mu is None else FedProx(mu) | Ditto(0.7)
    result, w, own = personal(strategy, sgd(0.1), 6, cohort=2), 0.0, {}
    for round in range(1, 7):
        moves = []
        for i in (event.client for event in result.store.events(UpdateAccepted, round=round)):
            bowl, y, v = BOWLS[i], w, own.get(i, w)
            for _ in range(bowl.steps):
                y -= 0.1 * (bowl.curvature * (y - bowl.centre.item()) + (mu or 0) * (y - w))
                v -= 0.1 * (bowl.curvature * (v - bowl.centre.item()) + 0.7 * (v - w))
            own[i] = v
            moves.append((bowl.examples, y))
        w = sum(n * y for n, y in moves) / sum(n for n, _ in moves)
        assert own_weights(result, round) == approx({i: own.get(i, w) for i in range(3)})
    assert result.weights["w"].item() == approx(w)
    assert result.client_model(1).w.item() == approx(own[1])


def test_the_global_model_has_fedavgs_bytes():
    assert final(Ditto(), BOWLS, sgd(0.1), 3) == final(FedAvg(), BOWLS, sgd(0.1), 3)


def test_each_of_the_two_models_has_its_own_trainer_state():
    seen = []

    def train(model, bowl, context):
        seen.append(context.state.get("turns", 0))
        context.state["turns"] = seen[-1] + 1
        sgd()(model, bowl, context)

    personal(Ditto(), train, 3, BOWLS[:1])
    assert seen == [0, 0, 1, 1, 2, 2]


def test_an_own_model_that_diverges_is_not_kept():
    result = personal(Ditto(1e300), sgd(0.1), 1, [Bowl(8, steps=4), Bowl(2, steps=1)])
    assert [each.code for each in result.warnings] == ["own-model-not-finite"]
    assert own_weights(result, 1) == approx({0: (8 * (1 - 0.9**4) + 0.2) / 2, 1: 0.2})


def test_a_trainer_without_an_optimizer_is_refused():
    with pytest.raises(AllClientsFailed, match="Ditto works through the trainer's optimizer"):
        run(Ditto(), BOWLS, shift)
