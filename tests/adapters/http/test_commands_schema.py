"""Whole runs of `fedcore serve` and `fedcore join`, in which the coordinator holds no row."""

import json
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, pstdev

import httpx
import pytest
import torch
from safetensors.torch import load_file

from bench.hospitals.sites import trial
from fedcore import events, open_run
from fedcore.cli import main
from fedcore.data import Preprocessing, load
from fedcore.errors import FedcoreWarning, InvalidInput, PolicyRefused
from fedcore.harness import Experiment, Predictor, federation
from fedcore.harness.sites import ServedData, Site
from fedcore_adapters.http import Credentials
from fedcore_adapters.http.commands import join as join_command
from fedcore_adapters.http.commands import serve as serve_command
from fedcore_adapters.http.site.audit import AuditReader

SCHEMA = """
label = "y"
[columns]
age = { range = [0, 120] }
creatinine = { range = [0.1, 20], unit = "mg/dl" }
sex = ["female", "male"]
hiv = { range = [0, 1] }
y = ["well", "ill"]
"""
SOUTH = """
[data]
source = "south.csv"
label = "dx"
classes = { ill = [1], well = [0] }
[data.columns]
age = "Alter"
creatinine = { from = "krea", multiply = 0.01 }
sex = { recode = { F = "female", M = "male" } }
"""
NORTH = ["--data", "north.csv"]


def patients(count, seed):
    draw = random.Random(seed)
    for _ in range(count):
        age, hiv = draw.randint(20, 80), draw.randint(0, 1)
        ill = age + 25 * hiv + draw.gauss(0, 5) > 62
        yield age, draw.randint(60, 140) / 100, draw.choice(["female", "male"]), hiv, int(ill)


def write(name, header, rows):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def write_plain(name, rows):
    write(name, "age,creatinine,sex,hiv,y", [(*r[:4], ("well", "ill")[r[4]]) for r in rows])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("schema.toml").write_text(SCHEMA)
    Path("south.toml").write_text(SOUTH)
    write_plain("north.csv", patients(80, 0))
    write_plain("south-plain.csv", south := list(patients(50, 1)))
    own = [(y, a, round(c * 100), s[0].upper(), h) for a, c, s, h, y in south]
    write("south.csv", "dx,Alter,krea,sex,hiv", own)
    return tmp_path


@pytest.fixture
def watched(monkeypatch):
    """What the dashboard of each `fedcore serve` shows a watcher just before it closes."""
    real, shown = serve_command._listening, []

    @contextmanager
    def listening(coordinator, arguments, credentials):
        with real(coordinator, arguments, credentials) as url:
            yield url
            token = credentials.watch_token.read_text().strip()
            with httpx.Client(base_url=f"{url}/watch", trust_env=False, timeout=60) as http:
                assert http.get("/summary").status_code == 401
                assert "<title>" in http.get("/", auth=("", token)).text
                shown.append(http.get("/summary", auth=("", token)).raise_for_status().json())

    monkeypatch.setattr(serve_command, "_listening", listening)
    return shown


def together(serve=(), data=("--schema", "schema.toml"), run_dir="run", **sites):
    """The exit status of the coordinator, and then that of each site."""
    keys = f"keys-{'-'.join(sites)}"
    if not Path(keys).exists():
        Credentials(keys).issue(sites=list(sites))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    words = ["serve", "--credentials", keys, "--plain", "--port", port, "--run-dir", run_dir]
    commands = [[*words, *data, "--model", "linear", "--rounds", "3", "--wait", "20", *serve]]
    for name, own in sites.items():
        words = ["join", f"http://127.0.0.1:{port}", "--bundle", f"{keys}/sites/{name}.pem"]
        commands.append([*words, "--state-dir", f"{name}-state", "--patience", "30", *own])
    with ThreadPoolExecutor(len(commands)) as threads:
        return list(threads.map(main, [[*each, "--workers", "0"] for each in commands]))


def scales_of(run_dir):
    with open_run(run_dir) as store:
        fitted = Preprocessing.from_json(store.assets()["preprocessing.json"])
    return {f.column: f.normalizer for f in fitted.inputs.features if f.column != "sex"}


def sent(site):
    return [entry.what for entry in AuditReader(Path(f"{site}-state")).entries()]


def told_both(capsys, reason):
    said = capsys.readouterr().err
    ends = ("Every site has declined", "The site's policy refuses")
    return all(re.search(f"fedcore: {end}.*{re.escape(reason)}", said) for end in ends)


def test_sites_with_other_names_codes_and_units_train_one_model(capsys):
    whole = ["--set", "data.test_fraction=0", "--test"]
    sites = {"north": [*NORTH, *whole, "north.csv"]}
    south = ["south.toml", *whole, "south.csv", "--save", "south.safetensors"]
    assert together(["--profile"], **sites, south=south) == [0, 0, 0]
    printed = capsys.readouterr()
    assert "Warning" not in printed.out + printed.err
    assert Path("run/trace.json").exists()

    rows, scales = [*patients(80, 0), *patients(50, 1)], scales_of("run")
    for name, place in (("age", 0), ("creatinine", 1), ("hiv", 3)):
        values = [row[place] for row in rows]
        assert scales[name].mean == pytest.approx(fmean(values), abs=pstdev(values) / 200)
        assert scales[name].deviation == pytest.approx(pstdev(values), rel=0.01)

    predicted = Predictor("south.safetensors").predict_file("south.csv")
    right = fmean(p == ("well", "ill")[r[4]] for p, r in zip(predicted, rows[80:], strict=True))
    assert right > 0.8
    assert re.search(rf"south: test .*accuracy {right:.4f}.* \(50 rows\)", printed.out)
    assert main(["export", "run", "model.safetensors"]) == 0
    assert Predictor("model.safetensors").predict_file("south-plain.csv") == predicted

    assert main(["evaluate", "run", "--test", "south-plain.csv", "--workers", "0"]) == 0
    assert f"accuracy {right:.4f}" in capsys.readouterr().out

    Path("study.toml").write_text('[study]\njob = "evaluate"\nmodel = "model.safetensors"')
    tested = ["--data", "south-plain.csv", "--evaluate", "model.safetensors"]
    assert together(["--no-plots"], ["study.toml"], "study", west=tested) == [0, 0]
    assert "AUC" in capsys.readouterr().out
    assert (main(["export", "study"]), "holds a study" in capsys.readouterr().err) == (2, True)

    # It goes on with the scales that it began with, and asks no site for them again.
    Path("north.csv").write_text("\n".join(Path("north.csv").read_text().splitlines()[:40]))
    assert together(["--rounds", "4"], **sites, south=south) == [0, 0, 0]
    assert (scales_of("run"), sent("south").count("update")) == (scales, 1 + 4)


@pytest.mark.parametrize("way", [["--ignore", "hiv"], ["--policy", "policy.toml"]])
def test_a_withheld_column_shapes_nothing_that_leaves(way):
    Path("policy.toml").write_text('withhold = ["HIV"]')
    write_plain("flipped.csv", [(a, c, s, 1 - h, y) for a, c, s, h, y in patients(80, 0)])
    for name in ("north", "flipped"):
        site = ["--data", f"{name}.csv", *way, "--save", f"{name}.safetensors"]
        assert together(run_dir=name, north=site) == [0, 0]
    assert Path("north.safetensors").stat().st_size == Path("flipped.safetensors").stat().st_size
    one, other = load_file("north.safetensors"), load_file("flipped.safetensors")
    assert all(torch.equal(one[name], other[name]) for name in one)
    assert scales_of("north") == scales_of("flipped")


def test_the_coordinators_rate_reaches_the_sites_within_their_bounds(capsys):
    Path("policy.toml").write_text("[config]\nlr = [0, 0.2]")
    site = [*NORTH, "--policy", "policy.toml", "--save", "final.safetensors"]
    assert together(["--lr", "0.3"], run_dir="refused", north=site) == [1, 2]
    assert told_both(capsys, "lr=0.3, which must be at least 0 and at most 0.2")
    assert "update" not in sent("north")

    digests = []
    for name, there, here in (("there", ["--lr", "0.2"], []), ("here", [], ["--lr", "0.2"])):
        assert together(there, run_dir=name, north=[*site, *here, "--json"]) == [0, 0]
        printed = capsys.readouterr()
        digests += re.findall(r'"weights_sha256":"(\w+)"', printed.out)
        assert ("The coordinator sets lr=0.2 (here 0.1)" in printed.err) == bool(there)
    assert digests[0] == digests[1]


def test_a_dry_run_shows_the_figures_that_would_leave_and_sends_none(capsys):
    assert together(["--wait", "0", "--patience", "3"], north=[*NORTH, "--dry-run"]) == [1, 0]
    shown = capsys.readouterr().out
    assert "64 train rows, 16 test rows, in the columns age, creatinine, sex, hiv, y" in shown
    assert re.search(r"sends: .*age \(64, \d\d\.\d, \d\d\.?\d?\)", shown)
    assert "LocalSGD trains linear" in shown
    assert set(sent("north")) == {"poll"}


def test_a_site_is_not_warned_of_a_column_that_the_schema_leaves_out(capsys):
    rows = [(*r[:4], ("well", "ill")[r[4]], r[4]) for r in patients(200, 0)]
    write("north.csv", "age,creatinine,sex,hiv,y,treated", rows)
    with pytest.warns(FedcoreWarning, match="'treated' gives the label away"):
        load("north.csv", label="y", clients=1)
    assert together(["--rounds", "1"], north=[*NORTH, "--label", "y"]) == [0, 0]
    assert "Warning: 'treated'" not in capsys.readouterr().err


def test_a_standing_site_serves_every_run_of_a_sweep(monkeypatch, watched):
    Path("sweep.toml").write_text('[sweep]\ngrid = { "task.lr" = [0.001, 0.1] }')
    real, parts = join_command.join, []

    async def for_three_runs(url, standing, **settings):
        def stays(part):
            parts.append(part)
            return standing(part) and len(parts) < 3

        await real(url, standing=stays, **settings)
        raise KeyboardInterrupt

    monkeypatch.setattr(join_command, "join", for_three_runs)
    site = [*NORTH, "--standing", "--save", "model.safetensors"]
    assert together(["sweep.toml", "--sweep", "--no-plots"], north=site) == [0, 130]
    slow, quick = json.loads(Path("run/results.json").read_text())["runs"]
    assert slow["figures"]["final"] < quick["figures"]["final"]
    assert len(list(Path().glob("model-*.safetensors"))) == 2
    (shown,) = watched
    assert (shown["runs"], shown["differing"]) == (2, ["lr"])
    finals = [each["figures"]["final"] for each in (slow, quick)]
    assert [group["figures"][0][0] for group in shown["groups"]] == finals


@pytest.mark.parametrize(("name", "way"), [("ExampleDP", "policy"), ("LocalDP", "flags")])
def test_a_sites_own_privacy_is_applied_and_keeps_its_scales_back(name, way):
    Path("policy.toml").write_text(
        f'min_rows = 20\nprivacy = {{ name = "{name}", epsilon = 3, delta = 1e-5, clip = 1 }}'
    )
    flags = ["--privacy", name, "--epsilon", "3", "--delta", "1e-5", "--clip", "1"]
    own = flags if way == "flags" else ["--policy", "policy.toml"]
    assert together(north=[*NORTH, *own]) == [0, 0]
    assert scales_of("run")["age"].mean == 60  # The middle of its range.
    entries = list(AuditReader(Path("north-state")).entries())
    pooling, training = (e.details["reads"] for e in entries if e.what == "join")
    assert (pooling, training.startswith("64 train rows")) == ("no rows", True)
    assert next(e.details["examples"] for e in entries if e.what == "update") == {"train": 0}
    turns = [e.details for e in entries if e.what == "turn"]
    assert 2.5 < [each for each in turns if each["privacy"]][-1]["privacy"][0]["epsilon"] <= 3
    with open_run("run") as store:
        assert [each.examples for each in store.events(events.UpdateAccepted)] == [1] * 3


def test_with_a_sample_the_sites_results_still_lead_and_choose_the_best_checkpoint(capsys):
    # The sample's labels are the wrong way round, so its test gets worse as the sites' get better.
    write_plain("sample.csv", [(*row[:4], 1 - row[4]) for row in patients(200, 2)])
    Path("p.json").write_text(load("sample.csv", label="y").preprocessing.to_json())
    sample = ["--data", "sample.csv", "--label", "y", "--lr", "0.03", "--rounds", "6"]
    site = [*NORTH, "--preprocessing", "p.json", "--test", "south-plain.csv"]
    assert together(sample[4:], sample[:4], north=site) == [0, 0]
    with open_run("run") as store:
        tests = [done.metrics["test"] for done in store.events(events.RoundCompleted)]
    at_sites, central = ([t[name] for t in tests] for name in ("clients/accuracy", "accuracy"))
    best = at_sites.index(max(at_sites)) + 1
    assert best != central.index(max(central)) + 1
    printed = capsys.readouterr().out
    assert f"(round {best}, test clients/accuracy" in printed
    assert re.search(r"Finished .*\| test clients/.*\| central test", printed)


def test_other_preprocessing_is_refused_at_both_ends(capsys):
    Path("old.json").write_text(load("south-plain.csv", label="y").preprocessing.to_json())
    site = [*NORTH, "--preprocessing", "old.json"]
    assert together(data=[*NORTH, "--label", "y"], north=site) == [1, 2]
    assert told_both(capsys, "preprocessing differs")
    assert "update" not in sent("north")


def test_a_strict_site_declines_values_that_do_not_fit_and_keeps_their_counts(capsys):
    Path("south.toml").write_text(SOUTH.rpartition("sex =")[0])
    assert together(south=["south.toml", "--strict"]) == [1, 2]
    assert capsys.readouterr().err.count("'sex' has an unknown category in 50 of 50 rows") == 1
    assert "update" not in sent("south")


def test_a_mechanism_in_a_sites_file_is_required_of_the_run(capsys):
    masked = ["--privacy", "SecureAggregation"]
    assert together(run_dir="plain", north=[*NORTH, *masked]) == [1, 2]
    assert told_both(capsys, "the run has no SecureAggregation")
    assert together(masked, north=[*NORTH, *masked], south=["south.toml", *masked]) == [0, 0, 0]
    assert (sent("north").count("update"), scales_of("run")["age"].mean) == (3, 60)


def test_a_site_that_knows_its_refusal_beforehand_still_tells_the_coordinator(capsys):
    Path("policy.toml").write_text("min_rows = 100")
    site = [*NORTH, "--schema", "schema.toml", "--policy", "policy.toml"]
    assert together(north=site) == [1, 2]
    assert told_both(capsys, "min_rows")


def test_a_quantity_is_predicted_in_the_runs_unit():
    Path("schema.toml").write_text('label = "mass"\n[columns]\ntall = "number"\nmass = "number"')
    write("north.csv", "tall,grams", [(n, 500 * n - 10_000) for n in range(140, 200)])
    own = ["--label", "grams", "--set", "data.columns.mass.multiply=0.001", "--save", "m.st"]
    assert together(["--lr", "0.2"], north=[*NORTH, *own]) == [0, 0]
    assert Predictor("m.st").predict([{"tall": 180}]) == [pytest.approx(80, abs=0.5)]


def test_the_manuals_schema_and_site_fit_each_other_without_a_coordinator(capsys):
    page = (Path(__file__).parents[3] / "docs/guides/sites.md").read_text()
    schema, own = re.findall(r"^```toml\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    Path("schema.toml").write_text(schema)
    Path("own.toml").write_text(own)
    rows = [(n % 5, 40 + n, 5.2, 1, "FMU"[n % 3], 0) for n in range(20)]
    write("patients.csv", "num,Alter,chol_mmol,ph.ecog,sex,hiv", rows)
    Credentials("keys").issue(sites=["north"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        words = ["join", f"http://127.0.0.1:{closed.getsockname()[1]}", "own.toml", "--dry-run"]
        words += ["--bundle", "keys/sites/north.pem", "--schema", "schema.toml"]
        assert main([*words, "--patience", "0.1"]) == 1
    said = capsys.readouterr().err
    assert "4 test rows, in the columns age, cholesterol, ph.ecog, sex, disease" in said
    assert "Warning" not in said


def test_a_study_reads_a_sites_columns_as_it_maps_them_and_none_that_it_withholds(capsys, watched):
    Path("study.toml").write_text('[study]\njob = "describe"\ncolumns = ["creatinine"]')
    Path("hiv.toml").write_text('[study]\njob = "describe"\ncolumns = ["hiv"]')
    Path("policy.toml").write_text('withhold = ["hiv"]')
    south = ["south.toml", "--policy", "policy.toml"]
    assert together(["--no-plots"], ["study.toml"], north=NORTH, south=south) == [0, 0, 0]
    printed = capsys.readouterr()
    mean = fmean(row[1] for row in (*patients(80, 0), *patients(50, 1)))
    assert f"{mean:.2f}" in printed.out
    assert re.search("No effect in a study: .*--rounds", printed.err)
    (shown,) = watched
    assert (shown["state"], shown["job"]) == ("completed", "Describe")
    assert ["Rows", "130", "80", "50"] in shown["study"]["cells"]
    assert together(["--no-plots"], ["hiv.toml"], "hiv", south=south) == [1, 2]
    assert "would read the column 'hiv'" in capsys.readouterr().err


def offer(schema=SCHEMA, **settings):
    Path("offered.toml").write_text(schema)
    experiment = Experiment.of({"schema": "offered.toml", "model": "linear", **settings})
    return ServedData.of([experiment]).offer(experiment)


def north(data={}, schema=None, **settings):  # noqa: B006
    own = {"source": "north.csv", "test_fraction": 0, **data}
    return Site(Experiment(data=own, schema=schema), **settings)


def test_no_scale_gives_a_count_below_the_smallest_cell():
    rows = [
        (a, "" if n < 7 else c, s, int(n < 9), y)
        for n, (a, c, s, _, y) in enumerate(patients(80, 0))
    ]
    write_plain("north.csv", rows)

    def counts(min_cell):
        return [
            m[0] for m in north().scales(offer(), min_cell=min_cell, private=False).task.moments
        ]

    assert (counts(7), counts(10)) == ([80, 73, 80], [80, 80, 0])
    write_plain(
        "north.csv",
        [(*r[:3], 0.5 if n == 0 else r[3], r[4]) for n, r in enumerate(patients(80, 0))],
    )
    assert counts(5) == [80, 80, 0]


def test_a_private_site_brings_no_row_to_the_run_that_pools_the_scales():
    run = north().scales(offer(), min_cell=0, private=True)
    assert (run.task.moments, len(run.data.train), run.data.test) == ([], 0, None)


def test_a_coordinator_cannot_rename_its_way_to_a_withheld_column():
    by_position = re.sub(r"(?m)^(age|creatinine|sex|hiv|y) =", lambda m: f"{m.start()} =", SCHEMA)
    label = re.findall(r"(?m)^(\d+) =", by_position)[-1]
    run = north(withheld=["hiv"]).training(offer(by_position.replace('"y"', f'"{label}"')))
    assert run.rows.rows.train.tensors[0][:, 6:].unique(dim=0).tolist() == [[0, 1]]

    Path("north.csv").write_text(Path("north.csv").read_text().partition("\n")[2])
    renamed = offer(SCHEMA.replace("hiv", "smoker"))
    with pytest.raises(InvalidInput, match="no header, so give the column's number"):
        north(withheld=["hiv"]).training(renamed)
    with pytest.raises(PolicyRefused, match="schema differs"):
        north(schema="schema.toml", withheld=["hiv"]).training(renamed)
    assert "smoker" not in north(withheld=["4"]).training(renamed).rows.columns


def test_a_withheld_name_that_the_table_lacks_is_told_and_a_likely_slip_is_refused():
    (misfit,) = north(withheld=["postcode"]).training(offer()).rows.misfits
    assert "no column 'postcode' to withhold" in misfit
    with pytest.raises(InvalidInput, match="Did you mean 'creatinine'"):
        north(withheld=["creatinin"]).training(offer())


def test_with_its_own_schema_a_site_shows_a_study_only_those_columns():
    write("north.csv", "name,age,creatinine,sex,hiv,y", [("Ann", *row) for row in patients(9, 0)])
    tables = (north(schema=own, withheld=["hiv"]).study().table for own in (None, "schema.toml"))
    free, pinned = ({column.name for column in each.columns.values()} for each in tables)
    assert (pinned, free - pinned) == ({"age", "creatinine", "sex", "y"}, {"name"})


def test_a_withheld_identifier_still_keeps_a_patients_rows_together():
    rows = [(f"P{n}", 20 + n, 1 + visit, "male", 0, "ill") for n in range(40) for visit in range(3)]
    write("north.csv", "patient,age,creatinine,sex,hiv,y", rows)
    site = north({"group": "patient", "test_fraction": 0.3}, withheld=["patient"])
    own = site.training(offer()).rows.rows
    train, test = (set(each.tensors[0][:, 0].tolist()) for each in (own.train, own.test))
    assert (len(train), len(test)) == (28, 12)


def test_a_run_that_began_without_the_coordinators_rate_goes_on_without_it():
    data = {"source": "north.csv", "label": "y", "clients": 2}
    experiment = Experiment(data=data, task={"lr": 0.5}, rounds=1, workers=0)
    federation(experiment, run_dir="earlier").run()
    configs = [
        federation(experiment, run_dir=each, sites=["a"]).config for each in ("earlier", "new")
    ]
    assert configs == [{}, {"lr": 0.5}]


@pytest.mark.parametrize(
    ("model", "message"),
    [("mine:net", "may not run code"), ({"name": "mlp", "hidden": [20_000] * 2}, "weights")],
)
def test_a_site_builds_only_a_built_in_model_of_a_bounded_size(model, message):
    with pytest.raises(PolicyRefused, match=message):
        north(own_model=False).training(offer(model=model))


def test_the_four_hospitals_match_their_simulation_and_account_for_every_byte(data_dir, folder):
    files = sorted((data_dir / "heart-disease").glob("processed.*.data"))
    (folder / "trial").mkdir()
    found = trial(files, folder / "trial", rounds=10, seed=0)
    # One patient is 0.54 points; the benchmark takes the mean of ten seeds.
    assert found.served == pytest.approx(found.simulated, abs=1.7)
    assert (found.received > 10_000, found.unaccounted) == (True, 0)
