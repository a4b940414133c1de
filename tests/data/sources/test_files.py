import gzip
import re
import struct

import h5py
import numpy as np
import pytest
import torch

from fedcore.data import ByColumn, load
from fedcore.errors import InvalidInput
from tests.data.samples import joined, save

IMAGES = np.random.default_rng(0).integers(200, size=(12, 5, 4), dtype=np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 3
SCALED = torch.tensor(IMAGES)[:, None] / 255


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def save_idx(folder, name="{split}-{role}-idx{rank}-ubyte", test="t10k", pack=bytes):
    for split, rows in (("train", slice(9)), (test, slice(9, None))):
        for role, array in (("images", IMAGES), ("labels", LABELS)):
            file = name.format(split=split, role=role, rank=array.ndim)
            save(folder / file, pack(idx(array[rows])))
    return folder


def assert_is_the_images(data):
    x, y = joined(data)
    assert torch.equal(x, SCALED)
    assert y.tolist() == LABELS.tolist()
    assert len(data.test) == 3


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"name": "{split}-{role}-idx{rank}-ubyte.gz", "pack": gzip.compress},
        {"name": "{split}-{role}-idx{rank}-ubyte.gz"},
        {"name": "{split}-{role}.idx{rank}-ubyte"},
        {"name": "MNIST/raw/{split}-{role}-idx{rank}-ubyte"},
        {"name": "{split}-{role}-idx{rank}-ubyte/{split}-{role}-idx{rank}-ubyte"},
        {"name": "emnist-digits-{split}-{role}-idx{rank}-ubyte", "test": "test"},
    ],
    ids=lambda case: re.sub(r" at 0x\w+", "", str(case)),
)
def test_idx_folders(form, tmp_path):
    assert_is_the_images(load(save_idx(tmp_path, **form), clients=1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no IDX file of train labels"),
        (idx(LABELS)[:-1], "header promises"),
        (idx(LABELS), "9 examples but 12 labels"),
        (b"<html>Not found", "not an IDX file"),
    ],
)
def test_broken_idx_folders(content, message, tmp_path):
    labels = save_idx(tmp_path) / "train-labels-idx1-ubyte"
    labels.unlink() if content is None else save(labels, content)
    with pytest.raises(InvalidInput, match=message):
        load(tmp_path)


def test_two_data_sets_are_not_mixed(tmp_path):
    save_idx(tmp_path / "MNIST" / "raw")
    save_idx(tmp_path / "FashionMNIST" / "raw")
    with pytest.raises(InvalidInput, match="several data sets"):
        load(tmp_path)
    with pytest.raises(InvalidInput, match="several data sets"):
        load([tmp_path / "MNIST", tmp_path / "FashionMNIST"])


def test_mnist(data_dir):
    data = load(data_dir / "mnist", clients=100)
    assert {len(client.train) for client in data.clients.values()} == {600}
    assert (data.examples, data.input_shape) == (70_000, (1, 28, 28))
    x, y = data.test.tensors
    assert y[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]
    assert x.mean() == pytest.approx(0.1325, abs=1e-4)


@pytest.mark.parametrize(
    "names",
    ["x_train y_train x_test y_test", "train_images train_labels test_images test_labels"],
)
def test_npz_with_its_own_test_set(names, tmp_path):
    arrays = [IMAGES[:9], np.eye(3)[LABELS[:9]], IMAGES[9:], LABELS[9:, None]]
    np.savez(tmp_path / "a.npz", **dict(zip(names.split(), arrays, strict=True)))
    assert_is_the_images(load(tmp_path / "a.npz", clients=1))


def test_npz_vectors_with_a_client_column(tmp_path):
    x = np.array([[1, 5], [3, 5], [np.nan, 5]])
    np.savez(tmp_path / "a.npz", X=x, kind=["a", "b", "a"], site=["p", "q", "q"])
    data = load(tmp_path / "a.npz", label="kind", partition=ByColumn("site"), test_fraction=0)
    assert data.label_counts == {"p": (1, 0), "q": (1, 1)}
    assert joined(data)[0].tolist() == [[-1, 0], [1, 0], [0, 0]]


def test_colour_images_get_their_channels_first(tmp_path):
    colour = np.stack([IMAGES, IMAGES // 2, IMAGES // 3], axis=-1)
    np.savez(tmp_path / "a.npz", colour, LABELS)
    x, _ = joined(load(tmp_path / "a.npz", clients=1, test_fraction=0))
    assert x.shape == (12, 3, 5, 4)
    assert torch.equal(x[:, :1], SCALED)


def test_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(InvalidInput, match="never unpickled"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("place", ["examples/{client}", "{client}/train"])
def test_hdf5_has_a_client_for_each_group(place, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for client, rows in (("f01", slice(5)), ("f02.b", slice(5, None))):
            group = file.create_group(place.format(client=client))
            group["pixels"], group["label"] = IMAGES[rows], LABELS[rows]
    data = load(tmp_path / "a.h5", test_fraction=0)
    assert {name: len(c.train) for name, c in data.clients.items()} == {"f01": 5, "f02.b": 7}
    assert torch.equal(joined(data)[0], SCALED)


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["north/data.csv", "south/data.csv"], ["north", "south"]),
        (["site.a.csv", "site.b.TSV"], ["a", "b"]),
        (["a.csv", "a.tsv"], ["a.csv", "a.tsv"]),
    ],
)
def test_files_name_their_clients(files, names, tmp_path):
    for file in [*files, "README.txt", "~$a.xlsx"]:
        save(tmp_path / file, "x,y\n1,a\n2,b\n")
    assert list(load(tmp_path, label="y", test_fraction=0).clients) == names


def test_paths_that_lead_nowhere(tmp_path):
    with pytest.raises(InvalidInput, match="holds no IDX files, tables"):
        load(tmp_path)
    with pytest.raises(InvalidInput, match="no file or folder"):
        load(tmp_path / "*.csv", label=1)
    path = save(tmp_path / "a.csv", "x,y\n1,a\n2,b\n")
    with pytest.raises(InvalidInput, match="listed twice"):
        load([path, tmp_path / "*.csv"], label="y")
