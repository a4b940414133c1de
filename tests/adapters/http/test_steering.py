"""Steering at a coordinator, and FedBuff in real time at real sites."""

import threading
import time

import pytest

from fedcore import errors, events, executors, strategies
from fedcore.ports.jobs import Finished
from fedcore.work import Runner
from tests.adapters.http.rig import (
    NAMES,
    TOKENS,
    data_of,
    federation,
    task_that,
    until,
)


def simulation(names=TOKENS, **settings):
    return federation({name: data_of(name) for name in names}, executors.InProcess(), **settings)


def test_sites_come_and_go_and_the_simulation_replays_it(rig, tmp_path):
    coordinator = rig.coordinator(tokens={name: TOKENS[name] for name in NAMES})
    url, told = rig.serve(coordinator), []
    sites = rig.join_all(url, task=task_that(lambda context: told.append(context.rounds)))
    settings = {"strategy": strategies.Scaffold(), "run_dir": tmp_path, "rounds": None}

    async def host():
        async with federation(NAMES, coordinator, **settings, strict=True).start() as run:
            await anext(run.events(events.RoundCompleted))
            await run.pause()
            with pytest.raises(errors.InvalidInput, match="no token"):
                await run.add_clients(["west"])
            coordinator.grant("west", TOKENS["west"])
            first = await run.add_clients(["west"])
            await run.remove_clients(["east"])
            await run.configure(rounds=first + 1)
            await run.resume()
            added.set()
            return first, await run.result()

    added = threading.Event()
    hosting = rig.spawn(host)
    assert added.wait(120)
    sites.append(rig.join(url, "west"))
    first, result = hosting.result()
    counted = [each.client for each in result.store.events(events.UpdateAccepted, round=first)]
    assert (counted, told[-1]) == (["north", "south", "west"], first + 1)
    assert [site.result().reason for site in sites] == ["completed"] * 4
    assert simulation(**settings).replay().first_difference is None
    assert simulation(**settings).fork(first).run().weights_sha256 == result.weights_sha256
    with pytest.raises(errors.InvalidInput, match="never leaves its site"):
        result.store.client_state("north")


class AtOnce:
    """Runs a job as it is submitted, and holds no lock meanwhile, unlike `InProcess`, so that one
    site of this process can dawdle while the others work."""

    capacity, starting = 1, False
    turn = threading.Lock()

    def __init__(self, before):
        self._before = before

    def open(self, setup, venue):
        self._runner, self._results = Runner(setup), {}
        return self

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def submit(self, job):
        self._before(job)
        with self.turn:
            self._results[job.id] = self._runner.perform(job)

    def poll(self, timeout):
        return list(map(Finished, self._results))

    def take(self, job):
        return self._results.pop(job)

    def abandon(self):
        self._results.clear()

    def wake(self):
        pass


def test_in_real_time_a_slow_site_holds_no_one_up_through_a_restart(rig, tmp_path):
    coordinator, released = rig.coordinator(), threading.Event()
    url = rig.serve(coordinator)
    rig.callback(released.set)
    slow = AtOnce(lambda job: job.kind == "train" and released.wait(120))
    sites = [rig.join(url, n, executor=AtOnce(lambda job: time.sleep(0.01))) for n in NAMES]
    sites.append(rig.join(url, "west", executor=slow))
    strategy = strategies.FedBuff(buffer=2, real_time=True)
    settings = {"strategy": strategy, "run_dir": tmp_path, "rounds": 30}
    heard = []

    def hear(event):
        if isinstance(event, events.RoundCompleted):
            heard.append(event.round)

    first = rig.start(coordinator, TOKENS, **settings, subscribers=[hear])
    until(lambda: len(heard) >= 4)
    first.cancel()
    heard.clear()
    second = rig.start(coordinator, TOKENS, **settings, subscribers=[hear])
    until(lambda: len(heard) >= 4)
    released.set()
    result = second.result()

    updates = result.store.events(events.UpdateAccepted)
    assert [each.round for each in updates] == sorted(2 * [*range(1, 31)])
    of_west = [each for each in updates if each.client == "west"]
    assert of_west[0].round >= 8
    assert result.warnings == ()
    assert [site.result().reason for site in sites] == ["completed"] * 4
    again = simulation(**settings)
    assert again.replay().first_difference is None
    middle = again.fork(of_west[0].round, rounds=of_west[0].round).run()
    assert middle.store.series("loss") == {
        round: loss for round, loss in result.store.series("loss").items() if round <= middle.rounds
    }
