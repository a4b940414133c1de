"""Each tracker, and how its own client reads it back, as lists of (round, value) by name."""

import csv
import json
import subprocess
import sys
from collections import defaultdict

from fedcore_adapters import trackers


def curves(points):
    found = defaultdict(list)
    for name, round, value in points:
        found[name].append((int(round), float(value)))
    return dict(found)


def read_csv(place):
    with (place / "m.csv").open(newline="", encoding="utf-8") as file:
        return curves((row["metric"], row["round"], row["value"]) for row in csv.DictReader(file))


def read_jsonl(place):
    rows = map(json.loads, (place / "m.jsonl").read_bytes().splitlines())
    return curves(
        (name, row["round"], "nan" if value is None else value)
        for row in rows
        for name, value in row.items()
        if "/" in name
    )


def read_tensorboard(place):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder,) = (place / "tb").iterdir()
    # Purging would hide a doubled point.
    reader = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    tags = reader.Tags()["scalars"]
    return curves((tag, each.step, each.value) for tag in tags for each in reader.Scalars(tag))


def mlflow_runs(place):
    from mlflow import MlflowClient

    client = MlflowClient((place / "mlruns").as_uri())
    return client, client.search_runs([client.get_experiment_by_name("fedcore").experiment_id])


def read_mlflow(place):
    client, (run,) = mlflow_runs(place)
    histories = (client.get_metric_history(run.info.run_id, name) for name in run.data.metrics)
    return curves((each.key, each.step, each.value) for history in histories for each in history)


def read_wandb(place):
    (file,) = place.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    records = map(json.loads, printed.splitlines())
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    return curves((k, row["_step"], v) for row in rows for k, v in row.items() if k[0] != "_")


KINDS = {
    "csv": (lambda place: trackers.CSV(place / "m.csv"), read_csv),
    "jsonl": (lambda place: trackers.JSONLines(place / "m.jsonl"), read_jsonl),
    "tensorboard": (lambda place: trackers.TensorBoard(place / "tb"), read_tensorboard),
    "mlflow": (lambda place: trackers.MLflow((place / "mlruns").as_uri()), read_mlflow),
    "wandb": (lambda place: trackers.WandB(place), read_wandb),
}
FILES = {"csv": "m.csv", "jsonl": "m.jsonl", "tensorboard": "tb/*/*"}
