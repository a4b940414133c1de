"""The Banking77 example, killed part of the way through and resumed."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from bench.huggingface.examples import FOLDER, example
from fedcore import FedcoreError, events, open_run
from fedcore.weights import size_of


class Resumption(Struct, frozen=True, kw_only=True):
    whole: str
    resumed: str
    killed_after: int
    trainable: int
    checkpoint: int
    """The bytes of every file that holds the last round, hard links counted once."""


def killed_and_resumed(folder: Path, *flags: str) -> Resumption:
    """A script with workers is killed; this process resumes its run, and also makes one whole."""
    flags, main = (*flags, "--only-federated"), example("banking_lora").main
    _, whole = main([*flags, "--workers", "0"])

    flags = (*flags, "--run-dir", str(folder))
    with subprocess.Popen([sys.executable, FOLDER / "banking_lora.py", *flags]) as script:
        try:
            while script.poll() is None and _completed(folder) < max(1, whole.rounds // 2):
                time.sleep(0.05)
        finally:
            script.kill()
    killed_after = _completed(folder)
    if script.returncode != -signal.SIGKILL or killed_after == whole.rounds:
        raise RuntimeError(f"The example ended with {script.returncode} before it was killed.")

    _, resumed = main([*flags, "--workers", "0"])
    last = [path.stat() for path in folder.rglob(f"round-{resumed.rounds:06}-*")]
    return Resumption(
        whole=whole.weights_sha256,
        resumed=resumed.weights_sha256,
        killed_after=killed_after,
        trainable=size_of(p for p in resumed.model.parameters() if p.requires_grad),
        checkpoint=sum({file.st_ino: file.st_size for file in last}.values()),
    )


def _completed(folder: Path) -> int:
    with suppress(FedcoreError), open_run(folder / "intents") as store:  # It may not exist yet.
        return store.count(events.RoundCompleted)
    return 0
