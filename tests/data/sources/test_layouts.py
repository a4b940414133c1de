"""The layouts in which federated data sets are published."""

import json
import os

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from fedcore.data import Preprocessing, load
from fedcore.errors import InvalidInput
from tests.data.samples import joined, noted, save


def sizes(data):
    """The training rows and the test rows of each client, and all test rows."""
    tests = {name: len(own) for name, own in data.client_tests.items()}
    clients = {name: (len(c.train), tests.get(name, 0)) for name, c in data.clients.items()}
    return clients, len(data.test or ())


def table(rows):
    return [["x", "y"], *([n / 4, "ab"[n % 2]] for n in range(rows))]


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{site}.csv",
        "{site}/{split}.csv",
        "{split}/{site}_{split}.csv",
        "{site}_{split}.csv",
        "{split}-{site}.tsv.gz",
        "{site}/{split}/rows.csv",
        "data/{split}ing_set/{site}.csv",
    ],
)
def test_test_files_are_held_out_and_belong_to_their_sites(pattern, tmp_path):
    rows = {
        ("north", "train"): 8,
        ("north", "test"): 3,
        ("south", "train"): 6,
        ("south", "test"): 2,
    }
    paths = [
        save(tmp_path / pattern.format(site=site, split=split), table(count))
        for (site, split), count in rows.items()
    ]
    for source in (tmp_path, paths):
        assert sizes(load(source, label="y")) == ({"north": (8, 3), "south": (6, 2)}, 5)


@pytest.mark.parametrize(
    ("files", "training", "tests", "note"),
    [
        ({"train": 8, "test": 3}, 8, 3, "Taken as the test set"),
        ({"train": 8, "val": 4}, 8, 4, "Taken as the test set"),
        ({"train": 8, "val": 4, "test": 3}, 8, 3, "validation data is not used"),
        ({"north": 8, "south": 6, "test": 3}, 14, 3, "Taken as the test set"),
        ({"north": 8, "south": 6, "north_test": 3}, 14, 3, "north_test"),
        ({"north": 8, "test_lab": 6}, 14, 0, "Read as training data: test_lab"),
    ],
)
def test_which_files_test(files, training, tests, note, tmp_path):
    for name, rows in files.items():
        save(tmp_path / f"{name}.csv", table(rows))
    data = load(tmp_path, label="y", test_fraction=0)
    assert (data.examples - len(data.test or ()), len(data.test or ())) == (training, tests)
    assert noted(data, note)


@pytest.mark.parametrize("pattern", ["{split}/{site}.csv", "{site}_{split}.csv"])
def test_a_sites_name_may_hold_such_a_word(pattern, tmp_path):
    for site in ("test_lab", "val-d-oise"):
        for split, rows in (("train", 6), ("test", 2)):
            save(tmp_path / pattern.format(site=site, split=split), table(rows))
    assert sizes(load(tmp_path, label="y")) == ({"test_lab": (6, 2), "val-d-oise": (6, 2)}, 4)


def test_a_competitions_test_file_has_no_label(tmp_path):
    save(tmp_path / "train.csv", [[*row, row[0]] for row in table(10)])
    save(tmp_path / "test.csv", [[row[0], row[0]] for row in table(4)])
    save(tmp_path / "sample_submission.csv", "id,y\n1,a\n")
    data = load(tmp_path, label="y", clients=1)
    assert (data.examples, len(data.test)) == (10, 2)
    assert noted(data, "lack of the label", "test.csv")


def test_tensorflow_federateds_pair_of_files(tmp_path):
    pixels = np.random.default_rng(0).random((2, 2, 4, 6, 6), dtype="f4")
    for number, split in enumerate(("train", "test")):
        with h5py.File(tmp_path / f"fed_emnist_{split}.h5", "w") as file:
            for writer, name in enumerate(("f0000_14", "f0001_41")):
                file[f"examples/{name}/pixels"] = pixels[number, writer, : 4 - 2 * number]
                labels = np.arange(4 - 2 * number, dtype="i4") * 7 + writer + 2 * number
                file[f"examples/{name}/label"] = labels
    data = load(tmp_path)
    assert sizes(data) == ({"f0000_14": (4, 2), "f0001_41": (4, 2)}, 4)
    assert data.labels[:3] == ("0", "1", "2")
    assert np.array_equal(data.client_tests["f0001_41"].tensors[0][:, 0], pixels[1, 1, :2])


def leaf(path, **users):
    records = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    counts = [len(y) for _, y in users.values()]
    content = {"users": list(users), "num_samples": counts, "user_data": records}
    return save(path, json.dumps(content, indent=1 if len(users) > 1 else None))


def test_leafs_folder_of_femnist(tmp_path):
    x = np.random.default_rng(0).random((5, 784)).round(3)
    rows, folder = x.tolist(), tmp_path / "data"
    leaf(folder / "all_data" / "all_data_0.json", f1=(rows, [0] * 5))
    leaf(folder / "train" / "all_data_0_keep_0_train_9.json", f1=(rows[:2], [40, 3]), idle=([], []))
    leaf(folder / "train" / "all_data_1_keep_0_train_9.json", f2=(rows[2:4], [61, 3]))
    leaf(folder / "test" / "all_data_0_keep_0_test_9.json", f2=(rows[4:], [7]))
    data = load(tmp_path)
    assert sizes(data) == ({"f1": (2, 0), "f2": (2, 1)}, 1)
    assert [data.labels[n] for n in joined(data)[1]] == ["40", "3", "61", "3", "7"]
    assert torch.equal(joined(data)[0], torch.tensor(x).float().reshape(5, 1, 28, 28))
    assert noted(data, "no examples", "idle")


def test_leafs_characters_and_tweets(tmp_path):
    plays = leaf(tmp_path / "a.json", LEAR=(["Ho", "o ", " ?", "?a"], [" ", "?", "a", "A"]))
    data = load(plays, clients=1, test_fraction=0)
    x, y = joined(data)
    assert ["".join(map(chr, row)) for row in x] == ["Ho", "o ", " ?", "?a"]
    assert [data.labels[number] for number in y] == [" ", "?", "a", "A"]

    moods = list(enumerate(["sad", "glad"] * 3))

    def tweets(user):
        return [
            ["1", "Mon", "NO_QUERY", user, f"so {mood} today {user[0]}{n}"] for n, mood in moods
        ]

    users = {user: (tweets(user), [n % 2 for n, _ in moods]) for user in ("ann", "bob")}
    data = load(leaf(tmp_path / "b.json", **users), test_fraction=0)
    assert data.preprocessing.input_names == ("x has glad", "x has sad", "x has so", "x has today")


@pytest.mark.parametrize(
    ("users", "message"),
    [
        ({"u": ([[1], [2]], [0])}, "user 'u' has 2 examples but 1 labels"),
        ({"u": ([[1], [2, 3]], [0, 1])}, "user 'u': each x must be"),
        ({"u": (["1.jpg"], [0])}, "names of images"),
        ({"u": (3, [0])}, "user 'u' is not in LEAF's layout"),
    ],
)
def test_broken_leaf_files(users, message, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        load(leaf(tmp_path / "a.json", **users))


def image(path, colour=(9, 99, 199), size=(4, 3), mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)
    return path


def images(root, *folders, count=2):
    for folder in folders:
        for number in range(count):
            image(root / folder / f"{number}.png")
    return root


def test_a_folder_for_each_class(tmp_path):
    image(tmp_path / "10" / "a.PNG", (255, 0, 51))
    image(tmp_path / "9" / "a.bmp", 102, mode="L")
    image(tmp_path / "preview.png")
    for clutter in ("classes.txt", "9/._a.png", "9/Thumbs.db", "__MACOSX/9/a.png"):
        save(tmp_path / clutter, "x")
    data = load(tmp_path, clients=1, test_fraction=0)
    x, y = joined(data)
    assert (data.labels, x.shape, y.tolist()) == (("9", "10"), (2, 3, 3, 4), [1, 0])
    assert torch.equal(x[:, :, 0, 0], torch.tensor([[255, 0, 51], [102] * 3]) / 255)
    assert noted(data, "Not read", "preview.png")


@pytest.mark.parametrize(
    ("folders", "labels", "expected"),
    [
        ("bus train", ("bus", "train"), None),
        ("A a NA", ("A", "NA", "a"), None),
        ("train/cat train/dog test/Cat", ("Cat", "dog"), 2),
        ("train/cat/images train/dog/images test/images", ("cat", "dog"), None),
        ("cat/p1 cat/p2 dog/p3", ("cat", "dog"), None),
        ("n/cat n/dog s/cat", ("cat", "dog"), ({"n": (4, 0), "s": (2, 0)}, 0)),
        ("n/train/a n/test/b s/train/b", ("a", "b"), ({"n": (2, 2), "s": (2, 0)}, 2)),
        ("train/n/a test/n/b train/s/b", ("a", "b"), ({"n": (2, 2), "s": (2, 0)}, 2)),
    ],
)
def test_folders_of_splits_and_sites(folders, labels, expected, tmp_path):
    data = load(images(tmp_path, *folders.split()), test_fraction=0)
    assert data.labels == labels
    assert (sizes(data) if isinstance(expected, tuple) else sizes(data)[1] or None) == expected


def test_a_patients_images_stay_together(tmp_path):
    images(tmp_path, *(f"{'ab'[n % 2]}/p{n}" for n in range(10)), count=3)
    data = load(tmp_path, group="folder", clients=4)
    assert sizes(data) == (dict.fromkeys(data.clients, (6, 0)), 6)


def test_images_get_one_size_and_stand_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image(tmp_path / "a" / "turned.jpg", size=(200, 400), exif=exif)
    image(tmp_path / "b" / "wide.png", size=(400, 200))
    assert load(tmp_path).input_shape == (3, 200, 400)
    image(tmp_path / "b" / "small.png")
    assert load(tmp_path).input_shape == (3, 64, 128)
    data = load(tmp_path, image_size=(5, 7), clients=1, test_fraction=0)
    stored = Preprocessing.from_json(data.preprocessing.to_json())
    assert torch.equal(stored.encode_file(tmp_path), joined(data)[0])
    assert stored.encode_file(image(tmp_path / "new.gif", 3, mode="L")).shape == (1, 3, 5, 7)
    site = load(images(tmp_path / "site", "b"), preprocessing=stored, clients=1, test_fraction=0)
    assert (joined(site)[0].shape, joined(site)[1].tolist()) == ((2, 3, 5, 7), [1, 1])


def test_sixteen_bits_are_not_clipped(tmp_path):
    image(tmp_path / "a" / "1.png", 1000, mode="I;16")
    image(tmp_path / "b" / "1.png", 4000, mode="I;16")
    assert joined(load(tmp_path, clients=1, test_fraction=0))[0][:, 0, 0, 0].tolist() == [0.25, 1]


def test_images_that_cannot_be_used(tmp_path):
    with pytest.raises(InvalidInput, match="in no class's folder"):
        load(images(tmp_path / "flat", "train", "test"))
    broken = save(images(tmp_path / "set", "a", "b") / "b" / "2.png", b"<html>")
    with pytest.raises(InvalidInput, match=r"2\.png cannot be read as an image"):
        load(broken.parents[1])
    with pytest.raises(InvalidInput, match="image_size is for a folder of images"):
        load(image_size=4)


def test_a_name_that_is_not_utf8_names_a_client(tmp_path):
    for name in (os.fsdecode(b"m\xfcnchen.csv"), "ulm.csv"):
        save(tmp_path / name, table(4))
    assert list(load(tmp_path, label="y").clients) == [r"m\xfcnchen", "ulm"]
