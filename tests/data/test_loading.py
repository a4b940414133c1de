import subprocess
import sys

import numpy as np
import pytest
import torch

from fedcore.data import ByColumn, Dirichlet, load
from fedcore.errors import InvalidInput
from tests.data.samples import HEADER, as_csv, assert_same, joined, noted, patients, save


@pytest.fixture
def table(tmp_path):
    return save(tmp_path / "t.csv", [HEADER, *patients(60)])


def with_labels(tmp_path, labels, **settings):
    rows = [["x", "y"], *([n % 7, label] for n, label in enumerate(labels))]
    return load(save(tmp_path / "t.csv", rows), label="y", **settings)


def test_the_embedded_digits():
    data = load()
    x, y = joined(data)
    assert (data.examples, len(data.clients), len(data.test)) == (1797, 10, 359)
    assert (data.input_shape, data.outputs, data.classification) == ((1, 8, 8), 10, True)
    assert (x.dtype, x.min(), x.max()) == (torch.float32, 0, 1)
    assert y.bincount().tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert noted(data, "Alpaydin")


def test_clients_own_their_memory_and_their_counts_are_true():
    data = load(clients=5, partition=Dirichlet(0.1))
    for name, client in data.clients.items():
        x, y = client.train.tensors
        assert x.untyped_storage().nbytes() == x.numel() * 4
        assert tuple(y.bincount(minlength=10).tolist()) == data.label_counts[name]


def test_inputs_match_a_computation_by_hand(tmp_path):
    train = save(tmp_path / "a.csv", "x,c,y\n1,red,no\n3,blue,yes\n?,red,no\n")
    test = save(tmp_path / "b.csv", "Y,C,X\nyes,green,100\n")
    data = load(train, label="y", test=test, clients=1)
    x, y = joined(data)
    assert data.preprocessing.input_names == ("x", "x is missing", "c = blue", "c = red")
    assert x.tolist() == [[-1, 0, 0, 1], [1, 0, 1, 0], [0, 1, 0, 1], [98, 0, 0, 0]]
    assert [data.labels[number] for number in y] == ["no", "yes", "no", "yes"]


def test_every_row_is_used_once_and_the_seed_picks_the_test_rows(table):
    def costs(dataset):
        return dataset.tensors[0][:, 0].tolist()

    settings = {"label": "outcome", "normalize": "none", "ignore": ["age", 3, "city", "seen"]}
    first, second = (load(table, seed=seed, **settings) for seed in (0, 1))
    assert sorted(joined(first)[0][:, 0]) == pytest.approx(sorted(row[3] for row in patients(60)))
    assert len(first.test) == len(second.test) == 12
    assert costs(first.test) != costs(second.test)


def test_sites_may_save_their_files_differently(tmp_path):
    north, south, west = (patients(seed=seed) for seed in range(3))
    for name, rows in {"north": north, "south": south, "west": west}.items():
        save(tmp_path / "clean" / f"{name}.csv", [HEADER, *rows])
    other = [[name.upper() for name in [*HEADER, "bed"]], *([*row, row[1]] for row in south)]
    paths = [
        save(tmp_path / "west.data", west),
        save(tmp_path / "south.tsv", as_csv([row[::-1] for row in other], delimiter="\t")),
        save(tmp_path / "north.csv", [HEADER, *north]),
    ]
    data = load(paths, label="outcome")
    assert list(data.clients) == list(data.client_tests) == ["north", "south", "west"]
    assert_same(data, load(tmp_path / "clean", label=7))
    assert noted(data, "too few of the files", "'BED'")
    assert len(load(paths, label=7, clients=5).clients) == 5


def test_sites_may_lack_a_class_a_category_or_a_column(tmp_path):
    save(tmp_path / "a.csv", "x,c,y\n1,red,cat\n2,blue,dog\n")
    save(tmp_path / "b.csv", "x,c,y\n3,red,dog\n4,red,dog\n")
    save(tmp_path / "c.csv", "x,y\n5,ant\n")
    data = load(tmp_path, label="y", test_fraction=0)
    assert data.label_counts == {"a": (0, 1, 1), "b": (0, 0, 2), "c": (1, 0, 0)}
    assert joined(data)[0][:, 1:].tolist() == [[0, 1], [1, 0], [0, 1], [0, 1], [0, 0]]
    assert noted(data, "c.csv lacks 'c'")
    assert data.test is None


def test_a_column_can_name_the_clients(table):
    data = load(table, label="outcome", partition=ByColumn("City"))
    assert list(data.clients) == ["Long Beach, CA", "São Paulo", "Zürich"]
    assert not any("city" in name for name in data.preprocessing.input_names)
    for name, client in data.clients.items():
        rows = sum(row[4] == name for row in patients(60))
        assert len(client.train) + len(data.client_tests[name]) == rows


def test_a_site_of_one_row_keeps_it_for_training(table):
    data = load(table, label="outcome", partition=ByColumn("patient_id"))
    assert (len(data.clients), data.test) == (60, None)


def test_kinds_of_column(tmp_path):
    header = ["PassengerId", "store_id", "code", "children", "remark", "empty", "zip", "y"]
    rows = [
        [9 * n, n % 2, f"c{n}", ["0", "1", "3+"][n % 3], f"It was good, {n}", "", n % 2, n % 2]
        for n in range(30)
    ]
    data = load(save(tmp_path / "t.csv", [header, *rows]), label="y", categorical=["zip"])
    assert set(data.preprocessing.input_names) == {
        *("store_id = 0", "store_id = 1", "zip = 0", "zip = 1"),
        *("children = 0", "children = 1", "children = 3+"),
        *("remark has it", "remark has was", "remark has good"),
    }
    assert noted(data, "identifiers", "'PassengerId' and 'code'")
    assert noted(data, "never vary", "'empty'")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([10, "2.0", -1, 2] * 5, ("-1", "2", "10")),
        (["+", "-", "None"] * 5, ("+", "-", "None")),
        (list(range(26)) * 5, tuple(map(str, range(26)))),
        ([0.5, 1.5, 2.5] * 5, ()),
        (list(range(100, 400, 25)), ()),
    ],
)
def test_classes_or_a_quantity(labels, classes, tmp_path):
    assert with_labels(tmp_path, labels).labels == classes


def test_the_user_may_decide_the_task_and_merge_classes(tmp_path):
    labels = [0, 1, 2, 2] * 5
    regression = with_labels(tmp_path, labels, task="regression", test_fraction=0)
    y = joined(regression)[1]
    assert (y.shape, y.dtype, regression.outputs) == ((20, 1), torch.float32, 1)
    assert (y.mean(), y.std(correction=0)) == pytest.approx((0, 1), abs=1e-6)
    merged = with_labels(tmp_path, labels, classes={"well": [0], "ill": ["1", 2.0]})
    assert (merged.labels, joined(merged)[1].bincount().tolist()) == (("well", "ill"), [5, 15])
    with pytest.raises(InvalidInput, match="line 4, column 'y': '2' is in none of the classes"):
        with_labels(tmp_path, labels, classes={"well": [0], "ill": [1]})


def test_rows_with_no_label_are_counted_aloud(tmp_path):
    data = with_labels(tmp_path, ["a", "", "b", "NA", "a", "b"])
    assert data.examples == 4
    assert noted(data, "left out 2 rows with no label (line 3 and 5)")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": None}, "--label.*'patient_id', 'age'"),
        ({"label": 0}, "from 1 to 7"),
        ({"label": "patient_id"}, "60 different texts in 60 rows"),
        ({"clients": 49}, "more clients"),
        ({"clients": 0}, "at least 1"),
        ({"clients": 2, "partition": ByColumn("city")}, "the partition gives 3"),
        ({"partition": ByColumn("dose")}, "line 5.*names no client"),
        ({"partition": "iid"}, "not a partitioner"),
        ({"ignore": ["citty"]}, "Did you mean 'city'"),
        ({"task": "regression"}, "line 2.*not a number"),
        ({"test_fraction": 1}, "below 1"),
        ({"normalize": "z"}, "zscore"),
    ],
)
def test_bad_settings(settings, message, table):
    with pytest.raises(InvalidInput, match=message):
        load(table, **{"label": "outcome"} | settings)


def test_the_four_hospitals_from_their_raw_files(data_dir):
    paths = sorted((data_dir / "heart-disease").iterdir())
    data = load(paths, label="14", test_fraction=0, normalize="none")
    assert list(data.clients) == ["cleveland", "hungarian", "switzerland", "va"]
    raw = np.vstack([np.genfromtxt(p, delimiter=",") for p in paths if p.suffix == ".data"])
    x, y = joined(data)
    assert y.tolist() == raw[:, 13].tolist()
    for number, column in enumerate(raw[:, :13].T, start=1):
        filled = np.nan_to_num(column, nan=np.nanmean(column))
        assert np.allclose(x[:, data.preprocessing.input_names.index(str(number))], filled)


def test_real_text_loses_no_rows(data_dir):
    reviews = load(data_dir / "sentiment-sentences", label=2)
    assert (reviews.examples, len(reviews.clients)) == (3000, 3)
    questions = load(data_dir / "banking77" / "train.csv", label="category")
    assert (questions.examples, questions.outputs) == (10_003, 77)


def test_a_plain_table_needs_no_optional_package(table):
    optional = ["pandas", "PIL", "h5py", "datasets", "python_calamine", "transformers"]
    code = f"""
import sys
class Absent:
    def find_spec(name, path, target=None):
        if name in {optional}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
import fedcore.data
print(fedcore.data.load({str(table)!r}, label=7).examples)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "60\n", done.stderr
