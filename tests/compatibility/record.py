"""How `release-0.1.0/` was made: `python -m tests.compatibility.record FOLDER`, on that release.

Those files stand for what users have stored, so never make them again. A later release that adds a
format gets a folder of its own.
"""

import inspect
import json
import pkgutil
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from importlib import import_module
from pathlib import Path

from msgspec import msgpack
from safetensors.torch import save_file

import fedcore
import fedcore_adapters
from fedcore.harness import Experiment, Predictor, export, federation
from fedcore_adapters.http import Credentials
from tests.compatibility import deployment, programs, surface

_WHOLE_MODULES = ["errors", "seeds", *(f"ports.{name}" for name in fedcore.ports.__all__)]
_IN_THE_MANUAL = {
    "fedcore.work.runner": ["Runner"],
    "fedcore.work.pickling": ["dumps"],
    "fedcore.work.messages": ["encode", "decode"],
    "fedcore.work.client": ["Observer"],
    "fedcore.weights": ["Layout", "Specs", "TensorSpec", "Weights", "weights_sha256"],
    "fedcore_adapters.kubernetes": ["KubernetesPlatform"],
    "fedcore_adapters.slurm": ["SlurmPlatform"],
    "fedcore_adapters.torchrun": ["TorchrunPlatform"],
}


def public_names():
    names = dict(_IN_THE_MANUAL)
    for name in _WHOLE_MODULES:
        module = import_module(f"fedcore.{name}")
        names[module.__name__] = [
            key
            for key, value in vars(module).items()
            if key[0] != "_" and callable(value) and value.__module__ == module.__name__
            if inspect.isclass(value) or inspect.isfunction(value)
        ]
    for package in (fedcore, fedcore_adapters):
        inner = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for name in [package.__name__, *(each.name for each in inner)]:
            if hasattr(module := import_module(name), "__all__"):
                names[name] = module.__all__
    return {
        f"{module}:{name}": surface.describe(getattr(import_module(module), name))
        for module in sorted(names)
        for name in sorted(names[module])
    }


def runs():
    for name, settings in programs.RUNS.items():
        folder = Path("runs", name)
        half = programs.federation(run_dir=folder, stopping=programs.Halfway(), **settings())
        half.run().store.close()
        save_file(programs.federation(**settings()).run().weights, f"{folder}.safetensors")
    copy = {"run_dir": "scratch", "storage": str(Path("remote").absolute())}
    half = programs.federation(stopping=programs.Halfway(), **copy, **programs.RUNS["scaffold"]())
    half.run().store.close()
    shutil.rmtree("scratch")


def served(settings, options=None, **serving):
    with deployment.coordinating(settings, **serving) as (url, run), ThreadPoolExecutor() as pool:
        sites = pool.submit(deployment.join_all, url, settings, *[options] * bool(options))
        run.run().store.close()
        sites.result()


def sites():
    credentials = Credentials("credentials")
    credentials.issue(sites=[*programs.SITES, "revoked"], days=3650)
    credentials.revoke("revoked")
    served(
        {"run_dir": "served", "stopping": programs.Halfway(), **programs.SERVED["scaffold"]()},
        lambda site: {"bundle": credentials.bundle(site), "state_dir": Path("site-state", site)},
        tokens=credentials.tokens,
        certificate=credentials.certificate,
        client_ca=credentials.ca,
    )


def transcript():
    exchanges = []

    def recording(app):
        async def record(scope, receive, send):
            seen = {"method": scope["method"], "path": scope["path"], "sent": b"", "answer": b""}

            async def receiving():
                seen["sent"] += (message := await receive()).get("body", b"")
                return message

            async def sending(message):
                seen.setdefault("status", message.get("status"))
                seen["answer"] += message.get("body", b"")
                await send(message)

            await app(scope, receiving, sending)
            if (b"authorization", b"Bearer token-of-east") in scope["headers"]:
                exchanges.append(seen)

        return record

    for settings in programs.SERVED.values():
        served({"rounds": 2, **settings()}, wrap=recording)
    Path("http.msgpack").write_bytes(msgpack.encode(exchanges))


def experiment():
    lines = ["age,ward,note,outcome"]
    for row in range(60):
        age, ward = 30 + row * 7 % 50, ["east", "north", "south"][row % 3]
        note = f"case {row} came in {'very weak' if age > 55 else 'walking and well'} today"
        lines.append(f"{age if row % 13 else ''},{ward},{note},{'ill' if age > 55 else 'well'}")
    Path("patients.csv").write_text("\n".join(lines) + "\n")
    table = {
        "data": {"source": "patients.csv", "label": "outcome", "clients": 3},
        "model": {"name": "mlp", "hidden": [2]},
        "strategy": "FedAdam",
        "platform": "tests.compatibility.programs:Anonymous",
        "rounds": 5,
        "quorum": 2,
        "workers": 0,
    }
    federation(Experiment.of(table), run_dir="experiment").run().store.close()
    predictor = Predictor(export("experiment", "export").path)
    inputs = predictor.preprocessing.encode_file("patients.csv")
    expected = {
        "experiment": table,
        "outputs": predictor.model(inputs).tolist(),
        "labels": predictor.predict_file("patients.csv"),
    }
    Path("export", "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    (place := Path(sys.argv[1])).mkdir()
    with chdir(place):
        api = {"names": public_names(), "flags": surface.flags()}
        Path("api.json").write_text(json.dumps(api) + "\n")
        for record in (runs, sites, transcript, experiment):
            record()
        for lock in Path().rglob("*.lock"):
            lock.unlink()
