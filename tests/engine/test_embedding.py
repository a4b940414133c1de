import asyncio
import logging
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import anyio
import numpy as np
import pytest
import structlog
import torch
from torch import nn
from torch.utils.data import DataLoader

from fedcore import Context, TrainResult, errors, events, federate, open_run
from fedcore.engine import bus
from fedcore.subscribers import Structlog, Subscription
from tests import small

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


class Note(events.Event):
    text: str


def gated(gate, at_round=2):
    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
        assert context.round < at_round or gate.wait(60)
        return small.train(model, data, context)

    return train


async def test_two_federations_share_a_loop_and_keep_their_bytes():
    found, federations = {}, [small.federation(seed=seed) for seed in (0, 1)]

    async def follow(seed):
        async with federations[seed].start() as run:
            rounds = [event.round async for event in run.events(events.RoundCompleted)]
            found[seed] = rounds, (await run.result()).weights_sha256

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follow, 0)
        tasks.start_soon(follow, 1)
    assert found == {s: ([1, 2, 3], small.federation(seed=s).run().weights_sha256) for s in (0, 1)}


async def test_every_reader_gets_the_whole_log_however_late():
    heard, awaited = [], []

    async def listen(event):
        awaited.append(event)

    subscribers = [heard.append, listen, lambda event: listen(event)]
    async with small.federation(subscribers=subscribers).start() as run:
        early = [event async for event in run.events()]
        log = (await run.result()).store.events()
        late = [event async for event in run.events(after=5)]
    assert early == heard == log
    assert sorted(awaited, key=lambda event: event.seq)[::2] == log
    assert late == log[5:] == [event async for event in run.events(after=5)]


async def test_a_lossless_stream_reads_back_what_a_live_one_loses(monkeypatch):
    monkeypatch.setattr(bus, "RING", 10)
    async with small.federation(rounds=8).start() as run:
        live = run.events(live=True)
        log = (await run.result()).store.events()
        notice, *rest = [event async for event in live]
        assert [event async for event in run.events()] == log
        rounds = run.events(events.RoundCompleted, live=True)
        assert len([event async for event in rounds]) + rounds.lost == 8
    assert isinstance(notice, events.EventsLost)
    assert notice.count == live.lost > 0
    assert rest == log[notice.count :]


async def test_the_host_publishes_its_own_events(tmp_path):
    gate = threading.Event()
    async with small.federation(gated(gate), run_dir=tmp_path).start() as run:
        await anext(run.events(events.RoundCompleted))
        run.publish(Note("hello"))
        note = await anext(run.events(Note))
        run.publish(events.MetricRecorded("visitors", 3))
        gate.set()
        for bad in (
            events.RoundCompleted({}),
            events.MetricRecorded("x", "high"),
            "text",
            Note(object()),
            Note("x" * 2**21),
        ):
            with pytest.raises(errors.InvalidInput):
                run.publish(bad)
        await run.result()
    assert (note.text, note.seq > 0, note.time > 0) == ("hello", True, True)
    assert open_run(tmp_path).events(Note) == [note]
    assert "visitors" in [event.name for event in open_run(tmp_path).events(events.MetricRecorded)]
    with pytest.raises(errors.InvalidInput, match="closed"):
        run.publish(Note("late"))


async def test_a_blocked_subscriber_holds_up_neither_the_run_nor_the_loop():
    gate, heard = threading.Event(), []

    def stuck(event):
        gate.wait(60)
        heard.append(event)

    async with small.federation(subscribers=[stuck]).start() as run:
        result = await run.result()
        assert (result.rounds, heard) == (3, [])
        gate.set()
    assert heard == result.store.events()


async def test_a_subscriber_that_raises_is_detached_and_reported():
    calls, rounds = [], []

    def broken(event):
        calls.append(event)
        raise KeyError("oops")

    subscribers = [broken, Subscription(rounds.append, [events.RoundCompleted])]
    async with small.federation(subscribers=subscribers).start() as run:
        store = (await run.result()).store
    (failure,) = store.events(events.SubscriberFailed)
    assert "broken" in failure.subscriber
    assert "KeyError: 'oops'" in failure.error
    assert (len(calls), len(rounds)) == (1, 3)


@pytest.mark.parametrize("how", ["leave", "stop", "cancel", "raise"])
async def test_ending_early_is_resumable(tmp_path, how):
    expected = pytest.raises(KeyError) if how == "raise" else nullcontext()
    with anyio.CancelScope() as scope, expected:
        async with small.federation(rounds=10**6, run_dir=tmp_path).start() as run:
            await anext(run.events(events.RoundCompleted))
            if how == "stop":
                await run.stop()
                assert (await run.result()).reason == "stopped"
            elif how == "cancel":
                scope.cancel()
                await anyio.sleep_forever()
            elif how == "raise":
                raise KeyError
    end = open_run(tmp_path).events()[-1]
    assert (type(end), end.reason) == (events.RunFinished, "stopped")
    resumed = small.federation(rounds=end.round + 2, run_dir=tmp_path).run()
    assert resumed.weights_sha256 == small.federation(rounds=end.round + 2).run().weights_sha256


async def test_a_run_that_is_cancelled_as_it_starts_lets_go(tmp_path):
    with anyio.CancelScope() as scope:
        scope.cancel()
        async with small.federation(rounds=10**6, run_dir=tmp_path).start():
            pass
    assert scope.cancelled_caught
    assert not open_run(tmp_path).has_writer()


def test_asyncio_own_cancellation_unlocks_the_folder(tmp_path):
    async def main():
        begun = asyncio.Event()

        async def host():
            async with small.federation(rounds=10**6, run_dir=tmp_path).start() as run:
                await anext(run.events(events.RoundCompleted))
                begun.set()
                await run.result()

        task = asyncio.create_task(host())
        await begun.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert not open_run(tmp_path).has_writer()


async def test_a_failure_is_raised_bare_even_if_no_one_asks_for_the_result():
    with pytest.raises(errors.AllClientsFailed):
        async with small.federation(config={"lr": "high"}).start() as run:
            last = [event async for event in run.events()][-1]
    assert (last.reason, "TypeError" in last.error) == ("failed", True)


def test_run_works_in_any_thread():
    # Built first: making a model draws on the global generator, which an in-process run borrows.
    federations = [small.federation(), small.federation()]
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda federation: federation.run(), federations))
    assert results[0].weights_sha256 == results[1].weights_sha256


def test_running_leaves_the_host_as_it_was(capfd):
    def host():
        with ThreadPoolExecutor(1) as new:
            threads = torch.get_num_threads(), new.submit(torch.get_num_threads).result()
        generators = (
            random.getstate(),
            np.random.get_state()[1].tobytes(),
            torch.get_rng_state().tolist(),
        )
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return threads, generators, handlers, list(logging.root.handlers), structlog.is_configured()

    federation, before = small.federation(threads=3), host()
    federation.run()
    assert host() == before
    assert capfd.readouterr() == ("", "")


def test_importing_is_light_and_silent():
    code = (
        "import sys, fedcore; fedcore.ports.stage.Stage; from fedcore import *;"
        "assert not {'transformers', 'fedcore_adapters'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_structlog_is_one_more_subscriber():
    with structlog.testing.capture_logs() as lines:
        result = small.federation(subscribers=[Structlog()]).run()
    completed = [line for line in lines if line["event"] == "RoundCompleted"]
    assert [line["round"] for line in completed] == [1, 2, 3]
    assert completed[-1]["metrics"] == result.metrics
