"""`python -m bench huggingface [resume | memory]`: what the HuggingFace examples cost."""

import argparse
import tempfile
from pathlib import Path

from bench.machine import data_folder, hardware


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench huggingface", epilog="Further options go to the Banking77 example."
    )
    parser.add_argument("only", nargs="?", choices=["resume", "memory"])
    # argparse would take the value of an option that it does not know for `only`.
    own = 1 if argv and (argv[0] in ("-h", "--help") or not argv[0].startswith("-")) else 0
    arguments, flags = parser.parse_args(argv[:own]), argv[own:]
    print(hardware())
    met = []
    if arguments.only != "memory":
        from bench.huggingface.resume import killed_and_resumed

        with tempfile.TemporaryDirectory() as folder:
            found = killed_and_resumed(
                Path(folder), "--data", str(data_folder("banking77")), *flags
            )
        print(f"Never stopped: {found.whole}")
        print(f"Killed after round {found.killed_after}, and resumed: {found.resumed}")
        print(f"Trainable weights: {found.trainable:,} bytes; checkpoint: {found.checkpoint:,}")
        met += [found.whole == found.resumed, found.checkpoint < 2 * found.trainable]
    if arguments.only != "resume":
        from bench.huggingface.memory import footprint

        one, two = (footprint(data_folder("shakespeare"), workers) for workers in (1, 2))
        for workers, each in enumerate((one, two), 1):
            print(
                f"{workers} worker(s): {each.weights / 1e6:.1f} MB of weights, "
                f"{each.total / 1e6:.0f} MB in all (base model: {each.base / 1e6:.1f} MB)"
            )
        met.append(two.weights - one.weights < two.base / 2)
    return 0 if all(met) else 1
