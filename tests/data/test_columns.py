"""What becomes of codes, identifiers, several labels and groups, and what is said of them."""

import json
import math
import random
import uuid
import warnings

import pytest
import torch

from fedcore import events, open_run
from fedcore.cli.dispatch import main
from fedcore.data import Dirichlet, Preprocessing, TableOptions, load
from fedcore.data.schema.adapting import adapted
from fedcore.data.schema.definition import Schema, SchemaColumn
from fedcore.data.schema.mapping import ColumnRule
from fedcore.data.typed import read_columns, read_text
from fedcore.errors import InvalidInput
from fedcore.harness import Predictor, export
from tests.data.samples import assert_same, every_set, joined, noted, save

ROWS = 120
IN_ORDER = {"clients": 1, "test_fraction": 0}


def table(path, **columns):
    """Each column is a list to repeat, or a function of the row's number and a generator."""
    draw = random.Random(path.name)
    columns = {
        "noise": lambda n, r: round(r.random(), 4),
        "y": lambda n, r: r.choice("ab"),
    } | columns
    rows = [
        [each(n, draw) if callable(each) else each[n % len(each)] for each in columns.values()]
        for n in range(ROWS)
    ]
    return save(path, [list(columns), *rows])


def stored(data):
    return Preprocessing.from_json(data.preprocessing.to_json())


@pytest.mark.parametrize(
    "codes",
    [
        ["250", "250.0", "250.00", "250.1", "250.10", "V45.1"],
        ["250.1", "250.10", "401.9"],
        ["007", "7", "8"],
        ["038.9", "38.9"],
        ["12345678901234567890", "12345678901234567891"],
    ],
)
def test_distinct_codes_stay_distinct(codes, tmp_path):
    path = table(tmp_path / "t.csv", c=codes)
    labelled = load(path, label="c", task="classification", **IN_ORDER)
    assert [labelled.labels[n] for n in joined(labelled)[1][: len(codes)]] == codes
    assert sorted(read_columns(path, categorical=["c"]).columns["c"].values) == sorted(codes)
    assert read_text(path, "c")[: len(codes)] == codes

    data = load(path, label="y", categorical=["c"], ignore=["noise"], **IN_ORDER)
    x = stored(data).encode([{"c": code} for code in codes])
    assert torch.equal(x, joined(data)[0][: len(codes)])
    assert [data.preprocessing.input_names[n] for n in x.argmax(1)] == [
        f"c = {c}".lower() for c in codes
    ]


@pytest.mark.parametrize(
    ("name", "north", "south", "labels"),
    [
        ("c", ["0", "1"], ["0.0", "1.00"], ("0", "1")),
        ("c", ["01", "02"], ["1", "2"], ("01", "02")),
        ("c", ["1.5", "2.25"], ["1.50", "2.25"], ("1.5", "2.25")),
        ("c", ["1", "4a"], ["1.0", "4a"], ("1", "4a")),
        ("c", ["250.1", "V45"], ["250.10", "V45"], ("250.1", "250.10", "V45")),
        ("c", ["250.1", "401.9"], ["250.10", "401.9"], ("250.1", "250.10", "401.9")),
        ("ICD9", ["250.1"], ["250.10"], ("250.1", "250.10")),
    ],
)
def test_sites_may_write_one_number_differently(name, north, south, labels, tmp_path):
    table(tmp_path / "north.csv", **{name: north})
    table(tmp_path / "south.csv", **{name: south})
    assert load(tmp_path, label=name, task="classification").labels == labels


def test_codes_that_nobody_declared(tmp_path):
    path = table(tmp_path / "t.csv", dx=["250.1", "250.10"], c=["3.1", "3.10", "4"])
    data = load(path, label="y")
    assert set(data.preprocessing.input_names) == {"noise", "c", "dx = 250.1", "dx = 250.10"}
    assert noted(data, "'c'", "3.1/3.10", "`categorical`")
    assert load(path, label="c").labels == ("3.1", "3.10", "4")
    merged = load(path, label="c", classes={"this": ["3.1", 4], "that": ["3.10"]}, **IN_ORDER)
    assert joined(merged)[1][:3].tolist() == [0, 1, 0]


def test_a_schema_and_a_site_keep_codes_apart(tmp_path):
    columns = {"c": ("250.1", "250.10"), "y": ("a", "b")}
    schema = Schema(label="y", columns={n: SchemaColumn(categories=c) for n, c in columns.items()})
    run = schema.preprocessing()
    assert run.encode([{"c": "250.10"}, {"c": "250.1"}]).tolist() == [[0, 1], [1, 0]]
    site = adapted(run, rules={"c": ColumnRule(recode={"1.1": "250.1", "1.10": "250.10"})})
    assert site.encode([{"c": "1.10"}, {"c": "1.1"}]).tolist() == [[0, 1], [1, 0]]


def test_only_what_is_new_needs_a_new_version(tmp_path):
    plain = load(table(tmp_path / "t.csv", c=["250.1", "V45"]), label="y")
    assert json.loads(text := plain.preprocessing.to_json())["version"] == 1
    assert "match" not in text
    same = stored(plain).encode([{"noise": 0, "c": "250.1"}, {"noise": 0, "c": "250.10"}])
    assert torch.equal(same[0], same[1])
    coded = load(table(tmp_path / "t.csv", c=["250.10", "V45"]), label="y").preprocessing
    for each in (coded, adapted(coded, ignore=["noise"])):
        assert json.loads(each.to_json())["version"] == 3


def repeated(spell):
    return lambda n, _: spell(random.Random(n // 4))


IDENTIFIERS = {
    "rownames": lambda n, r: n + 1,
    "X": lambda n, r: n + 1,
    "Unnamed: 0": lambda n, r: 3 * n + r.randrange(3),
    "": lambda n, r: 3 * n + r.randrange(3),
    "ticket": lambda n, r: 100034 + 8 * n,
    "chart": lambda n, r: r.randrange(10**6, 10**7),
    "anything": lambda n, r: r.randrange(10**8, 10**9),
    "MRN": repeated(lambda r: r.randrange(10**7)),
    "patient_id": lambda n, r: 1000 + n // 20,
    "subjectID": lambda n, r: f"S{n // 20}",
    "patient": lambda n, r: n // 12,
    "claim no": repeated(lambda r: r.randrange(10**4, 10**5)),
    "order_id": repeated(lambda r: r.randrange(10**4)),
    "who": lambda n, r: f"P{n // 4:03}",
    "token": repeated(lambda r: uuid.UUID(int=r.getrandbits(128))),
    "contact": repeated(lambda r: f"{r.randrange(999)}x@example.org"),
    "Name": lambda n, r: f"Miller, Mrs. Ann {n}",
    "surname": lambda n, r: r.choice(["Miller", "Okafor", "Sato"]),
}
INPUTS = {
    "day": lambda n, r: n + 1,
    "seen": lambda n, r: f"2024-{n // 28 + 1:02}-{n % 28 + 1:02}",
    "income": lambda n, r: r.randrange(20_000, 900_000),
    "price": lambda n, r: 1000 * r.randrange(1000, 9999),
    "timestamp": lambda n, r: r.randrange(17 * 10**8, 18 * 10**8),
    "visit_number": lambda n, r: n % 5,
    "cell number": lambda n, r: r.randrange(5000),
    "index": lambda n, r: round(r.random(), 3),
    "lipid": lambda n, r: r.randrange(100, 300),
    "PID": lambda n, r: r.randrange(2),
    "ward_id": lambda n, r: r.randrange(6),
    "subject": lambda n, r: r.choice(["art", "law", "music", "maths", "Latin"]),
}


@pytest.mark.parametrize("name", IDENTIFIERS | INPUTS)
def test_identifiers_are_no_inputs_and_measures_are(name, tmp_path):
    data = load(table(tmp_path / "t.csv", **{name: (IDENTIFIERS | INPUTS)[name]}), label="y")
    used = {feature.column for feature in data.preprocessing.inputs.features}
    assert used == ({"noise", name} if name in INPUTS else {"noise"})
    assert noted(data, "as identifiers") == (name in IDENTIFIERS)


def test_the_user_has_the_last_word_on_identifiers(tmp_path):
    path = table(tmp_path / "t.csv", X=IDENTIFIERS["X"], patient=IDENTIFIERS["patient"])
    assert noted(load(path, label="y"), 'group="patient"')
    names = load(path, label="y", numeric=["X"], categorical=["patient"]).preprocessing.input_names
    assert {"X", "patient = 3"} < set(names)


def test_a_record_number_in_a_remark_is_no_word(tmp_path):
    path = table(tmp_path / "t.csv", remark=lambda n, r: f"see 48151{n // 4} on day {n}")
    assert "48151" not in load(path, label="y").preprocessing.to_json()


@pytest.mark.parametrize("partition", [None, Dirichlet(0.5)])
def test_a_patients_rows_stay_together(partition, tmp_path):
    path = table(tmp_path / "t.csv", who=lambda n, r: f"P{n % 30}", noise=lambda n, r: n % 30 + 0.5)
    data = load(path, label="y", group="who", clients=4, partition=partition, normalize="none")
    sets = [set(each.tensors[0].flatten().tolist()) for each in every_set(data)]
    assert (sum(map(len, sets)), len(sets[-1]), len(data.test)) == (30, 6, 24)
    assert data.preprocessing.input_names == ("noise",)


def test_groups_across_sites_and_their_limits(tmp_path):
    table(tmp_path / "north.csv", who=lambda n, r: n % 10, noise=lambda n, r: n % 10)
    small = table(tmp_path / "south.csv", who=[3], noise=[3])
    for seed in range(8):
        data = load(
            tmp_path, label="y", group="who", test_fraction=0.5, seed=seed, normalize="none"
        )
        assert len(data.clients["south"].train) == ROWS
        assert 3 not in data.test.tensors[0]
    with pytest.raises(InvalidInput, match=r"more clients \(2\) than groups"):
        load(small, label="y", group="who", clients=2)
    with pytest.raises(InvalidInput, match=r"line 3.*names no group"):
        load(table(tmp_path / "gap.csv", who=[1, ""]), label="y", group="who")
    assert codes_of(tmp_path / "north.csv", test=small, group="who") == ["group-overlap"]


def test_several_label_columns_of_two_classes(tmp_path):
    path = table(tmp_path / "t.csv", cough=[1, 0, 0], fever=["No", "Yes"], rare=[0])
    data = load(path, label=["cough", "fever", 5], **IN_ORDER)
    y, run = joined(data)[1], stored(data)
    assert (y.dtype, y[:3].tolist()) == (torch.float32, [[1, 0, 0], [0, 1, 0], [0, 0, 0]])
    assert (data.multilabel, data.outputs, data.labels) == (True, 3, ("cough", "fever", "rare"))
    assert data.label_counts == {"client-0": (40, 60, 0)}
    assert run.input_names == ("noise", "y = a", "y = b")
    assert run.decode(torch.tensor([[2.0, 0.1, -1]])) == [
        {"cough": "1", "fever": "Yes", "rare": "0"}
    ]
    assert torch.equal(run.encode([0.5, "a"]), run.encode({"noise": 0.5, "y": "a"}))
    for label in (None, ["fever", "cough", "rare"]):
        assert_same(load(path, label=label, preprocessing=run, **IN_ORDER), data)
    skewed = load(path, label=["cough", "fever"], partition=Dirichlet(0.1), clients=3)
    assert joined(skewed)[1].sum(0).tolist() == [40, 60]


def test_several_quantities(tmp_path):
    path = table(tmp_path / "t.csv", low=[60, 80, ""], high=[110.5, 150, 120])
    data = load(path, label=["low", "high"], **IN_ORDER)
    y = joined(data)[1]
    assert (data.multilabel, data.outputs, y[:2].tolist()) == (False, 2, [[-1, -1], [1, 1]])
    assert stored(data).decode(y[:1]) == [{"low": 60, "high": 110.5}]
    assert noted(data, "left out 40 rows with a label missing")


def test_arrays_may_have_several_labels():
    y = torch.tensor([[1, 1], [0, 1], [0, 0], [1, 0]])
    data = load(lambda: (torch.eye(4), y), **IN_ORDER)
    assert data.multilabel
    assert torch.equal(joined(data)[1], y.float())


@pytest.mark.parametrize(
    ("label", "message"), [(["y", "c"], "'c' has the classes.*must have two"), (["y", 2], "twice")]
)
def test_label_columns_that_do_not_go_together(label, message, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        load(table(tmp_path / "t.csv", c=["p", "q", "r"]), label=label)


def codes_of(source, **settings):
    with warnings.catch_warnings(record=True, action="always") as caught:
        data = load(source, label="y", **settings)
    assert all(str(each.message) in data.notes and each.filename == __file__ for each in caught)
    return [each.message.code for each in caught]


SORTED = {"y": lambda n, r: "ab"[n >= 50]}
QUANTITY = {"y": lambda n, r: random.Random(n).random()}


@pytest.mark.parametrize(
    ("label", "column", "leaks"),
    [
        (SORTED, lambda n, r: "dead" if n >= 50 else r.choice(["home", "ward"]), True),
        (SORTED, lambda n, r: (n >= 50) + r.random(), True),
        (SORTED, lambda n, r: r.random() if n >= 50 else "", True),
        (SORTED, lambda n, r: r.choice([2, 4] if n >= 50 else [1, 3, 5]), True),
        (QUANTITY, lambda n, r: 2.2 * random.Random(n).random() ** 2, True),
        (SORTED, lambda n, r: (n >= 50) + r.gauss(0, 0.4), False),
        (SORTED, lambda n, r: r.choice("pq"), False),
        (SORTED, lambda n, r: int(n == 7), False),
        (QUANTITY, lambda n, r: random.Random(n).random() + r.gauss(0, 0.1), False),
    ],
)
def test_a_column_that_gives_the_label_away(label, column, leaks, tmp_path):
    path = table(tmp_path / "t.csv", c=column, **label)
    assert codes_of(path) == ["label-leak"] * leaks
    assert noted(load(path, label="y"), "'c' gives the label away") == leaks
    assert codes_of(path, ignore=["c"]) == codes_of(path, ignore=["noise"]) == []


@pytest.mark.parametrize(
    ("north", "south", "apart"),
    [
        (["yes", "no"], [0, 1], True),
        ([0, 1], [1, 2], True),
        (lambda n, r: r.gauss(75, 9), lambda n, r: r.gauss(165, 20), True),
        ([0, 1, 2, 3, 4], [0, 1], False),
        ([0] * 9 + [1], [1] * 9 + [0], False),
        (lambda n, r: r.gauss(75, 9), lambda n, r: r.gauss(90, 9), False),
    ],
)
def test_sites_whose_labels_barely_overlap(north, south, apart, tmp_path):
    table(tmp_path / "north.csv", y=north)
    table(tmp_path / "south.csv", y=south)
    assert codes_of(tmp_path) == codes_of(tmp_path, clients=5) == ["label-overlap"] * apart
    assert codes_of(tmp_path / "north.csv", partition=Dirichlet(0.01), clients=2) == []


def test_the_command_line_trains_on_several_labels(tmp_path):
    path = table(tmp_path / "t.csv", who=lambda n, r: n // 4, a=[0, 1], b=[0, 0, 1])
    flags = f"--labels a b --group who --rounds 1 --workers 0 --run-dir {tmp_path / 'run'}"
    assert main(["run", "--data", str(path), *flags.split()]) == 0
    with open_run(tmp_path / "run") as store:
        test = store.last(events.RoundCompleted).metrics["test"]
    assert test["loss"] == pytest.approx(math.log(2), abs=0.05)  # A coin's cross-entropy.
    predictor = Predictor(export(tmp_path / "run").path)
    assert [set(row) for row in predictor.predict([{"noise": 0.5, "y": "a"}])] == [{"a", "b"}]


def test_options_without_effect_are_noted(tmp_path):
    (path := tmp_path / "t.csv").write_text("stage,ill\n" + "1,no\n2,no\n2,yes\n3,yes\n" * 10)
    settings = {"label": "ill", "categorical": ["stage"], "clients": 2}
    plain = load(path, **settings)
    noted = load(path, **settings, numeric=["stage"], table=TableOptions(sheet=2))
    assert noted.preprocessing.input_names == plain.preprocessing.input_names
    assert {*noted.notes} - {*plain.notes} == {
        f"{path} is no workbook, so `sheet` has no effect on it.",
        "'stage' is in `categorical`, which overrules `numeric`.",
    }
