"""Boosted trees against XGBoost, and evaluation against scikit-learn."""

import json

import numpy as np
import pytest
import torch
import xgboost
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, FedcoreWarning
from fedcore.analytics import BoostedTrees, Evaluate, NotEstimable, Study, TreeEnsemble
from fedcore.analytics.trees import histograms
from fedcore.errors import InvalidInput
from fedcore.executors import Processes
from fedcore.harness import Experiment, Predictor, export, federation
from fedcore.privacy import SecureAggregation
from tests.analytics.tables import HEART, by, codes, dealt, hospitals, patients, result

TABLE, NEW = patients(), patients(300, seed=5)
NUMBERS = ["age", "dose", "smoker", "days"]


def pooled_xgboost(table, columns, label, rounds, **settings):
    data = xgboost.DMatrix(table[columns], label, nthread=1)
    return xgboost.train({"max_depth": 4, "nthread": 1, **settings}, data, rounds)


@pytest.fixture(scope="module")
def trees():
    return result(BoostedTrees("ill", ["age", "ward", "dose", "smoker"], trees=8, depth=3), TABLE)


@pytest.mark.parametrize(
    ("label", "settings"),
    [
        ("ill", {"objective": "binary:logistic"}),
        ("ward", {"objective": "multi:softprob", "num_class": 3}),
        ("pressure", {"objective": "reg:squarederror"}),
    ],
)
def test_the_trees_are_xgboosts_and_load_in_it(label, settings, tmp_path):
    job = BoostedTrees(label, NUMBERS, trees=5, l2=2, min_child_weight=3, min_gain=0.5)
    fit = result(job, TABLE)
    y = TABLE[label] if label == "pressure" else TABLE[label].map(fit.classes.index)
    settings |= {"reg_lambda": 2, "min_child_weight": 3, "gamma": 0.5}
    pooled = pooled_xgboost(TABLE, NUMBERS, y, 5, **settings)
    assert fit.predict(TABLE) == pytest.approx(pooled.inplace_predict(TABLE[NUMBERS]), rel=1e-4)
    fit.save(path := tmp_path / "model.json")
    loaded = xgboost.Booster({"nthread": 1}, model_file=path)
    assert loaded.inplace_predict(NEW[NUMBERS]) == pytest.approx(fit.predict(NEW), rel=1e-5)
    assert TreeEnsemble.load(path) == fit.model
    stored = json.loads(path.read_text())["learner"]["gradient_booster"]["model"]["trees"]
    assert not any(any(tree["sum_hessian"]) for tree in stored)


def test_categories_become_features_that_xgboost_can_be_given(trees, tmp_path):
    trees.save(path := tmp_path / "model.json")
    booster = xgboost.Booster({"nthread": 1}, model_file=path)
    assert booster.feature_names == ["age", "ward=a", "ward=b", "ward=c", "dose", "smoker"]
    assert booster.inplace_predict(trees.model.features(NEW)) == pytest.approx(trees.predict(NEW))
    with pytest.warns(FedcoreWarning, match="'ward' has a category that the trees do not know"):
        trees.predict(NEW.assign(ward="q"))


def test_masks_and_workers_that_take_turns_at_a_site_change_no_bit(trees):
    job = BoostedTrees("ill", ["age", "ward", "dose", "smoker"], trees=8, depth=3)
    masked = result(job, TABLE, privacy=SecureAggregation(), executor=Processes(2))
    assert masked.model == trees.model


def test_blocks_of_rows_on_several_threads_change_no_bit(trees, monkeypatch):
    monkeypatch.setattr(histograms, "_BLOCK_ROWS", 50)
    monkeypatch.setattr(histograms, "_CACHED_CELLS", 100)
    job = BoostedTrees("ill", ["age", "ward", "dose", "smoker"], trees=3, depth=3)
    study = Study(job, dealt(TABLE, 2), threads=2)
    for _ in range(2):  # The second run finds the first one's margins at the sites.
        assert study.run().model.trees == trees.model.trees[:3]


def test_the_hospitals_auc_is_xgboosts(data_dir):
    table = hospitals(data_dir).sample(frac=1, random_state=0)
    train, test, columns = table[:690], table[690:], HEART[:-1]
    fit = result(BoostedTrees("ill", columns, trees=30), by(train, "hospital"))
    pooled = pooled_xgboost(train, columns, train.ill, 30, objective="binary:logistic")
    expected = metrics.roc_auc_score(test.ill, pooled.inplace_predict(test[columns]))
    assert result(Evaluate(fit), by(test, "hospital")).auc == pytest.approx(expected, abs=0.005)


def test_trees_that_learn_nothing_say_so():
    assert codes(result(BoostedTrees("ill", ["age"], trees=2), TABLE[:7])) == ["no-split"]
    with pytest.raises(NotEstimable, match="'ill' is the same in every row"):
        result(BoostedTrees("ill", ["age"]), TABLE.assign(ill="no"))
    with pytest.raises(InvalidInput, match="'name' has too many different values"):
        result(BoostedTrees("ill"), TABLE.assign(name=[f"p{n}x" for n in range(400)]))


def assert_as_scikit_learn(own, truth, scores, threshold=0.5):
    truth, scores = np.asarray(truth), np.asarray(scores)
    assert own.auc == pytest.approx(metrics.roc_auc_score(truth, scores), abs=1e-3)
    assert own.sensitivity == pytest.approx(metrics.recall_score(truth, scores >= threshold))
    assert own.specificity == pytest.approx(metrics.recall_score(~truth, scores < threshold))
    for each in own.calibration:
        inside = (scores >= each.low) & (scores < each.high)
        assert (each.rows, each.observed) == (inside.sum(), pytest.approx(truth[inside].mean()))
        assert each.predicted == pytest.approx(scores[inside].mean(), abs=2e-3)
    assert sum(each.rows for each in own.calibration) == len(truth)
    assert min(each.rows for each in own.calibration) >= 5


def test_evaluation_overall_and_for_each_site(trees):
    sites = dealt(NEW[:-4]) | {"tiny": NEW[-4:]}
    found = result(Evaluate(trees, threshold=0.4), sites)
    assert_as_scikit_learn(own := found.classes["yes"], NEW.ill == "yes", trees.predict(NEW), 0.4)
    truth, scores = NEW.ill == "yes", trees.predict(NEW)
    wins = np.sign(scores[truth][:, None] - scores[~truth]) / 2
    delong = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1)) ** 0.5
    assert own.auc_high - own.auc == pytest.approx(1.96 * delong, rel=0.01)
    shown = {name: each["yes"] for name, each in found.by_site.items() if each["yes"]}
    assert len(shown) == 2
    for name, own in shown.items():
        assert_as_scikit_learn(own, sites[name].ill == "yes", trees.predict(sites[name]), 0.4)


def test_a_torch_model_of_three_classes_is_evaluated_and_left_as_it_was():
    x = torch.randn(240, 4, generator=torch.Generator().manual_seed(0))
    y, model = (x[:, :3] + x[:, 1:]).argmax(1), nn.Sequential(nn.Linear(4, 3), nn.Dropout())
    model[0].load_state_dict({"weight": torch.eye(3, 4), "bias": torch.zeros(3)})
    clients = {"a": (x[:100], y[:100]), "b": ClientData(test=TensorDataset(x[100:], y[100:]))}
    state = torch.get_rng_state()
    found = result(Evaluate(model), clients, privacy=SecureAggregation())
    scores = x[:, :3].double().softmax(1)
    assert found.auc == pytest.approx(metrics.roc_auc_score(y, scores, multi_class="ovr"), abs=1e-3)
    assert_as_scikit_learn(found.classes["class 2"], y == 2, scores[:, 2])
    assert (model.training, found.by_site, torch.equal(state, torch.get_rng_state())) == (
        True,
        {},
        True,
    )


@pytest.mark.parametrize(("outputs", "end"), [(1, nn.Sigmoid()), (2, nn.Softmax(1))])
def test_a_models_probabilities_are_not_taken_for_logits(outputs, end):
    x = torch.randn(90, 2, generator=torch.Generator().manual_seed(0))
    clients = {"a": (x, (x.sum(1) > 0).long())}
    logits = nn.Sequential(nn.Sigmoid(), nn.Linear(2, outputs), nn.Tanhshrink())
    given = nn.Sequential(logits, end, nn.Flatten(0))
    expected = given(x).reshape(90, -1)[:, -1].mean().item()
    for model in (logits, given):
        (figures,) = result(Evaluate(model), clients).classes.values()
        assert figures.predicted == pytest.approx(expected, abs=1e-3)


def test_an_export_and_a_column_of_its_probabilities_are_evaluated_alike(tmp_path):
    TABLE[["age", "ward", "dose", "ill"]].to_csv(path := tmp_path / "train.csv", index=False)
    data = {"source": str(path), "label": "ill", "clients": 2}
    federation(
        Experiment(data=data, model="linear", rounds=1, workers=0), run_dir=tmp_path / "r"
    ).run()
    predictor = Predictor(export(tmp_path / "r").path)
    scores = [each["yes"] for each in predictor.probabilities(NEW)]
    assert_as_scikit_learn(
        result(Evaluate(predictor), NEW).classes["yes"], NEW.ill == "yes", scores
    )
    column = result(Evaluate(scores="risk", label="ill", positive="yes"), NEW.assign(risk=scores))
    assert_as_scikit_learn(column.classes["class 1"], NEW.ill == "yes", scores)
    with pytest.raises(InvalidInput, match="none of the model's 2 classes"):
        result(Evaluate(predictor), NEW.assign(ill="perhaps"))
