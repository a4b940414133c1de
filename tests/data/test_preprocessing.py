import numpy as np
import pytest
import torch

from fedcore.data import Preprocessing, load
from fedcore.errors import InvalidInput, NewerFormat
from tests.data.samples import HEADER, as_csv, assert_same, joined, patients, save

ROWS = patients()
IN_ORDER = {"clients": 1, "test_fraction": 0}


def stored(data):
    return Preprocessing.from_json(data.preprocessing.to_json())


@pytest.fixture
def data(tmp_path):
    return load(save(tmp_path / "t.csv", [HEADER, *ROWS]), label="outcome", **IN_ORDER)


@pytest.mark.parametrize("normalize", ["zscore", "minmax", "cdf", "none"])
def test_new_rows_are_encoded_as_the_training_rows_were(normalize, tmp_path):
    path = save(tmp_path / "t.csv", [HEADER, *ROWS])
    data = load(path, label="outcome", normalize=normalize, **IN_ORDER)
    x, encode = joined(data)[0], stored(data).encode
    records = [{HEADER[i].title(): row[i] for i in (5, 4, 3, 2, 1)} for row in ROWS]
    for rows in (records, ROWS, [row[:-1] for row in ROWS]):
        assert torch.equal(encode(rows), x)
        assert torch.equal(encode(rows[3]), x[3:4])


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("header", [[HEADER], []])
@pytest.mark.parametrize("width", [6, 7])
@pytest.mark.parametrize("trained_on", [[HEADER], []])
def test_a_new_file_may_lack_the_label_and_the_header(count, header, width, trained_on, tmp_path):
    data = load(save(tmp_path / "t.csv", [*trained_on, *ROWS]), label=7, **IN_ORDER)
    text = as_csv([row[:width] for row in [*header, *ROWS[:count]]], delimiter="\t")
    encoded = stored(data).encode_file(save(tmp_path / "new.tsv", text))
    assert torch.equal(encoded, joined(data)[0][:count])


def test_outputs_become_labels_in_the_users_terms(data, tmp_path):
    scores = torch.nn.functional.one_hot(joined(data)[1]).bfloat16()
    assert stored(data).decode(scores) == [row[-1] for row in ROWS]
    costs = load(tmp_path / "t.csv", label="cost", **IN_ORDER)
    assert stored(costs).decode(joined(costs)[1]) == pytest.approx([r[3] for r in ROWS], abs=0.1)


def test_another_site_can_apply_the_same_preprocessing(data, tmp_path):
    assert_same(load(tmp_path / "t.csv", preprocessing=stored(data), **IN_ORDER), data)
    ill = [number for number, row in enumerate(ROWS) if row[-1] == "ill"]
    path = save(tmp_path / "site.csv", [HEADER[::-1], *(ROWS[number][::-1] for number in ill)])
    x, y = joined(load(path, preprocessing=stored(data), **IN_ORDER))
    assert torch.equal(x, joined(data)[0][ill])
    assert set(y.tolist()) == {data.labels.index("ill")}


def test_images_get_the_training_scale(tmp_path):
    digits = stored(load())
    np.save(tmp_path / "new.npy", np.full((2, 8, 8), 8))
    assert torch.equal(digits.encode_file(tmp_path / "new.npy"), torch.full((2, 1, 8, 8), 0.5))
    assert digits.encode(np.zeros((8, 8))).shape == (1, 1, 8, 8)
    with pytest.raises(InvalidInput, match=r"shape \(8, 8\)"):
        digits.encode(np.zeros((1, 28, 28)))


def test_rows_that_cannot_be_encoded(data):
    row = dict(zip(HEADER, ROWS[0], strict=True))
    with pytest.raises(InvalidInput, match="lacks 'dose'"):
        data.preprocessing.encode({key: row[key] for key in row if key != "dose"})
    with pytest.raises(InvalidInput, match="row 2, column 'age': 'old' is not a number"):
        data.preprocessing.encode([row, row | {"age": "old"}])
    with pytest.raises(InvalidInput, match="has 3 columns"):
        data.preprocessing.encode([1, 2, 3])
    with pytest.raises(InvalidInput, match=r"\(rows, 2\)"):
        data.preprocessing.decode(torch.zeros(1, 3))


def test_other_json_is_refused():
    with pytest.raises(NewerFormat):
        Preprocessing.from_json('{"version": 99}')
    with pytest.raises(InvalidInput, match="inputs"):
        Preprocessing.from_json('{"version": 1}')
