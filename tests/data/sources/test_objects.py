import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from fedcore.clients import ClientData
from fedcore.data import load
from fedcore.errors import InvalidInput
from tests.data.samples import HEADER, assert_same, joined, patients, save

X, Y = torch.arange(24.0).reshape(12, 2), torch.arange(12) % 2
COLUMNS = dict(zip(HEADER, map(list, zip(*patients(), strict=True)), strict=True))


def two_sites():
    return {
        "north": (X[:4], Y[:4]),
        "south": ClientData(train=(X[4:9], Y[4:9]), test=(X[9:], Y[9:])),
    }


@pytest.fixture
def from_csv(tmp_path):
    return load(save(tmp_path / "t.csv", [HEADER, *patients()]), label="outcome")


@pytest.mark.parametrize(
    "value",
    [
        (X.numpy(), Y.tolist()),
        TensorDataset(X, Y),
        Subset(TensorDataset(X, Y), range(12)),
        DataLoader(TensorDataset(X, Y), batch_size=5),
    ],
)
def test_a_functions_arrays_stay_as_they_are(value):
    x, y = joined(load(lambda: value, clients=1, test_fraction=0))
    assert torch.equal(x, X)
    assert torch.equal(y, Y)


def test_token_numbers_stay_integers():
    assert joined(load(lambda: (X.long(), Y)))[0].dtype == torch.int64


def test_a_function_by_name_with_clients_of_its_own():
    data = load(f"{__name__}:two_sites")
    assert {name: len(c.train) for name, c in data.clients.items()} == {"north": 4, "south": 5}
    assert torch.equal(data.client_tests["south"].tensors[0], X[9:])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{__name__}:three_sites", "neither a file nor a module:function"),
        (lambda: None, r"NoneType.*Return \(x, y\)"),
        (lambda: [([1], 0), ([1, 2], 1)], "examples of one size"),
        (lambda: (X / 0, Y), "row 1 holds NaN or infinity"),
        ((X, Y), "lambda: data"),
    ],
)
def test_what_is_no_data(source, message):
    with pytest.raises(InvalidInput, match=message):
        load(source)


def test_a_data_frame_is_a_table(from_csv):
    import pandas

    frame = pandas.DataFrame(COLUMNS).convert_dtypes().astype({"seen": "datetime64[ns]"})
    assert_same(load(lambda: frame, label="outcome"), from_csv)
    encode = from_csv.preprocessing.encode
    assert torch.equal(encode(frame), encode(patients()))


def test_a_huggingface_table(from_csv):
    import datasets

    assert_same(load(lambda: datasets.Dataset.from_dict(COLUMNS), label="outcome"), from_csv)


def test_a_saved_huggingface_set_keeps_its_splits_and_class_names(tmp_path):
    import datasets

    names = datasets.ClassLabel(names=["positive", "negative"])
    features = datasets.Features({"embedding": [datasets.Value("float32")], "label": names})
    splits = {
        split: datasets.Dataset.from_dict({"embedding": X[rows].tolist(), "label": y}, features)
        for split, rows, y in [
            ("train", slice(8), Y[:8].tolist()),
            ("validation", slice(8, 12), Y[8:].tolist()),
            ("test", slice(2), [-1, -1]),
        ]
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    data = load(f"hf:{tmp_path}", clients=1, normalize="none")
    x, y = joined(data)
    assert (data.labels, len(data.test)) == (("positive", "negative"), 4)
    assert torch.equal(x, X)
    assert torch.equal(y, Y)
