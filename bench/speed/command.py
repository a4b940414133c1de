"""Seconds a round, memory and time to the first round, of fedcore, its peers and a plain loop.

The peers go into venvs of their own. BlazeFL needs `python3.14t` on the path, and is skipped
without it.

The exit status is 1 if runners disagree, if one that is no peer fails, or on a regression.
"""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from bench.machine import RESULTS
from bench.speed.compare import changes
from bench.speed.race import Race
from bench.speed.report import plot, report
from bench.speed.results import Results, disagreements
from bench.speed.runners import RUNNERS
from bench.speed.workloads import WORKLOADS


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.compare:
        return _compare(*options.compare)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none.")
    results = Race(**{name: getattr(options, name) for name in Race.__struct_fields__}).run()

    faults = disagreements(results)
    text = "\n\n".join([report(results), *faults])
    out: Path = options.out
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    out.with_suffix(".md").write_text(f"{text}\n")
    print(f"{text}\n\nThe results are in {out}.")
    if importlib.util.find_spec("matplotlib") is None:
        print("There is no plot, as that needs matplotlib: install the plots extra.")
    elif any(results.figures.values()):
        plot(results, out.with_suffix(".png"))
    failed = any(RUNNERS[name.split()[0]].requirement is None for name in results.skipped)
    return int(bool(faults) or failed)


def _compare(old: Results, new: Results) -> int:
    if (old.hardware, old.device) != (new.hardware, new.device):
        print(f"These are from different machines:\n  {old.hardware}\n  {new.hardware}")
    found = list(changes(old, new))
    if not found:
        print("The two results share no workload that fedcore ran, so nothing can be compared.")
        return 2
    print(*found, sep="\n")
    return int(any(change.regressed for change in found))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench speed", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--runners", nargs="+", choices=RUNNERS, help="each runs all the workloads that it can")
    add("--repeats", type=_at_least(1), help="default: 2, and 1 for Flower and BlazeFL")
    add("--rounds", type=_at_least(3), help="the first is not timed, nor the first repeat's last")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--pfl-processes", type=_at_least(1), help="default: one a core if clients train, else 1")
    add("--out", type=Path, default=RESULTS / "speed.json", help="a .md and a .png go beside it")
    add("--compare", nargs=2, type=_results, metavar=("OLD.json", "NEW.json"))
    return parser


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"give a whole number of at least {least}")
        return int(text)

    return number


def _results(path: str) -> Results:
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=Results)
    except (OSError, msgspec.DecodeError) as error:
        raise argparse.ArgumentTypeError(
            f"{path} is no result of this benchmark: {error}"
        ) from None
