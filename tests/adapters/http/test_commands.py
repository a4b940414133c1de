"""`fedcore serve` and `fedcore join`, as hospitals would run them."""

import json
import os
import random
import signal
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from safetensors.torch import load_file

from fedcore import events, open_run
from fedcore.cli import main
from fedcore.weights import weights_sha256
from fedcore_adapters.http import Credentials
from fedcore_adapters.http.tls import Bundle
from tests.adapters.http import rig as small
from tests.adapters.http.namespaces import Network, heal, partition
from tests.adapters.http.rig import until

HOSPITALS = ("cleveland", "hungary", "long-beach", "zurich")
EXPERIMENT = """
rounds = 7
strategy = "Scaffold"
model = { name = "mlp", hidden = [16] }
task = "gated:Gated"
workers = 0
[data]
source = "*.csv"
label = "ill"
"""
GATED = '''
import os, pathlib, time
from fedcore.training import LocalSGD

class Gated(LocalSGD):
    """Stops in a round for as long as a file says so, so that faults strike at a known time."""

    def train(self, model, data, config, context):
        gate = pathlib.Path(os.environ.get("GATES", "none"), f"{context.client}-{context.round}")
        if gate.exists():
            gate.with_suffix(".reached").touch()
        while gate.exists():
            time.sleep(0.05)
        return super().train(model, data, config, context)
'''


@pytest.fixture
def folder(tmp_path, monkeypatch):
    draw = random.Random(0)
    for place, name in enumerate(HOSPITALS):
        people = [(draw.gauss(50 + 3 * place, 9), draw.gauss(130, 15)) for _ in range(60 + place)]
        lines = [f"{a:.0f},{p:.0f},{'yes' if a + p > 185 else 'no'}" for a, p in people]
        (tmp_path / f"{name}.csv").write_text("\n".join(["age,pressure,ill", *lines]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_four_hospitals_end_with_the_simulations_bytes_through_three_faults(folder, capsys):
    (folder / "heart.toml").write_text(EXPERIMENT)
    (folder / "gated.py").write_text(GATED)
    (gates := folder / "gates").mkdir()
    for gate in ("cleveland-2", "hungary-4", "zurich-6"):
        (gates / gate).touch()
    assert main(["run", "heart.toml", "--json", "--run-dir", "simulated"]) == 0
    simulated = json.loads(capsys.readouterr().out)
    assert main(["credentials", "keys", "--hosts", Network.HUB, "--sites", *HOSPITALS]) == 0

    with Network() as network:
        machines = {name: network.machine() for name in HOSPITALS}
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}

        def fedcore(machine, name, *words):
            command = [sys.executable, "-m", "fedcore", *words, "heart.toml", "--json"]
            env = {**environment, "GATES": str(gates)}
            return machine.start(*command, log=folder / f"{name}.log", env=env)

        def serve():
            flags = ["--credentials", "keys/coordinator", "--mutual-tls", "--run-dir", "served"]
            flags += ["--host", Network.HUB, "--patience", "600", "--heartbeat", "0.5"]
            return fedcore(network.hub, "coordinator", "serve", *flags)

        def join(name):
            flags = ["--bundle", f"keys/sites/{name}.pem", "--state-dir", f"{name}-state"]
            return fedcore(machines[name], name, "join", f"https://{Network.HUB}:8443", *flags)

        def reached(gate):
            until((gates / f"{gate}.reached").exists, 400)
            return gates / gate

        def complaints(name):
            return (folder / f"{name}.log").read_text().count("No answer from")

        coordinator, sites = serve(), {name: join(name) for name in HOSPITALS}

        gate, before = reached("cleveland-2"), complaints("cleveland")
        partition(machines["cleveland"])
        gate.unlink()
        until(lambda: complaints("cleveland") > before)
        time.sleep(1)
        heal(machines["cleveland"])

        gate = reached("hungary-4")
        sites["hungary"].send_signal(signal.SIGKILL)
        gate.unlink()
        sites["hungary"] = join("hungary")

        gate = reached("zurich-6")
        visible = b"".join(Path(f"/proc/{s.pid}/cmdline").read_bytes() for s in sites.values())
        coordinator.send_signal(signal.SIGKILL)
        coordinator.wait()
        gate.unlink()
        coordinator = serve()

        processes = [coordinator, *sites.values()]
        ends = [json.loads(process.communicate(timeout=400)[0]) for process in processes]

    assert [end["weights_sha256"] for end in ends] == [simulated["weights_sha256"]] * 5
    assert ends[0]["metrics"] == simulated["metrics"]
    with open_run("served") as store:
        assert [event.round for event in store.events(events.RunStarted)] == [0, 5]
        assert len(store.events(events.UpdateAccepted)) == 4 * 7
    visible += b"".join(log.read_bytes() for log in folder.glob("*.log"))
    for name in HOSPITALS:
        assert Bundle.read(folder / f"keys/sites/{name}.pem").token.encode() not in visible


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def test_a_site_trains_and_tests_on_a_table_of_its_own(folder, port, capsys):
    Credentials("keys").issue(sites=["st-mary"])
    serve = ["serve", "--credentials", "keys", "--port", port, "--run-dir", "served"]
    serve += ["--data", "cleveland.csv", "--label", "ill", "--rounds", "2", "--workers", "0"]
    join = ["join", f"https://localhost:{port}", "--bundle", "keys/sites/st-mary.pem"]
    join += ["--data", "zurich.csv", "--label", "ill", "--workers", "0"]
    assert main([*join, "--patience", "0.2"]) == 2
    assert "--preprocessing" in capsys.readouterr().err
    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(main, [*serve, "--wait", "60", "--write-preprocessing", "p.json"])
        until(lambda: serving.done() or (folder / "served").exists())
        watch = ("", (folder / "keys" / "watch.token").read_text().strip())
        tls = ssl.create_default_context(cafile="keys/coordinator/ca.pem")
        page = httpx.get(f"{join[1]}/watch/", auth=watch, verify=tls, trust_env=False, timeout=60)
        assert page.raise_for_status().headers["content-type"].startswith("text/html")
        assert main([*join, "--preprocessing", "p.json"]) == serving.result() == 0
    with open_run("served") as store:
        assert {event.examples for event in store.events(events.UpdateAccepted)} <= {50, 51}
        tested = {(event.client, event.split) for event in store.events(events.MetricRecorded)}
        assert {("st-mary", "test"), (None, "test")} <= tested


def own_federation(coordinator):
    return small.federation(coordinator.sites, coordinator)


def own_site():
    in_process = small.executors.InProcess()
    model, data = small.net(), small.data_of("east")
    return {"task": small.TASK, "model": model, "data": data, "executor": in_process}


def test_both_commands_take_a_function_and_a_token_from_the_environment(
    folder, port, capsys, monkeypatch
):
    Credentials("keys").issue(sites=["east"])
    monkeypatch.setenv("FEDCORE_TOKEN", Bundle.read(folder / "keys/sites/east.pem").token)
    serve = ["serve", f"{__name__}:own_federation", "--credentials", "keys", "--port", port]
    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(main, [*serve, "--plain", "--json", "--wait", "60"])
        join = ["join", f"http://localhost:{port}", f"{__name__}:own_site", "--json"]
        join += ["--save", "final.safetensors"]
        assert main(join) == serving.result() == 0
    expected = weights_sha256(small.simulate(["east"]).weights)
    assert capsys.readouterr().out.count(expected) == 2
    assert weights_sha256(load_file("final.safetensors")) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["serve", "--credentials", "nowhere"], "fedcore credentials"),
        (["serve", "--credentials", "keys", "--plain", "--host", "192.0.2.1"], "Plain HTTP"),
        (["serve", "--credentials", "keys", "--plain", "--mutual-tls"], "need a certificate"),
        (["serve", "--credentials", "keys", "--port", "70000"], "Cannot listen"),
        (["join", "https://localhost"], "FEDCORE_TOKEN"),
        (["join", "https://localhost", "--bundle", "zurich.csv"], "not a site's bundle"),
    ],
)
def test_bad_input_is_named(folder, capsys, words, message):
    Credentials("keys").issue(sites=["east"])
    assert main(words) == 2
    assert message in capsys.readouterr().err
