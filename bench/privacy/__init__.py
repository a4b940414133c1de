"""Privacy: `python -m bench privacy [audit | accuracy | secure | dpsgd | hospitals] [options]`."""

import argparse
import json

from bench.machine import RESULTS, hardware
from bench.privacy import accuracy, audit, dpsgd, hospitals, secure


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench privacy")
    parts = parser.add_subparsers(dest="part", required=True)
    for module in (audit, accuracy, secure, dpsgd, hospitals):
        name = module.__name__.rpartition(".")[2]
        part = parts.add_parser(name, help=(module.__doc__ or "").partition("\n")[0])
        module.add_options(part)
        part.set_defaults(measure=module.measure)
    options = parser.parse_args(argv)
    print(hardware())
    rows, passed = options.measure(options)
    RESULTS.mkdir(exist_ok=True)
    report = {"hardware": hardware(), "passed": passed, "rows": rows}
    (RESULTS / f"privacy-{options.part}.json").write_text(json.dumps(report, indent=1))
    return 0 if passed else 1
