"""Whatever a run or its host does, the run ends cleanly and leaves nothing behind."""

import asyncio
import gc
import multiprocessing
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress

import psutil
import pytest
from torch import nn
from torch.utils.data import Dataset

from fedcore import TestResult, errors, events, executors, federate, open_run, strategies
from fedcore.engine import run as run_module
from fedcore.ports.stage import Stage
from tests import small

WATCHED = []


class Watch(Stage):
    def publish(self, weights, server):
        WATCHED.extend(map(weakref.ref, weights.values()))
        return weights


def join_all_but(threads):
    """anyio's end just after their loop, and hold its main task until then."""
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)


async def embedded(federation):
    async with federation.start() as run:
        return await run.result()


@pytest.mark.parametrize("kept", [False, True], ids=["in memory", "in a folder"])
@pytest.mark.parametrize("how", ["run", "start"])
def test_a_finished_run_is_freed_without_a_collection(how, kept, tmp_path):
    def note(model, context):
        WATCHED.append(weakref.ref(model[0].weight))

    WATCHED.clear()
    strategy = strategies.FedAdam() | Watch()
    federation = small.federation(
        small.doing(note), strategy=strategy, run_dir=tmp_path if kept else None
    )
    before = set(threading.enumerate())
    gc.disable()
    try:
        result = federation.run() if how == "run" else asyncio.run(embedded(federation))
        WATCHED.extend(map(weakref.ref, (result.model, result.store, *result.weights.values())))
        del result
        join_all_but(before)
        assert len(WATCHED) > 20
        assert [each() for each in WATCHED if each() is not None] == []
    finally:
        gc.enable()


class Failing(Watch):
    def step(self, delta, total, server):
        if server.round == 2:
            raise KeyError("in the stage")
        return delta


async def interrupted_in_round_2(federation):
    async with federation.start() as run:
        async for started in run.events(events.RoundStarted):
            if started.round == 2:
                raise KeyError("in the host")


@pytest.mark.parametrize("host", [None, embedded, interrupted_in_round_2])
def test_a_failed_run_is_freed_without_a_collection(host):
    WATCHED.clear()
    stage = Watch() if host is interrupted_in_round_2 else Failing()
    federation = small.federation(strategy=stage, rounds=None)
    before = set(threading.enumerate())

    async def main():
        with suppress(KeyError):  # `pytest.raises` would keep the traceback.
            await host(federation)

    gc.disable()
    try:
        with suppress(KeyError):
            asyncio.run(main()) if host else federation.run()
        join_all_but(before)
        assert WATCHED
        assert [each() for each in WATCHED if each() is not None] == []
    finally:
        gc.enable()


def test_a_failed_run_still_tells_its_error_after_the_block():
    async def main():
        with suppress(KeyError):
            async with small.federation(strategy=Failing()).start() as run:
                await run.result()
        await run.result()

    with pytest.raises(KeyError, match="in the stage") as caught:
        asyncio.run(main())
    assert "in step" in caught.value.__notes__[0]


def test_a_task_that_is_cancelled_again_and_again_still_unlocks_the_folder(tmp_path):
    began, released = threading.Event(), threading.Event()
    trainer = small.doing(lambda model, context: (began.set(), released.wait(60)))

    async def main():
        task = asyncio.create_task(embedded(small.federation(trainer, run_dir=tmp_path)))
        await asyncio.to_thread(began.wait)
        for _ in range(5):
            task.cancel()
            await asyncio.sleep(0.02)
        assert not task.done()
        released.set()
        await asyncio.wait([task])
        with open_run(tmp_path) as store:
            return task.cancelled(), store.has_writer(), store.last(events.RunFinished).reason

    assert asyncio.run(main()) == (True, False, "stopped")


def test_a_subscriber_that_never_returns_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(run_module, "_STUCK_AT_THE_END", 0.2)
    released = threading.Event()
    try:
        stuck = [lambda event: released.wait()]
        result = small.federation(subscribers=stuck, run_dir=tmp_path).run()
    finally:
        released.set()
    assert (result.reason, small.codes(result)) == ("completed", ["subscriber-stuck"])
    with open_run(tmp_path) as store:
        assert not store.has_writer()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_turn_can_run_its_own_federation():
    began, released = threading.Event(), threading.Event()
    trainer = small.doing(lambda model, context: (began.set(), released.wait(60)))
    (thread := threading.Thread(target=small.federation(trainer, rounds=1).run)).start()
    began.wait()
    (child := multiprocessing.get_context("fork").Process(target=small.federation().run)).start()
    released.set()
    thread.join()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0


def test_a_central_test_that_hangs_ends_the_run():
    @federate.tester.pytorch
    def hang(model: nn.Module, data: Dataset) -> TestResult:
        time.sleep(600)

    federation = small.federation(tester=hang, test_timeout=0.5, executor=executors.Processes(1))
    with pytest.raises(errors.RunFailed, match=r"test_timeout=0\.5"):
        federation.run()


HOST = """
import subprocess, time
from fedcore import executors
from tests import small

def start_a_child(model, context):
    print(subprocess.Popen(["sleep", "600"]).pid, flush=True)
    time.sleep(600)

small.federation(small.doing(start_a_child), executor=executors.Processes(1)).run()
"""


def test_the_children_of_a_trainer_die_with_a_host_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", HOST], stdout=subprocess.PIPE) as host:
        child = psutil.Process(int(host.stdout.readline()))
        host.kill()
    deadline = time.monotonic() + 30
    try:
        while child.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.05)
        survived = child.status() != psutil.STATUS_ZOMBIE
        child.kill()
    except psutil.NoSuchProcess:
        survived = False
    assert not survived
