"""Run `fedcore` commands side by side, each in a process that is forked after one import of torch.

    python -m bench.hospitals.commands FOLDER '[["serve", ...], ["join", ...]]'

Command N prints into N.out and N.log in the folder. The first to fail ends them all.
"""

import importlib
import json
import multiprocessing
import os
import sys
from multiprocessing.connection import wait
from pathlib import Path

from fedcore.cli import main


def _run(words: list[str], output: Path) -> None:
    for descriptor, suffix in ((1, ".out"), (2, ".log")):
        os.dup2(os.open(output.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.exit(main(words))


if __name__ == "__main__":
    for name in ("serve", "join"):
        importlib.import_module(f"fedcore_adapters.http.commands.{name}")
    forking, folder, running = multiprocessing.get_context("fork"), Path(sys.argv[1]), {}
    for number, command in enumerate(json.loads(sys.argv[2])):
        process = forking.Process(target=_run, args=(command, folder / str(number)), daemon=True)
        process.start()
        running[process.sentinel] = process, folder / f"{number}.log"
    while running:
        process, log = running.pop(next(each for each in wait(running) if isinstance(each, int)))
        process.join()
        if process.exitcode:
            sys.exit(log.read_text())
