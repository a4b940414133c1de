"""Settings and data in the types that NumPy and pandas hand out."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from fedcore import ClientData, data, errors, events, samplers
from fedcore.compression import Quantize
from fedcore.harness import Sweep
from fedcore.privacy import ExampleDP
from fedcore.training import LocalSGD
from tests.small import codes, federation, rows, same, sgd

X, Y = (tensor.numpy() for tensor in rows(12).tensors)


def train(model, loader):
    return sgd(model, loader, 0.1)


def test_their_numbers_and_series_are_settings_like_pythons(tmp_path):
    def weights(whole, by_key, folder):
        parent = federation(
            task=LocalSGD(batch_size=whole(4), class_weights=by_key({1: 5.0, 0: 1.0})),
            clients=[ClientData(rows(8, seed), rows(4)) for seed in range(3)],
            test_clients=[whole(1)],
            cohort=2,
            sampler=samplers.Weighted(by_key({2: 9.0, 0: 1.0, 1: 3.0})),
            compression=Quantize(whole(4)),
            run_dir=tmp_path / folder,
        )
        parent.run()
        return parent.fork(1, without=[whole(0)]).run().weights

    assert same(weights(np.int64, pd.Series, "theirs"), weights(int, dict, "ours"))


@pytest.mark.parametrize("task", [LocalSGD(), LocalSGD(fast=True), train])
def test_a_pair_may_hold_a_series_or_a_reversed_view_but_no_frame_or_text(task):
    def weights(x, y):
        return federation(task=task, clients=[(x, y)] * 2, rounds=1, test_data=None).run().weights

    labels = pd.Series(Y, index=range(99, 87, -1), dtype="category")
    assert same(weights(X[::-1].copy()[::-1], labels), weights(X, Y))
    with pytest.raises(errors.FedcoreError, match="cannot read a DataFrame"):
        weights(pd.DataFrame(X), Y)
    with pytest.raises(errors.FedcoreError, match="Number the classes from 0"):
        weights(X, Y.astype(str))


def takes_data(model, data):
    return pd.Series({"loss": train(model, [rows(4).tensors])})


def takes_loader(model, loader):
    return takes_data(model, None)


@pytest.mark.parametrize(
    ("trainer", "given"),
    [
        (takes_data, (X.tolist(), Y.tolist())),
        (takes_data, (["text"] * 12, Y)),
        (takes_data, {"text": ["text"] * 12, "label": Y.tolist()}),
        (takes_data, tuple(torch.utils.data.DataLoader(rows(12), 6))),
        (takes_loader, torch.as_tensor(X).split(4)),
        (takes_loader, (X, X, Y)),
        (takes_loader, ClientData((X, Y), batch_size=np.int64(5))),
        (takes_data, {"site": "north", "mean": X.mean(0), "x": X, "y": Y}),
        (takes_data, ({"a": X, "b": X}, Y)),
        (takes_data, [X.tolist(), Y.tolist()]),
        (takes_data, [X, X[:3], Y, Y[:3]]),
        (takes_data, tuple(zip(*rows(12), strict=True))),
    ],
)
def test_columns_and_batches_weigh_as_much_as_their_rows(trainer, given):
    result = federation(task=trainer, clients=[given], rounds=1, test_data=None).run()
    assert result.store.last(events.UpdateAccepted).examples == 12
    assert list(result.metrics["train"]) == ["loss"]


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        (((X, Y), (X, Y)), "Say what each is for"),
        ({"x": X, "y": Y}, "cannot take rows from this dict"),
        ((X.tolist(), Y.tolist()), "cannot take rows from this tuple"),
        (pd.DataFrame(X), "cannot take rows from this DataFrame"),
    ],
)
def test_data_that_would_be_misread_is_refused(given, fix):
    with pytest.raises(errors.FedcoreError, match=fix):
        federation(task=LocalSGD(), clients=[given], rounds=1).run()


@pytest.mark.parametrize("given", [("x.npy", "y.npy"), {"a": rows(12), "b": rows(12)}])
def test_the_number_of_a_few_parts_is_not_taken_for_rows(given):
    with pytest.raises(errors.AllClientsFailed, match="does not tell how many rows"):
        federation(takes_data, clients=[given], rounds=1).run()


def test_load_says_what_it_does_with_a_frame():
    frame = pd.DataFrame({"grade": pd.Categorical([1, 2, 3] * 4), "age": X[:, 0], "y": Y})
    with pytest.raises(errors.InvalidInput, match="lambda: data"):
        data.load(frame, label="y")
    loaded = data.load(lambda: pd.concat([frame, frame.age], axis=1), label="y", clients=1)
    assert sorted(loaded.preprocessing.input_names) == ["age", "age #2", "grade"]
    assert any("'grade' has the dtype category" in note for note in loaded.notes)


def test_a_row_of_a_frame_is_matched_by_name_and_a_test_file_is_not_trained_on_unsaid(tmp_path):
    frame = pd.DataFrame({"a": X[:, 2], "b": X[:, 3], "y": Y})
    frame.to_csv(path := tmp_path / "north.csv", index=False)
    with pytest.warns(errors.FedcoreWarning, match="north.csv is both trained on and tested on"):
        encode = data.load(path, test=path, label="y", clients=1).preprocessing.encode
    assert torch.allclose(encode(frame[["b", "a"]].iloc[0]), encode(frame[:1]))
    with pytest.raises(errors.InvalidInput, match="encode_file"):
        encode(path)


def test_a_sweep_takes_ranges_and_arrays():
    sweep = Sweep(seeds=range(2), grid={"task.lr": np.logspace(-1, 0, 2)})
    assert repr(sweep) == repr(Sweep(seeds=[0, 1], grid={"task.lr": [0.1, 1.0]}))


@pytest.mark.parametrize("form", [pd.DataFrame, scipy.sparse.csr_array, lambda x: {"x": x}])
def test_a_resumed_run_notices_other_values_in_a_table(form, tmp_path):
    def resumed(x):
        return federation(takes_data, clients=[form(x)], rounds=1, run_dir=tmp_path).run()

    assert [codes(resumed(x)) for x in (X, X.copy(), 2 * X)] == [[], [], ["run-differs"]]


def test_a_mask_for_row_numbers_and_a_bare_median_for_a_rule_are_refused():
    masked = torch.utils.data.Subset(rows(12), Y == 1)
    with pytest.raises(errors.FedcoreError, match="not a mask"):
        federation(task=LocalSGD(), clients=[masked]).run()
    with pytest.raises(errors.InvalidInput, match="lambda values, weights"):
        federation(merge={"loss": np.median}).run()


@pytest.mark.parametrize(
    "settings",
    [
        {"task": LocalSGD(torch.nn.functional.mse_loss)},
        {"task": LocalSGD(torch.nn.functional.mse_loss, collate=torch.utils.data.default_collate)},
        {
            "task": LocalSGD(torch.nn.functional.mse_loss),
            "privacy": ExampleDP(noise_multiplier=1.0, delta=1e-3, clip=1.0, key=b"k" * 32),
        },
    ],
)
def test_a_tuple_of_arrays_is_the_data_set_of_its_rows(settings):
    model, dataset = torch.nn.Linear(4, 4), torch.utils.data.TensorDataset

    def weights(given):
        return federation(model=model, clients=[given], test_data=None, **settings).run().weights

    assert same(weights((X, -X)), weights(dataset(torch.tensor(X), torch.tensor(-X))))


def test_load_does_not_mix_up_columns_or_cases_unsaid():
    frame = pd.DataFrame({"a": X[:, 2], "b": X[:, 3]})
    with pytest.raises(errors.InvalidInput, match="Give them one order"):
        data.load(lambda: {"north": (frame, Y), "south": (frame[["b", "a"]], Y)})
    frame = frame.assign(gene=["AA", "Aa", "b"] * 4, y=Y)
    options, names = data.TableOptions(missing=np.array([-9])), np.array(["no", "yes"])
    classes = {names[0]: [0], names[1]: [1]}
    loaded = data.load(lambda: frame, label="y", clients=1, table=options, classes=classes)
    assert "In 'gene', taken as one value each: AA/Aa." in loaded.notes
    assert data.Preprocessing.from_json(loaded.preprocessing.to_json()).labels == ("no", "yes")


def test_a_result_says_what_to_pickle_in_its_place():
    with pytest.raises(TypeError, match=r"Keep result\.model"):
        pickle.dumps(federation(rounds=1).run())
