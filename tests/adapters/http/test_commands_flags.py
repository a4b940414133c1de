"""Every flag of `serve` and `join` changes what the command would do, or is said to have no effect.

Each command runs up to where it would use the network, and all that it would take there is noted.
"""

import dataclasses
import re
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, Federation, executors
from fedcore.data import load
from fedcore.errors import InvalidInput
from fedcore.harness import Experiment, export, federation, registry
from fedcore.training import LocalSGD
from fedcore.weights import weights_sha256
from fedcore_adapters.http import Coordinator, Credentials, RunOffer
from fedcore_adapters.http.commands import join, serve

COMMANDS = {"serve": serve, "join": join}
SCHEMA = """label = "y"
[columns]
age = { mean = 50, std = 9 }
ward = { mean = 2, std = 1 }
y = [0, 1]
"""
VALUES = {
    "--evaluate": "model.safetensors",
    "--labels": "ward",
    "--group": "ward",
    "--numeric": "id",
    "--image-size": "8",
    "--data": "b.csv",
    "--test": "b.csv",
    "--label": "ward",
    "--clients": "3",
    "--partition": "quantity",
    "--ignore": "age",
    "--categorical": "ward",
    "--task": "regression",
    "--separator": ",",
    "--decimal": ".",
    "--encoding": "cp1252",
    "--header": "true",
    "--sheet": "1",
    "--missing": "-9",
    "--dates": "day-first",
    "--model": "linear",
    "--strategy": "FedAdam",
    "--rounds": "3",
    "--cohort": "1",
    "--lr": "0.5",
    "--epochs": "2",
    "--batch-size": "3",
    "--seed": "1",
    "--workers": "0",
    "--executor": "InProcess",
    "--device": "cpu",
    "--set": "threads=2",
    "--privacy": "LocalDP",
    "--epsilon": "2",
    "--delta": "1e-6",
    "--clip": "2",
    "--credentials": "other",
    "--schema": "other.toml",
    "--host": "localhost",
    "--port": "1",
    "--certificate": "c.pem",
    "--key": "k.pem",
    "--patience": "99",
    "--wait": "1",
    "--heartbeat": "1",
    "--write-preprocessing": "written.json",
    "--run-dir": "elsewhere",
    "--bundle": "keys/sites/client-1.pem",
    "--ca": "c.pem",
    "--policy": "policy.toml",
    "--preprocessing": "other.json",
    "--client": "client-1",
    "--state-dir": "elsewhere",
    "--proxy": "http://localhost:1",
    "--save": "written.json",
}
PRIVATE = ["--privacy", "LocalDP", "--epsilon", "1", "--delta", "1e-5", "--clip", "1"]
REPORTING = {"--json", "--profile", "--save", "--strict"}
"""These act on what comes back from the network, so the tests of whole runs hold them."""
REFUSALS = {
    "--image-size": "for a folder of images",
    "--labels": "lacks 'ward'",
    "--data": "has no client",
    "--label": "lacks 'ward'",
    "--schema": "schema",
    "--preprocessing": "preprocessing",
    "--seed": "preprocessing differs",
}


class Reached(BaseException):
    pass


def shown(value):
    """A value with all that lies inside it."""
    if isinstance(value, nn.Module):
        return weights_sha256(value.state_dict())
    if isinstance(value, TensorDataset):
        return [each.tolist() for each in value.tensors]
    if isinstance(value, ClientData):
        return shown(value.train), shown(value.test)
    if isinstance(value, dict):
        return {key: shown(item) for key, item in value.items()}
    if isinstance(value, Coordinator):
        inner = value._config.timing, value._executor, value.insecure
        return shown((*inner, value.sites, value.description))
    return re.sub(r"0x[0-9a-f]+", "", repr(value))


def own_federation(coordinator):
    return Federation(
        LocalSGD(), nn.Linear(2, 2), coordinator.sites, rounds=1, executor=coordinator
    )


def own_site():
    (rows,) = load("a.csv", label="y", clients=1).clients.values()
    model = (
        nn.Linear(2, 2).requires_grad_(False).apply(lambda m: [p.zero_() for p in m.parameters()])
    )
    return {"task": LocalSGD(), "model": model, "data": rows, "executor": executors.InProcess()}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    for name, step in (("a", 7), ("b", 11)):
        lines = (f"{30 + n * step % 40},{n % 3},{n % 2},{n + 1}" for n in range(30))
        (folder / f"{name}.csv").write_text("\n".join(["age,ward,y,id", *lines]))
    for name, table in (("own", "a.csv"), ("other", "b.csv")):
        fitted = load(folder / table, label="y").preprocessing
        (folder / f"{name}.json").write_text(fitted.to_json())
    (folder / "schema.toml").write_text(SCHEMA)
    (folder / "other.toml").write_text(SCHEMA.replace("50", "60"))
    data = {"source": str(folder / "a.csv"), "label": "y", "clients": 1}
    federation(Experiment(data=data, rounds=1, workers=0), run_dir=folder / "past").run()
    export(folder / "past", folder / "model.safetensors")
    (folder / "study.toml").write_text('[study]\njob = "describe"')
    (folder / "policy.toml").write_text("min_rows = 2")
    Credentials(folder / "keys").issue(sites=["client-0", "client-1"])
    Credentials(folder / "other").issue(sites=["2"])
    return folder


@pytest.fixture
def attempt(files, monkeypatch, capsys):
    """Gives what a command would take to the network, or None if it refuses, and what it said."""
    noted = {}

    @contextmanager
    def listening(coordinator, **settings):
        noted.update(settings)
        yield "https://localhost"

    def run(federation):
        noted.update({f.name: getattr(federation, f.name) for f in dataclasses.fields(federation)})
        noted["model"] = str(federation.model), federation.seed
        # The other assets record what was asked for, whether or not it is used.
        noted["assets"] = (federation.assets or {}).get("preprocessing.json")
        raise Reached

    def conduct(study, **settings):
        noted.update(settings)
        raise Reached

    async def joining(url, setup=None, **settings):
        noted.update(settings)
        if setup is not None:
            noted.update(
                setup(RunOffer(client="0", description=offered, policy=settings["policy"]))
            )
            noted["preprocessing"] = setup.run.rows.data.preprocessing
        raise Reached

    def call(words, description={}):  # noqa: B006
        nonlocal offered
        offered = description
        noted.clear()
        shutil.rmtree("run", ignore_errors=True)
        Path("written.json").unlink(missing_ok=True)
        try:
            COMMANDS[words[0]].main(words[1:])
        except InvalidInput as error:
            return None, str(error)
        except Reached:
            return shown(
                noted | {"written": Path("written.json").exists()}
            ), capsys.readouterr().err

    offered = {}
    monkeypatch.chdir(files)
    monkeypatch.setattr(registry, "entry_points", cache(registry.entry_points))
    monkeypatch.setattr(serve, "serve", listening)
    monkeypatch.setattr(Federation, "run", run)
    monkeypatch.setattr(serve.StudyFile, "conduct", conduct)
    monkeypatch.setattr(join, "join", joining)
    call.noted = noted
    return call


SERVE = ["serve", "--credentials", "keys", "--run-dir", "run"]
JOIN = ["join", "https://localhost", "--bundle", "keys/sites/client-0.pem", "--state-dir", "state"]
TABLE = ["--data", "a.csv", "--label", "y"]
WAYS = {
    "serve a sample": [*SERVE, *TABLE],
    "serve a schema": [*SERVE, "--schema", "schema.toml"],
    "serve a function": [*SERVE, f"{__name__}:own_federation"],
    "serve a study": [*SERVE, "study.toml"],
    "join by a schema": [*JOIN, "--data", "a.csv"],
    "join by a preprocessing": [*JOIN, "--data", "a.csv", "--preprocessing", "own.json"],
    "join a rehearsal": [*JOIN, *TABLE],
    "join by a function": [*JOIN, f"{__name__}:own_site"],
}


@pytest.mark.parametrize("way", WAYS)
def test_every_flag_takes_effect_or_says_that_it_does_not(way, attempt):
    base, description = WAYS[way], {}
    if way == "join by a schema":
        attempt(WAYS["serve a schema"])
        description = attempt.noted["executor"].description
    usage = COMMANDS[base[0]]._parser().format_usage()
    flags = dict(re.findall(r"(--[\w-]+)( \w| \{)?", usage))
    assert len(flags) > 35
    usual, private = (attempt([*base, *more], description)[0] for more in ([], PRIVATE))
    assert None not in (usual, private), attempt([*base, *PRIVATE], description)
    assert attempt(base, description)[0] == usual
    wrong = {}
    for flag in flags.keys() - REPORTING:
        more, before = (PRIVATE, private) if flag in PRIVATE[2:] else ([], usual)
        given = PRIVATE if flag == "--privacy" else [flag, *([VALUES[flag]] if flags[flag] else [])]
        after, said = attempt([*base, *more, *given], description)
        name = {"--set": "threads", "--labels": "--label"}.get(flag, flag)
        disowned = re.search(rf"^No effect.*[:,] {name}[,.]", said, re.MULTILINE)
        if after is None:
            if not re.search(REFUSALS.get(flag, "^$"), said):
                wrong[flag] = said
        elif (after == before) != bool(disowned):
            wrong[flag] = said or "silent"
    assert not wrong, "\n".join(f"{flag}: {said}" for flag, said in wrong.items())
