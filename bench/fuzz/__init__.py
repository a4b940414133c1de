"""`python -m bench fuzz`: coverage-guided fuzzing of the codec's decoder. It needs atheris."""

import argparse
import importlib.util
import subprocess
import sys

from bench.machine import RESULTS


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench fuzz", description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args(argv)
    if not importlib.util.find_spec("atheris"):
        print("This needs atheris. Run: pip install atheris", file=sys.stderr)
        return 2
    corpus = RESULTS / "fuzz"
    corpus.mkdir(parents=True, exist_ok=True)
    flags = [f"-max_total_time={options.seconds}", "-timeout=10", f"-artifact_prefix={corpus}-"]
    # libFuzzer takes over its process, with its signals and its exit.
    command = [sys.executable, "-m", "bench.fuzz.decoder", str(corpus), "-max_len=2048", *flags]
    return subprocess.run(command).returncode
