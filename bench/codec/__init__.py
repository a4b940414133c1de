"""`python -m bench codec`: sizes and speeds on real weights and updates, beside other codecs."""

import argparse
import importlib.util
import subprocess
from pathlib import Path

from bench.codec import workloads
from bench.machine import peer_python

_ROOT = Path(__file__).parent.parent.parent


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench codec", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--repeats", type=int, default=5, help="the best of these counts")
    parser.add_argument("--device", help="time copies to and from this device instead")
    options = parser.parse_args(argv)
    if options.device:
        from bench.codec import device

        return device.compare(options.device, options.only, options.repeats)
    if not all(map(importlib.util.find_spec, ["zipnn", "blosc2"])):
        # All codecs take turns in one process, so it is the peers' venv that runs them.
        python = peer_python(
            "codecs", "zipnn==0.5.*", "blosc2", "psutil", "-e", str(_ROOT.resolve())
        )
        return subprocess.run([python, "-m", "bench", "codec", *argv], cwd=_ROOT).returncode
    from bench.codec import host

    return host.compare(options.only, options.repeats)
