import json
import os
import statistics

import psutil
import pytest

from fedcore import events, executors, open_run
from fedcore.cli import main
from fedcore.errors import InvalidInput
from fedcore.harness import Experiment, Report, Sweep, bench, federation
from fedcore.harness.history import RoundSummary
from fedcore.harness.report import Trial

FILE = """
rounds = 3
workers = 0
model = "linear"
data.clients = 3
task.batch_size = 128

[sweep]
seeds = [0, 1]
strategies = ["FedAvg", { name = "FedAvgM", momentum = 0.5 }]
grid = { "task.lr" = [0.1, 1.0] }
target = 0.7
"""
SMALL = Experiment(
    rounds=3, workers=0, model="linear", data={"clients": 2}, task={"batch_size": 256}
)


def test_the_command_writes_the_report_of_independent_runs(tmp_path, capsys):
    (tmp_path / "pair.toml").write_text(FILE)
    assert main(["bench", str(tmp_path / "pair.toml"), "--out", str(tmp_path / "out")]) == 0
    report = json.loads((tmp_path / "out/results.json").read_text())
    assert (len(report["runs"]), len(report["rows"])) == (8, 4)

    alone = Experiment.read(tmp_path / "pair.toml").changed({"task.lr": 1.0})
    finals = [
        federation(alone.changed({"seed": seed})).run().store.find_metric("accuracy", 3)
        for seed in (0, 1)
    ]
    table = capsys.readouterr().out
    (line,) = [line for line in table.splitlines() if "FedAvg " in line and "lr=1.0" in line]
    assert f"{statistics.mean(finals):.4f} ± {statistics.stdev(finals):.4f}" in line
    assert table in (tmp_path / "out/results.md").read_text()
    pictures = {path.stem for path in (tmp_path / "out").glob("*.png")}
    assert pictures == {"rounds", "time", "bytes", "partition"}


def test_an_interrupted_sweep_trains_only_what_is_left(tmp_path):
    experiment, trained = SMALL.changed({"sweep.seeds": [0, 1, 2]}), []

    def stop_at_the_third(title):
        if title.startswith("[3/3]"):
            raise KeyboardInterrupt
        return []

    with pytest.raises(KeyboardInterrupt):
        bench(experiment, tmp_path / "a", plots=False, watcher=stop_at_the_third)
    assert len(json.loads((tmp_path / "a/results.json").read_text())["runs"]) == 2
    resumed = bench(
        experiment, tmp_path / "a", plots=False, watcher=lambda t: trained.append(t) or []
    )
    assert trained == ["[3/3] FedAvg, seed 2"]
    unbroken = bench(experiment, tmp_path / "b", plots=False)
    assert resumed.rows[0].figures["final"] == unbroken.rows[0].figures["final"]


def test_more_rounds_extend_a_run_and_other_settings_start_one(tmp_path):
    first, longer, shorter, other = (
        bench(SMALL.changed(change), tmp_path, plots=False).runs[0]
        for change in ({}, {"rounds": 5}, {"rounds": 2}, {"task.lr": 0.5})
    )
    assert first.run_dir == longer.run_dir == shorter.run_dir != other.run_dir
    assert (longer.history[:3], len(longer.history)) == (first.history, 5)
    assert shorter.history == first.history[:2]
    with open_run(tmp_path / first.run_dir) as store:
        sent = sum(update.bytes for update in store.events(events.UpdateAccepted))
    assert longer.figures["bytes"] == sent > 0


def test_a_failed_run_is_reported_and_the_others_go_on(tmp_path):
    cases = {"broken": {"task.loss": "math:sqrt"}, "sound": {}}
    broken, sound = bench(SMALL.changed({"sweep": {"cases": cases}}), tmp_path, plots=False).rows
    assert (broken.failed, sound.failed) == (1, 0)
    assert "final" in sound.figures
    assert "(1 failed)" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (Sweep(grid={"task.lr": [0.1, -1]}), "task.lr=-1, seed 0: task LocalSGD: lr must be"),
        (Sweep(grid={"cohrot": [1]}), "Did you mean 'cohort'?"),
        (Sweep(strategies=["FedAvg", "FedAvg"]), "listed twice"),
        (Sweep(metric="f1"), "Say which 'f1' is best"),
        (Sweep(grid={key: list(range(200)) for key in ("cohort", "rounds")}), "limit is 10,000"),
    ],
)
def test_a_mistake_anywhere_is_refused_before_training(tmp_path, sweep, message):
    with pytest.raises(InvalidInput) as caught:
        bench(Experiment(workers=0, sweep=sweep), tmp_path / "out", plots=False)
    assert message in str(caught.value)
    assert not list(tmp_path.glob("out/runs/*"))


def test_the_table_does_not_flatter():
    def trial(seed, *losses):
        points = [
            RoundSummary(round=n, seconds=n, bytes=n * 10**6, metrics={"test": {"loss": loss}})
            for n, loss in enumerate(losses, 1)
        ]
        return Trial(strategy="a|b", setting="", seed=seed, run_dir="", reason="", history=points)

    trials = [trial(0, 3.0, 1.0, 2.0), trial(1, 3.0, 2.0, float("nan"))]
    table = Report.of(Experiment(sweep=Sweep(target=1.5)), trials).markdown()
    assert [cell.strip() for cell in table.splitlines()[2].strip("|").split(" | ")] == [
        *(r"a\|b", "2", "2.0000 (1 of 2)", "1.5000 ± 0.7071", "2.0 (1 of 2)"),
        *("3.0 ± 0.0", "3.00 ± 0.00"),
    ]


def test_all_runs_of_a_sweep_fork_their_workers_from_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr(executors.Processes, "_kept", None)
    before, servers = psutil.Process().children(), set()

    def look(event):
        if isinstance(event, events.RoundCompleted):
            servers.update(set(psutil.Process().children()) - set(before))

    changes = {"workers": 2, "sweep.seeds": [0, 1, 2]}
    bench(SMALL.changed(changes), tmp_path, plots=False, watcher=lambda title: [look])
    assert [server.is_running() for server in servers] == [False]


def test_a_data_path_need_not_be_utf_8(tmp_path):
    (path := tmp_path / os.fsdecode(b"z\xfcrich.csv")).write_text("x,y\n" + "1,a\n2,b\n" * 10)
    data = {"source": str(path), "label": "y", "clients": 2}
    report = bench(Experiment(data=data, rounds=1, workers=0), tmp_path / "out", plots=False)
    assert [run.reason for run in report.runs] == ["completed"]
