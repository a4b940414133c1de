"""Run in Flower's venv: one SuperLink, a SuperNode for each client, and `flwr run`."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

_PROJECT = """
[project]
name = "roundtrip"
version = "1.0.0"
dependencies = []
[tool.flwr.app]
publisher = "bench"
[tool.flwr.app.components]
serverapp = "roundtrip.flower_app:server"
clientapp = "roundtrip.flower_app:client"
[tool.flwr.app.config]
folder = "{folder}"
clients = {clients}
rounds = {rounds}
"""
_CONNECTION = """
[superlink]
default = "bench"
[superlink.bench]
address = "127.0.0.1:8000"
insecure = true
"""


def main(folder: Path, clients: int, rounds: int) -> None:
    """It runs in namespaces of its own, which take the daemons with them when it ends."""
    (package := folder / "app" / "roundtrip").mkdir(parents=True)
    (package / "__init__.py").touch()
    for name in ("flower_app.py", "workload.py"):
        shutil.copy(Path(__file__).with_name(name), package)
    project = _PROJECT.format(folder=folder, clients=clients, rounds=rounds)
    (package.parent / "pyproject.toml").write_text(project)
    (Path.home() / ".flwr").mkdir()
    (Path.home() / ".flwr" / "config.toml").write_text(_CONNECTION)
    # The one pause of Flower's that can be set. The default is a second.
    os.environ.update(FLWR_SUPEREXEC_TASK_POLL_INTERVAL="0.25", OMP_NUM_THREADS="1")

    # Not to this script's own pipes, which the daemons would hold open after it has ended.
    with (log := folder / "flower.log").open("w") as file:
        _run(partial(subprocess.Popen, stdout=file, stderr=file), package.parent, clients)
    if not (folder / "ends.json").exists():
        sys.exit(f"Flower's run did not finish:\n{log.read_text()[-4000:]}")


def _run(start: Callable[[list[str]], "subprocess.Popen[Any]"], app: Path, clients: int) -> None:
    link = start(["flower-superlink", "--insecure"])
    while not _listens(8000):
        if link.poll() is not None:
            return
        time.sleep(0.5)
    for client in range(clients):
        node = ["flower-supernode", "--insecure", "--superlink", "127.0.0.1:8000"]
        data = f'data="{app.parent}/{client}.pt"'
        start([*node, "--port", str(9100 + client), "--node-config", data])
    start(["flwr", "run", str(app), "--stream"]).wait(900)


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
