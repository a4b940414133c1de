"""Estimators against FedAvg written out with scikit-learn alone."""

import copy
import pickle

import numpy as np
import pandas
import pytest
import scipy.sparse
from sklearn import linear_model as linear
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import f1_score, log_loss
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.svm import LinearSVC

from fedcore import ClientData, Federation, LazyClients, data, errors, executors
from fedcore_adapters.sklearn import SklearnTask
from tests import small
from tests.adapters.http.rig import Rig

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

CLASSES = np.array(["ash", "elm", "oak"])
SIZES = (30, 75, 45)
STEPS = {"max_iter": 2, "tol": None, "shuffle": False, "learning_rate": "constant", "eta0": 0.02}
LAYERS = {"hidden_layer_sizes": (6, 5), "max_iter": 2, "batch_size": 15, "random_state": 0}


def labelled(size):
    y = np.arange(size) % 3
    return np.random.default_rng(size).normal(size=(size, 4)) + 2 * np.eye(3, 4)[y], CLASSES[y]


def measured(size):
    x = labelled(size)[0]
    return x, np.exp(x @ [0.3, -0.2, 0.1, 0])


def without(label, x, y):
    return x[y != label], y[y != label]


def federation(model, clients, task=None, **settings):
    usual = {"rounds": 3, "strict": True, "executor": executors.InProcess()}
    return Federation(task=task or SklearnTask(), model=model, clients=clients, **usual | settings)


def arrays(model):
    if hasattr(model, "coefs_"):
        return [*model.coefs_, *model.intercepts_]
    return [model.coef_, model.intercept_]


def by_hand(start, clients, fit, rounds=3):
    model, sizes = copy.deepcopy(start), [len(y) for _, y in clients]
    for _ in range(rounds):
        trained = [arrays(fit(copy.deepcopy(model), x, y)) for x, y in clients]
        mean = [np.average(each, 0, sizes) for each in zip(*trained, strict=True)]
        if hasattr(model, "coefs_"):
            model.coefs_, model.intercepts_ = mean[: len(mean) // 2], mean[len(mean) // 2 :]
        else:
            model.coef_, model.intercept_ = mean
    return model


def warm(model, x, y):
    return model.set_params(warm_start=True).fit(x, y)


def at_zero(estimator, x, y):
    model = clone(estimator).fit(x, y)
    model.coef_, model.intercept_ = 0 * model.coef_, 0 * model.intercept_
    if hasattr(model, "scale_"):
        model.scale_ = 1.0
    return model


def assert_close(found, expected, tolerance=1e-7):
    for ours, theirs in zip(arrays(found), arrays(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    ("estimator", "rows"),
    [
        (linear.LogisticRegression(max_iter=3), labelled),
        (linear.LogisticRegression(max_iter=3, fit_intercept=False), labelled),
        (linear.SGDClassifier(**STEPS), labelled),
        (linear.Perceptron(random_state=0), labelled),
        (linear.SGDRegressor(**STEPS), measured),
        (linear.ElasticNet(0.01, max_iter=1), measured),
        (linear.GammaRegressor(max_iter=2), measured),
        (linear.HuberRegressor(max_iter=3), measured),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_linear_model_gives_fedavg_by_hand(estimator, rows):
    clients = [rows(size) for size in SIZES]
    found, x = federation(estimator, clients).run().model, rows(9)[0]
    expected = by_hand(at_zero(estimator, *clients[0]), clients, warm)
    assert_close(found, expected)
    assert (type(found), found.get_params()) == (type(estimator), estimator.get_params())
    assert pickle.loads(pickle.dumps(found)).predict(x) == pytest.approx(expected.predict(x))
    assert not hasattr(estimator, "coef_")


def test_one_client_and_one_round_is_the_estimators_own_fit():
    for estimator, rows in [
        (linear.LogisticRegression(), labelled),
        (linear.SGDRegressor(average=True, random_state=0), measured),
        (linear.Ridge(), measured),
        (LinearSVC(random_state=0), labelled),
        (MLPClassifier(**LAYERS | {"max_iter": 40}, shuffle=False, tol=0.02), labelled),
        (MLPRegressor(**LAYERS, solver="lbfgs"), measured),
    ]:
        found = federation(estimator, [rows(60)], rounds=1).run().model
        assert_close(found, clone(estimator).fit(*rows(60)))


@pytest.mark.parametrize("kind", [MLPClassifier, linear.SGDClassifier])
def test_clients_that_lack_classes_train_as_partial_fit_does(kind):
    clients = [
        without("ash", *labelled(30)),
        labelled(75),
        without("elm", *without("oak", *labelled(45))),
    ]
    if kind is MLPClassifier:
        estimator = kind(**LAYERS, solver="sgd", momentum=0, learning_rate_init=0.1, shuffle=False)
        start = clone(estimator).partial_fit(*labelled(15), classes=CLASSES)
    else:
        start = at_zero(estimator := kind(**STEPS, alpha=0), *labelled(9))

    def epochs(model, x, y):
        vars(model).pop("_optimizer", None)
        return model.partial_fit(x, y).partial_fit(x, y)

    found = federation(start if kind is MLPClassifier else estimator, clients).run().model
    assert_close(found, by_hand(start, clients, epochs))
    assert found.classes_.tolist() == CLASSES.tolist()


@pytest.mark.parametrize("weights", [None, "balanced"])
def test_a_solver_leaves_alone_the_class_that_a_client_lacks(weights):
    estimator = linear.LogisticRegression(class_weight=weights)
    start = clone(estimator).fit(*labelled(30))
    alone = federation(start, [without("elm", *labelled(75))], rounds=1).run().model
    assert np.array_equal(alone.coef_[1], start.coef_[1])
    assert not np.allclose(alone.coef_[0], start.coef_[0])
    clients = [without("oak", *labelled(75)), labelled(60), labelled(90)]
    pooled = clone(estimator).fit(*map(np.concatenate, zip(*clients, strict=True)))
    found = federation(estimator, clients, rounds=5).run().model
    assert found.score(*labelled(600)) > pooled.score(*labelled(600)) - 0.03


def test_what_an_estimator_cannot_do_is_reported():
    ridge = federation(linear.Ridge(), [measured(9)], strict=False).run()
    assert small.codes(ridge) == ["no-warm-start"]
    two = without("oak", *labelled(30))
    result = federation(
        linear.LogisticRegression(), [two, without("elm", *two)], strict=False
    ).run()
    assert "one-class" in small.codes(result)


@pytest.mark.parametrize("estimator", [linear.SGDClassifier(max_iter=2), MLPClassifier(max_iter=2)])
def test_a_resumed_run_has_the_same_bytes(estimator, tmp_path):
    clients = [without("ash", *labelled(30)), labelled(75)]
    federation(estimator, clients, rounds=1, run_dir=tmp_path).run()
    resumed = federation(estimator, clients, run_dir=tmp_path).run()
    assert resumed.weights_sha256 == federation(estimator, clients).run().weights_sha256
    other = federation(clone(estimator).set_params(alpha=1), clients, rounds=4, run_dir=tmp_path)
    with pytest.raises(errors.WarningAsError, match="architecture"):
        other.run()
    renamed = [(x, np.char.upper(y)) for x, y in clients]
    with pytest.raises(errors.FedcoreError, match="frozen"):
        federation(estimator, renamed, rounds=5, run_dir=tmp_path).run()


def test_real_sites_give_the_simulations_bytes_and_must_agree_on_the_classes():
    clients = {"east": frame(*without("ash", *labelled(30))), "north": frame(*labelled(75))}
    task = SklearnTask(classes=CLASSES, features=[*"abcd"])
    own = {"task": task, "model": MLPClassifier(max_iter=2)}
    with Rig() as rig:
        url = rig.serve(coordinator := rig.coordinator())
        running = rig.start(coordinator, clients, seed=0, strict=True, **own)
        other = own | {"task": SklearnTask(classes=["ash", "elm", "fir"], features=[*"abcd"])}
        with pytest.raises(errors.FedcoreError, match="frozen tensors"):
            rig.join(url, "east", data=clients["east"], **other).result()
        for name, rows in clients.items():
            rig.join(url, name, data=rows, **own)
        result = running.result()
    assert result.weights_sha256 == federation(own["model"], clients).run().weights_sha256
    assert result.model.feature_names_in_.tolist() == [*"abcd"]


def test_the_returned_mlp_goes_on_learning():
    found = federation(MLPClassifier(**LAYERS), [labelled(30)]).run().model
    before = found.coefs_[0].copy()
    assert abs(found.partial_fit(*labelled(30)).coefs_[0] - before).max() > 1e-4


def test_metrics_are_scikit_learns():
    clients = [
        ClientData(labelled(30), val=labelled(9)),
        ClientData(labelled(45), val=labelled(33)),
    ]
    task, (x, y) = SklearnTask(scoring="f1_macro"), labelled(60)
    result = federation(linear.LogisticRegression(), clients, task, test_data=(x, y)).run()
    model = result.model
    assert result.metrics["test"] == pytest.approx(
        {
            "accuracy": model.score(x, y),
            "loss": log_loss(y, model.predict_proba(x)),
            "f1_macro": f1_score(y, model.predict(x), average="macro"),
        }
    )
    pooled = map(np.concatenate, zip(labelled(9), labelled(33), strict=True))
    assert result.metrics["val"]["accuracy"] == pytest.approx(model.score(*pooled))


def frame(x, y):
    return pandas.DataFrame(x, columns=[*"abcd"]), pandas.Series(y)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: [x.tolist(), y.tolist()],
        lambda x, y: (scipy.sparse.coo_matrix(x), y[:, None]),
        lambda x, y: (x, y, np.ones(len(y))),
        lambda x, y: (frame(x, y)[0][[*("abcd" if len(y) == 30 else "dbca")]], y.astype(object)),
        frame,
    ],
)
def test_data_as_people_have_it(form):
    estimator, clients = linear.LogisticRegression(max_iter=3), [labelled(n) for n in SIZES]
    clients[1] = without("ash", *clients[1])
    found = federation(estimator, [form(*each) for each in clients]).run().model
    assert_close(found, federation(estimator, clients).run().model)


def test_config_sets_parameters_and_lazy_clients_need_the_shape():
    clients, task = [labelled(size) for size in SIZES], SklearnTask(classes=CLASSES, features=4)
    lazy = LazyClients(3, clients.__getitem__)
    found = federation(linear.LogisticRegression, lazy, task, config={"C": 0.01}).run().model
    assert_close(found, federation(linear.LogisticRegression(C=0.01), clients).run().model)


def test_a_pipeline_with_fitted_steps_comes_back_whole(tmp_path):
    clients, scaler = (
        [frame(*labelled(n)) for n in SIZES],
        StandardScaler().fit(frame(*labelled(9))[0]),
    )
    estimator = linear.LogisticRegression(max_iter=3)
    found = federation(make_pipeline(scaler, estimator), clients, run_dir=tmp_path).run().model
    expected = federation(estimator, [(scaler.transform(x), y) for x, y in clients]).run().model
    x = clients[0][0]
    np.testing.assert_allclose(found.predict_proba(x), expected.predict_proba(scaler.transform(x)))
    other = make_pipeline(StandardScaler().fit(x), estimator)
    with pytest.raises(errors.FedcoreError, match="frozen"):
        federation(other, clients, rounds=4, run_dir=tmp_path).run()


def test_features_names_the_columns_before_a_step_that_widens_them():
    x = pandas.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    y = x.a * x.b
    model = make_pipeline(PolynomialFeatures().fit(x), linear.LinearRegression())
    clients = LazyClients(1, lambda client: (x, y))
    task = SklearnTask(features=["a", "b"])
    fitted = Federation(task, model, clients, 1, executor=executors.InProcess()).run().model
    assert np.allclose(fitted.predict(x), y)


def test_data_sets_and_several_targets():
    digits = data.load(clients=2)
    estimator = linear.LogisticRegression(max_iter=10)
    result = federation(estimator, digits.clients, test_data=digits.test, rounds=2).run()
    assert result.metrics["test"]["accuracy"] > 0.9
    x = labelled(30)[0]
    for estimator, y in ((linear.Ridge(), x[:, :2]), (MLPClassifier(**LAYERS), x[:, :3] > 1)):
        found = federation(estimator, [(x, y)], rounds=1).run().model
        assert found.predict(x).shape == y.shape


FITTED = linear.Ridge().fit(frame(*labelled(9))[0], np.arange(9.0))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": RandomForestClassifier()}, "RandomForestClassifier is neither"),
        ({"model": linear.LogisticRegressionCV()}, "Federate LogisticRegression,"),
        (
            {"model": make_pipeline(StandardScaler(), linear.Perceptron())},
            "'standardscaler' is not",
        ),
        ({"clients": ["north", "south"]}, r"SklearnTask\(classes=\[...\], features="),
        ({"clients": [labelled(9)[0]]}, r"Give each client \(X, y\)"),
        ({"clients": [(labelled(9)[0], CLASSES)]}, "X has 9 rows"),
        ({"clients": [(np.full((3, 2), np.nan), CLASSES)]}, "contains NaN. Encode"),
        ({"clients": [measured(9)]}, "use a regressor"),
        ({"clients": [labelled(9), (labelled(9)[0], np.arange(9))]}, "labels of one type"),
        ({"clients": [labelled(9), (labelled(9)[0][:, :3], labelled(9)[1])]}, "has 3 features"),
        ({"task": SklearnTask(classes=["ash", "elm"])}, "the label 'oak'"),
        ({"task": SklearnTask(features=[*"abce"]), "clients": [frame(*labelled(9))]}, "column 'd'"),
        ({"task": SklearnTask(classes=CLASSES), "model": FITTED}, "Ridge has no classes"),
        ({"task": SklearnTask(features=5), "model": FITTED}, "features= cannot change"),
        ({"task": SklearnTask(features=[*"abce"]), "model": FITTED}, "features= cannot change"),
        ({"config": {"max_itr": 1}}, "Did you mean 'max_iter'"),
        ({"config": {"fit_intercept": False}}, "cannot change"),
    ],
)
def test_a_mistake_is_named(settings, words):
    usual = {"model": linear.LogisticRegression(), "clients": [labelled(9)]}
    with pytest.raises(errors.FedcoreError, match=words):
        federation(**usual | settings).run()
