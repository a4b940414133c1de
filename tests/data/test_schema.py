"""A schema, and a site's own table on its way to meet it."""

import math
from pathlib import Path

import pytest
import torch

from fedcore.data import Preprocessing, TableOptions, ZScore, load
from fedcore.data.schema.adapting import adapted
from fedcore.data.schema.definition import Schema, SchemaColumn
from fedcore.data.schema.mapping import ColumnRule
from fedcore.errors import FedcoreWarning, InvalidInput

SCHEMA = Schema(
    label="y",
    columns={
        "age": SchemaColumn(range=(0, 120)),
        "heat": SchemaColumn(range=(30, 45)),
        "sex": SchemaColumn(categories=("female", "male")),
        "y": SchemaColumn(categories=("well", "ill")),
    },
)
RUN = SCHEMA.preprocessing({"age": ZScore(50, 10), "heat": ZScore(37, 1)})
CLEAN = "age,heat,sex,y\n60,35,female,ill\n40,40,male,well\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(text, run=RUN, **settings):
    Path("site.csv").write_text(text)
    return load("site.csv", clients=1, test_fraction=0, preprocessing=run, **settings)


def rows(data):
    (client,) = data.clients.values()
    x, y = client.train.tensors
    return sorted(zip(x.round(decimals=4).tolist(), y.tolist(), strict=True))


def test_a_row_is_encoded_as_the_schema_says():
    assert rows(loaded(CLEAN)) == [([-1, 0, 3, 0, 0, 1], 0), ([1, 0, -2, 0, 1, 0], 1)]
    assert Preprocessing.from_json(RUN.to_json()) == RUN
    assert SCHEMA.scales_in(RUN) == {"age": ZScore(50, 10), "heat": ZScore(37, 1)}


@pytest.mark.parametrize("header", ["dx,id,Alter,F,g\n", ""])
def test_renamed_recoded_and_converted_columns_give_the_clean_tables_rows(header):
    name = (lambda text, number: text) if header else (lambda text, number: number)
    rules = {
        "age": ColumnRule(source=name("alter", 3)),
        "heat": ColumnRule(source=name("F", 4), multiply=5 / 9, add=-160 / 9),
        "sex": ColumnRule(source=name("g", 5), recode={"1": "male", "2": "Female"}),
    }
    own = {"label": name("dx", 1), "classes": {"ill": [3], "well": [0]}}
    data = loaded(f"{header}3,7,60,95,2\n0,8,40,104,1.0\n", adapted(RUN, rules=rules), **own)
    stored = Preprocessing.from_json(data.preprocessing.to_json())
    assert torch.allclose(stored.encode_file("site.csv")[0], torch.tensor([1.0, 0, -2, 0, 1, 0]))
    assert rows(data) == rows(loaded(CLEAN))


def test_a_value_that_a_rule_gives_is_not_the_files_sign_for_missing():
    run = adapted(RUN, rules={"age": ColumnRule(recode={"newborn": 0})})
    text = "age,heat,sex,y\nnewborn,37,male,ill\n0,37,male,well\n"
    data = loaded(text, run, table=TableOptions(missing=(0,)))
    assert [(x[:2], y) for x, y in rows(data)] == [([-5, 0], 1), ([0, 1], 0)]


def test_label_classes_and_ignore_take_effect_with_a_fitted_preprocessing():
    Path("sample.csv").write_text(CLEAN + "50,37,male,well\n" * 8)
    fitted = load("sample.csv", label="y", test_fraction=0).preprocessing
    assert loaded(CLEAN, fitted, label="y").preprocessing == fitted
    own = "age,heat,sex,dx\n60,35,female,1\n40,40,male,0\n"
    data = loaded(own, fitted, label="dx", classes={"ill": [1], "well": [0]}, ignore=["age"])
    assert rows(data) == rows(loaded("age,heat,sex,y\n,35,female,ill\n,40,male,well\n", fitted))


def test_what_does_not_fit_is_counted():
    lines = ["50,,F,ill"] * 3 + ["115,,M,well"] * 2 + ["999,,male,well"]
    notes = "\n".join(loaded("\n".join(["age,heat,sex,y", *lines])).notes)
    assert "'sex' has an unknown category in 5 of 6 rows: 'f' (3) and 'm' (2)" in notes
    assert "'heat': empty in all 6 rows" in notes
    assert "'age' has 1 value of 6 outside its range of 0 to 120, such as 999" in notes
    assert "'age' has 2 values of 5 far from the run's scale" in notes


def test_a_row_to_predict_on_is_not_changed_in_silence():
    with pytest.warns(FedcoreWarning, match="'heat' has 1 value of 1 outside its range"):
        assert RUN.encode({"age": 50, "heat": 98, "sex": "male"}).tolist() == [[0, 0, 0, 1, 0, 1]]


def test_the_middle_of_a_range_is_not_taken_for_the_pooled_mean():
    text = "\n".join(["age,heat,sex,y", *(f"{n % 3},37,male,ill" for n in range(20))])
    assert "far from" in "".join(loaded(text).notes)
    assert "far from" not in "".join(loaded(text, SCHEMA.preprocessing()).notes)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SchemaColumn(range=(5, 1)), "range"),
        (lambda: SchemaColumn(range=(0, math.inf)), "range"),
        (lambda: SchemaColumn(mean=1), "both mean and std"),
        (lambda: SchemaColumn(categories=("Yes", "yes")), "listed twice"),
        (lambda: SchemaColumn(categories=("a", "NA")), "missing value"),
        (lambda: Schema(label="Sexx", columns=SCHEMA.columns), "Did you mean 'sex'"),
        (lambda: adapted(RUN, rules={"agee": ColumnRule(add=1)}), "Did you mean 'age'"),
        (lambda: adapted(RUN, classes={"sick": [1]}), "no class 'sick'"),
        (lambda: loaded("age,sex,y\n1,male,ill\n"), "lacks 'heat'.*absent = true"),
        (lambda: loaded(CLEAN, adapted(RUN, rules={"age": ColumnRule(source="x")})), "age.from"),
    ],
)
def test_a_mistake_is_named(build, message):
    with pytest.raises(InvalidInput, match=message):
        build()
