"""A run that is killed in round 5, when its trackers have heard of round 2 but not of 3 and 4."""

import os
import signal
import sys
import threading
from pathlib import Path

from msgspec import structs
from torch import nn
from torch.utils.data import DataLoader

from fedcore import Context, TrainResult, events, federate
from tests import small
from tests.adapters.trackers.kinds import KINDS

place, stuck = Path(sys.argv[1]), threading.Semaphore(0)


def lagging(tracker):
    def hear(event):
        if event.round == 3:
            stuck.release()
            threading.Event().wait()
        tracker(event)

    return structs.replace(tracker.subscription, callback=hear)


def kill(event):
    if isinstance(event, events.RoundStarted) and event.round == 5:
        for _ in KINDS:
            assert stuck.acquire(timeout=300)
        os.kill(os.getpid(), signal.SIGKILL)


@federate.trainer.pytorch
def hold(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
    if context.round == 5:
        threading.Event().wait()
    return small.train(model, data, context)


subscribers = [kill, *(lagging(make(place)) for make, _ in KINDS.values())]
small.federation(hold, rounds=6, run_dir=place / "run", subscribers=subscribers).run()
