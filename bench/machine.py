"""What every benchmark needs to know of the machine: its hardware, data and peers' venvs."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

RESULTS = Path(__file__).parent / "results"
_PEERS = Path(__file__).parent / ".peers"


def hardware() -> str:
    """One line to print beside a figure."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.machine()
    return f"{os.cpu_count()} cores of {processor}, Python {platform.python_version()}"


def data_folder(name: str) -> Path:
    """The folder of one public data set under `FEDCORE_DATA`."""
    folder = Path(os.environ.get("FEDCORE_DATA", "data")) / name
    if not folder.is_dir():
        sys.exit(f"{folder} is missing. Set FEDCORE_DATA to the folder that holds {name}/.")
    return folder


def peer_python(name: str, *requirements: str, base: str | None = None) -> Path:
    """The interpreter of a peer's own venv, which `base` or this Python makes on first use."""
    venv = _PEERS / name
    python, done = venv / "bin" / "python", venv / "installed"
    if not done.exists() or done.read_text().split() != list(requirements):
        constraints = Path(__file__).parent.parent / "constraints.txt"
        subprocess.run([base or sys.executable, "-m", "venv", venv], check=True)
        for batch in (["torch"], requirements):
            install = [str(python), "-m", "pip", "install", "-q", "-c", str(constraints), *batch]
            subprocess.run(install, check=True)
        done.write_text("\n".join(requirements))
    return python


def tree_memory(root: psutil.Process) -> int:
    """Bytes held by a process and its descendants, with each shared page counted once (PSS)."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
