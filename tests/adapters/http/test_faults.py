"""Bad networks, and processes that come and go."""

import socket
import threading
import time
from urllib.parse import urlsplit

import pytest
from anyio import to_thread

from fedcore import events, open_run
from fedcore.errors import InvalidInput, RunFailed
from fedcore.weights import weights_sha256
from fedcore_adapters.http import serve
from tests.adapters.http.relay import Relay
from tests.adapters.http.rig import NAMES, federation, net, simulate, task_that, until

WIDE = 8_000


def same(result, expected):
    return weights_sha256(result.weights) == weights_sha256(expected.weights)


def accepted(result):
    return [(event.round, event.client) for event in result.store.events(events.UpdateAccepted)]


def failures(result):
    failed = result.store.events(events.ClientFailed)
    return [(event.round, event.client, event.error) for event in failed if event.split == "train"]


class Pause:
    """A subscriber cannot hold a run up, but a site's network can: this one goes down when a
    given round's order is in hand."""

    def __init__(self, relay, round):
        self.reached = threading.Event()
        self.task = task_that(self._check)
        self._relay, self._round = relay, round

    def _check(self, context):
        if context.round == self._round and not self.reached.is_set():
            self._relay.down = True
            self.reached.set()


def test_a_long_turn_outlasts_the_patience_and_a_proxy_that_cuts_idle_links(rig):
    coordinator = rig.coordinator(patience=2.0, heartbeat=1.0, wait=5)
    relay = rig.enter_context(Relay(rig.serve(coordinator), idle=0.4))
    rig.join(relay.url, "east", task=task_that(lambda context: time.sleep(4)))
    result = rig.start(coordinator, ["east"], rounds=1).result()
    assert accepted(result) == [(1, "east")]
    assert 1 <= relay.cuts <= 6  # The site learns to call before the link is cut.


def test_transfers_resume_on_a_link_that_never_carries_a_whole_one(rig):
    coordinator = rig.coordinator(heartbeat=0.2)
    relay = rig.enter_context(Relay(rig.serve(coordinator), budget=100_000))
    rig.join(relay.url, "east", model=net(WIDE))
    result = rig.start(coordinator, ["east"], model=net(WIDE), rounds=2).result()
    assert min(event.bytes for event in result.store.events(events.UpdateAccepted)) > 200_000
    assert same(result, simulate(["east"], model=net(WIDE), rounds=2))
    assert accepted(result) == [(1, "east"), (2, "east")]


def test_requests_whose_answers_are_lost_count_once(rig, simulated):
    seen = set()

    def first_try(data):
        line = data.partition(b"\r\n")[0]
        return line.startswith(b"PUT ") and line not in seen and not seen.add(line)

    coordinator = rig.coordinator()
    relay = rig.enter_context(Relay(rig.serve(coordinator), swallow=first_try))
    rig.join_all(relay.url)
    result = rig.start(coordinator).result()
    assert relay.cuts >= 9
    assert same(result, simulated)
    assert accepted(result) == accepted(simulated)


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_killed_site_restarts_with_its_state_or_says_that_it_lost_it(
    rig, simulated, tmp_path, keeps_state
):
    coordinator = rig.coordinator()
    url = rig.serve(coordinator)
    pause = Pause(relay := rig.enter_context(Relay(url)), round=2)
    state_dir = tmp_path if keeps_state else None
    doomed = rig.join(relay.url, "east", task=pause.task, state_dir=state_dir)
    rig.join_all(url, NAMES[1:])
    run = rig.start(coordinator)
    pause.reached.wait(120)
    doomed.cancel()
    rig.join(url, "east", state_dir=state_dir)
    result = run.result()
    if keeps_state:
        assert same(result, simulated)
    else:
        ((round, client, error),) = failures(result)
        assert (round, client) == (2, "east")
        assert "state_dir=" in error
        assert (3, "east") in accepted(result)


def test_a_site_keeps_only_a_few_versions_of_its_state(rig, tmp_path):
    coordinator = rig.coordinator()
    rig.join(rig.serve(coordinator), "east", state_dir=tmp_path)
    result = rig.start(coordinator, ["east"], rounds=10).result()
    assert result.store.find_metric("turns", 10, "train") == 10
    assert len(list(tmp_path.glob("*.state"))) <= 5


def test_the_coordinator_restarts_under_waiting_sites(rig, simulated, tmp_path):
    first = rig.coordinator(heartbeat=0.2)
    with serve(first) as url:
        pause = Pause(relay := rig.enter_context(Relay(url)), round=2)
        sites = [rig.join(relay.url, "east", task=pause.task), *rig.join_all(url, NAMES[1:])]
        run = rig.start(first, run_dir=tmp_path)
        pause.reached.wait(120)
        run.cancel()
    relay.down = False
    second = rig.coordinator()
    rig.serve(second, port=urlsplit(url).port)
    result = rig.start(second, run_dir=tmp_path).result()
    assert same(result, simulated)
    assert accepted(result) == accepted(simulated)
    assert [site.result().reason for site in sites] == ["completed"] * 3


def test_sites_wait_through_a_stop_and_finish_the_resumed_run(rig, simulated, tmp_path):
    coordinator = rig.coordinator(heartbeat=0.2)
    url = rig.serve(coordinator)
    pause = Pause(relay := rig.enter_context(Relay(url)), round=2)
    sites = [rig.join(relay.url, "east", task=pause.task), *rig.join_all(url, NAMES[1:])]

    async def stop_in_round_two():
        async with federation(list(NAMES), coordinator, run_dir=tmp_path).start() as run:
            await to_thread.run_sync(pause.reached.wait, 120)
            await run.stop()
            return await run.result()

    assert rig.spawn(stop_in_round_two).result().reason == "stopped"
    relay.down = False
    until(lambda: len(coordinator._registry._wakeups) == len(sites))
    assert not any(site.done() for site in sites)
    assert same(rig.start(coordinator, run_dir=tmp_path).result(), simulated)
    assert [site.result().reason for site in sites] == ["completed"] * 3


def test_rounds_go_on_without_a_silent_site_and_its_stale_update_never_counts(rig):
    coordinator = rig.coordinator(patience=1.5)
    url = rig.serve(coordinator)
    pause = Pause(relay := rig.enter_context(Relay(url)), round=2)

    def readmit(context):
        if context.round == 3:
            relay.down = False
            until(lambda: "east" in coordinator.connected())

    rig.join(relay.url, "east", task=pause.task)
    rig.join(url, "north", task=task_that(readmit))
    result = rig.start(coordinator, ["east", "north"], rounds=4).result()
    assert failures(result)[0][:2] == (2, "east")
    assert "silent" in failures(result)[0][2]
    east = [round for round, client in accepted(result) if client == "east"]
    assert east in ([1, 4], [1, 3, 4])
    turns = result.store.events(events.MetricRecorded)
    turns = [event.value for event in turns if (event.name, event.client) == ("turns", "east")]
    assert turns == list(range(1, len(east) + 1))  # The lost turn's state was rolled back.


def test_a_site_may_join_late_and_another_leave(rig):
    coordinator, sites = rig.coordinator(patience=1.5), {}
    url = rig.serve(coordinator)

    def conduct(context):
        if context.round == 2:
            until(lambda: "south" in coordinator.connected())
        if context.round == 4:
            until(lambda: "north" not in coordinator.connected())

    seen = []
    sites["east"] = rig.join(url, "east", task=task_that(conduct))
    sites["north"] = rig.join(url, "north")
    run = rig.start(coordinator, rounds=5, subscribers=[seen.append])
    until(lambda: any(isinstance(event, events.RoundCompleted) for event in seen))
    rig.join(url, "south")
    until(lambda: any(isinstance(e, events.RoundCompleted) and e.round == 3 for e in seen))
    sites["north"].cancel()
    result = run.result()
    assert (1, "south", "the site never joined") in failures(result)
    assert (5, "north", "the site left") in failures(result)
    assert {(3, "south"), (5, "south"), (3, "north")} <= set(accepted(result))


def test_a_second_process_with_the_same_token_takes_the_seat(rig):
    coordinator = rig.coordinator()
    url, run = rig.serve(coordinator), rig.start(coordinator, ["east", "north"], rounds=1)
    first = rig.join(url, "east")
    until(coordinator.connected)
    second = rig.join(url, "east")
    with pytest.raises(InvalidInput, match="Another process has joined as 'east'"):
        first.result()
    rig.join(url, "north")
    assert sorted(accepted(run.result())) == [(1, "east"), (1, "north")]
    assert second.result().reason == "completed"


def test_a_trainer_that_raises_or_overruns_costs_one_update(rig):
    def trouble(context):
        if context.round == 1:
            raise ValueError("the scanner is down")
        time.sleep(2.2 * (context.round == 2))

    coordinator = rig.coordinator()
    url = rig.serve(coordinator)
    rig.join(url, "east", task=task_that(trouble))
    rig.join(url, "north")
    result = rig.start(coordinator, ["east", "north"], client_timeout=2).result()
    first, second = failures(result)
    assert "ValueError: the scanner is down" in first[2]
    assert "timed out" in second[2]
    assert (3, "east") in accepted(result)


def test_when_all_sites_are_gone_the_run_fails_resumably_and_frees_its_port(rig, tmp_path):
    coordinator = rig.coordinator(patience=1, wait=0.2)
    with (
        pytest.raises(RunFailed, match=r"All sites are gone.*wait=0\.2"),
        serve(coordinator) as url,
    ):
        pause = Pause(relay := rig.enter_context(Relay(url)), round=2)
        site = rig.join(relay.url, "east", task=pause.task, patience=2)
        rig.start(coordinator, ["east"], run_dir=tmp_path).result()
    with pytest.raises(RunFailed, match="gave no answer for patience=2"):
        site.result()
    with open_run(tmp_path) as store:
        assert [event.round for event in store.events(events.RoundCompleted)] == [1]
    socket.create_server(("127.0.0.1", urlsplit(url).port)).close()


def test_when_all_sites_are_gone_the_run_may_wait_and_lose_nothing(rig, simulated):
    coordinator = rig.coordinator(patience=1.5, wait=None)
    pause = Pause(relay := rig.enter_context(Relay(rig.serve(coordinator))), round=2)
    rig.join_all(relay.url, task=pause.task)
    run = rig.start(coordinator)
    pause.reached.wait(120)
    until(lambda: not coordinator.connected())
    time.sleep(0.5)
    relay.down = False
    assert same(run.result(), simulated)


def test_no_site_ever_joins(rig):
    with pytest.raises(RunFailed, match="No site joined"):
        rig.start(rig.coordinator(patience=0.2, wait=0)).result()


def test_sites_hear_that_the_run_failed_but_not_why(rig):
    def crash(context):
        raise ValueError("private detail")

    coordinator = rig.coordinator()
    site = rig.join(rig.serve(coordinator), "east", task=task_that(crash))
    with pytest.raises(RunFailed, match="private detail"):
        rig.start(coordinator, ["east"]).result()
    with pytest.raises(
        RunFailed, match=r"^The run failed at the coordinator\. Its log says why\.$"
    ):
        site.result()


def test_a_site_that_comes_after_the_end_is_told_so(rig):
    coordinator = rig.coordinator(patience=0.5)
    url = rig.serve(coordinator)
    rig.join(url, "east")
    rig.start(coordinator, ["east", "north"], rounds=1).result()
    late = rig.join(url, "north").result()
    assert (late.reason, late.rounds, late.weights) == ("completed", 1, None)


def test_closing_the_port_under_a_waiting_site_is_quiet(rig, caplog):
    coordinator = rig.coordinator(heartbeat=30)
    with serve(coordinator) as url:
        rig.join(url, "east")
        until(lambda: coordinator._registry._wakeups)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_straggler_misses_the_deadline_and_takes_part_later(rig):
    coordinator, seen = rig.coordinator(), []
    url = rig.serve(coordinator)
    pause = Pause(relay := rig.enter_context(Relay(url)), round=1)
    rig.join(relay.url, "east", task=pause.task)
    rig.join(url, "north")
    names = ["east", "north"]
    run = rig.start(coordinator, names, round_deadline=2, rounds=4, subscribers=[seen.append])
    until(lambda: any(isinstance(event, events.UpdateRejected) for event in seen))
    relay.down = False
    result = run.result()
    assert "deadline" in result.store.events(events.UpdateRejected, round=1)[0].reason
    assert (1, "east") not in accepted(result)
    assert (4, "east") in accepted(result)
