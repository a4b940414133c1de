"""A make-believe accelerator with two cards, "fake:0" and "fake:1", for machines that have none.

It holds real values in host memory and keeps CUDA's rules: tensors of two devices do not mix, each
thread has a current card, each card has its generator, and backward passes run on the card's own
thread. `backend.like_mps` takes away what MPS lacks: float64, streams, `set_device` and a card.

It cannot show a race between streams, a kernel that CUDA lacks, a branch on the name "cuda", or any
speed. It has no recurrent layers and no sparse tensors.

A process cannot unload it, so it is only ever loaded into a new one:

    python -m tests.devices.fake -m pytest tests/devices/accelerated
"""

import hashlib
import os
import subprocess
import tempfile
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).parents[3]
_SOURCE = Path(__file__).with_name("backend.cpp")


def environment():
    """Variables under which `import torch` loads the device, in workers too."""
    folder = _built()
    path = [str(folder), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"PYTHONPATH": os.pathsep.join(path), "FAKE_DEVICE_LIBRARY": str(folder / "backend.so")}
    return os.environ | added


def _built():
    """A folder with the library, and the entry point by which torch finds a backend."""
    key = hashlib.sha256(_SOURCE.read_bytes() + metadata.version("torch").encode()).hexdigest()
    folder = ROOT / ".fake_device_cache" / key[:16]
    if (library := folder / "backend.so").exists():
        return folder
    (package := folder / "fake_device-0.dist-info").mkdir(parents=True, exist_ok=True)
    (package / "METADATA").write_text("Name: fake-device\nVersion: 0\n")
    entry = f"[torch.backends]\nfake = {__name__}.backend:register\n"
    (package / "entry_points.txt").write_text(entry)
    torch = Path(util.find_spec("torch").origin).parent
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        made = Path(scratch, library.name)
        compiling = ["g++", "-std=c++20", "-shared", "-fPIC", "-isystem", torch / "include"]
        linking = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
        subprocess.run([*compiling, _SOURCE, "-o", made, *linking], check=True)
        made.replace(library)
    return folder
