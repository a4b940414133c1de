"""Real sites on loopback: a crowd of clients, a large model, and a round beside Flower's.

`large` needs about 14 GB of memory and 15 GB of disk. `rounds` needs FEDCORE_DATA, and root for
Flower's network namespace.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

from bench.machine import RESULTS, hardware
from bench.network import crowd, large, rounds


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench network", description=__doc__)
    parser.add_argument("parts", nargs="*", help="crowd, large or rounds (default: all)")
    parser.add_argument("--clients", type=int, default=1000, help="in the crowd")
    parser.add_argument("--gib", type=float, default=2.5, help="the large model's size")
    arguments = parser.parse_args(argv)
    parts: dict[str, Callable[[], dict[str, Any]]] = {
        "crowd": lambda: crowd.measure(arguments.clients),
        "large": lambda: large.measure(arguments.gib),
        "rounds": rounds.measure,
    }
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"There is no part {unknown.pop()!r}. Choose from: {', '.join(parts)}.")
    print(hardware())
    RESULTS.mkdir(exist_ok=True)
    met = True
    for name in arguments.parts or parts:
        figures = parts[name]()
        print(f"\n{name}", *(f"  {key:<34}{value}" for key, value in figures.items()), sep="\n")
        (RESULTS / f"network-{name}.json").write_text(json.dumps(figures, indent=2))
        met &= figures["target met"]
    return 0 if met else 1
