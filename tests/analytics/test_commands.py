"""`fedcore study` and `fedcore predict`."""

import csv
import io
from pathlib import Path

import pytest

from fedcore.analytics import GLM, TreeEnsemble
from fedcore.harness import Predictor
from tests.analytics.tables import dealt, patients, result
from tests.cli.conftest import fedcore  # noqa: F401

TABLE = patients(150)
MODEL = ("--outcome", "ill", "--predictors", "age", "ward", "--family", "binomial")


@pytest.fixture
def command(fedcore):  # noqa: F811
    Path("sites").mkdir()
    for name, rows in dealt(TABLE).items():
        rows.to_csv(f"sites/{name}.csv", index=False)
    return fedcore


def rows_of(ended):
    assert ended.status == 0, ended.err
    return list(csv.DictReader(io.StringIO(ended.out)))


def test_flags_a_file_and_python_give_one_result(command):
    fit = result(GLM("ill", ["age", "ward"], "binomial", reference={"ward": "b"}), TABLE)
    expected = pytest.approx(fit.coefficients, rel=1e-9)
    flags = (*MODEL, "--reference", "ward=b", "--json")
    assert command("study", "glm", "--data", "sites", *flags).json["coefficients"] == expected

    TABLE.to_csv("all.txt", sep=";", decimal=",", header=False, index=False)
    one_file = ("--data", "all.txt", "--names", *TABLE, "--site-column", "smoker", "--secure")
    found = command("study", "glm", *one_file, *flags).json
    assert (found["coefficients"], found["sites"]) == (expected, ["0", "1"])

    Path("plan").mkdir()
    Path("plan/study.toml").write_text(
        '[study]\njob = "glm"\noutcome = "ill"\npredictors = ["age", "ward"]\nfamily = "binomial"\n'
        'reference = { ward = "b" }\n[data]\nsource = "../sites"\n'
    )
    printed = rows_of(command("study", "plan/study.toml", "--csv"))
    assert {row["term"]: float(row["coefficient"]) for row in printed} == expected


def test_a_file_renames_and_converts_columns_as_a_site_does(command):
    Path("study.toml").write_text(
        '[study]\njob = "describe"\ncolumns = ["years", "hours"]\n[data]\nsource = "sites"\n'
        '[data.columns]\nyears = "age"\nhours = { from = "days", multiply = 24 }\n'
    )
    found = command("study", "study.toml", "--json").json["columns"]
    means = found["years"]["mean"], found["hours"]["mean"]
    assert means == pytest.approx((TABLE.age.mean(), 24 * TABLE.days.mean()))


@pytest.mark.parametrize(
    ("words", "said", "plots"),
    [
        ("describe --by ill --quantiles 0.9 --min-cell 3", "quantile 0.9", []),
        ("km --time days --event died --by smoker --times 10 30", "Log-rank", ["survival.png"]),
        ("cox --time days --event died --predictors age --no-plots", "Hazard ratio", []),
    ],
)
def test_each_job_prints_a_table_and_writes_its_files(command, words, said, plots):
    ended = command("study", *words.split(), "--data", "sites", "--run-dir", "kept")
    assert (ended.status, said in ended.out) == (0, True), ended.err
    assert Path("kept/results/result.md").read_text() == ended.out
    assert [path.name for path in Path("kept/results").glob("*.png")] == plots


def test_trees_are_saved_evaluated_and_predict_with_an_identifier(command):
    settings = ("--label", "ill", "--predictors", "age", "dose", "--trees", 3, "--out", "trees")
    assert command("study", "trees", "--data", "sites", *settings).status == 0
    ended = command(
        "study", "evaluate", "--data", "sites", "--model", "trees/model.json", "--out", "e"
    )
    assert "Sensitivity" in ended.out
    assert sorted(path.name for path in Path("e").glob("*.png")) == ["calibration.png", "roc.png"]
    Path("new.csv").write_text("age,id,dose\n85,007,1\n35,=1+1,\n")
    rows = rows_of(
        command("predict", "trees/model.json", "new.csv", "--id", "id", "--probabilities")
    )
    assert [(row["id"], row["prediction"]) for row in rows] == [("007", "yes"), ("'=1+1", "no")]
    expected = TreeEnsemble.load("trees/model.json").predict("new.csv").tolist()
    assert [float(row["p(yes)"]) for row in rows] == expected


def test_an_export_predicts_probabilities_and_its_labels_stay_text(command):
    Path("a.csv").write_text("a,y\n" + "".join(f"{n},{'=@'[n > 40]}x\n" for n in range(80)))
    flags = (
        "--label",
        "y",
        "--clients",
        2,
        "--rounds",
        2,
        "--lr",
        1,
        "--workers",
        0,
        "--model",
        "linear",
    )
    command("run", "--data", "a.csv", *flags, "--run-dir", "kept")
    command("export", "kept")
    Path("new.csv").write_text("name,a\nAda,2\nBo,77\n")
    assert command("predict", "kept", "new.csv", "--csv").out == "prediction\n'=x\n'@x\n"
    first, _ = command(
        "predict", "kept", "new.csv", "--id", "name", "--probabilities", "--json"
    ).json
    shares = Predictor("kept").probabilities([{"a": 2}, {"a": 77}])[0]
    assert first == {
        "name": "Ada",
        "prediction": "=x",
        "p(=x)": shares["=x"],
        "p(@x)": shares["@x"],
    }
    assert (sum(shares.values()), shares["=x"] > 0.5) == (pytest.approx(1), True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[study]\njob = "gml"', "Did you mean 'glm'"),
        ('[study]\njob = "glm"\noutcom = "ill"', "Did you mean 'outcome'"),
        ('[study]\njob = "km"\ntime = "days"', "'event' is missing"),
        ('rounds = 3\n[study]\njob = "describe"', "no key 'rounds'"),
        ('[study]\njob = "describe"', r"[data] source"),
        ('[study]\njob = "describe"\n[data]\nsource = ["sites", "sites/site0.csv"]', "twice"),
        ("rounds = 3", "no [study] table"),
    ],
)
def test_a_mistake_in_a_file_is_named(command, text, message):
    Path("study.toml").write_text(text)
    status, _, error = command("study", "study.toml")
    assert (status, "study.toml" in error, message in error) == (2, True, True), error
