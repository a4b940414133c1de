import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import httpx
import pytest

from fedcore import events, open_run
from tests import small
from tests.adapters.dashboard.runs import forged, played, watching


def messages(lines):
    """Each event's id and data."""
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
            continue
        if "data" in fields:
            yield int(fields["id"]), json.loads(fields["data"], parse_constant=pytest.fail)
        fields = {}


def logged(path):
    with open_run(path) as store:
        return [(event.seq, events.kind_of(event)) for event in store.events()]


def test_a_reader_that_is_cut_off_again_and_again_gets_each_event_once(finished):
    got, headers = [], {}
    with watching(finished) as client:
        while True:
            with client.stream("GET", "events", headers=headers) as response:
                if response.status_code == 204:
                    break
                assert response.headers["content-type"].startswith("text/event-stream")
                got += islice(messages(response.iter_lines()), 7)
            headers = {"Last-Event-ID": str(got[-1][0])}
    assert [(id, data["kind"]) for id, data in got] == logged(finished)
    assert all(id == data["seq"] for id, data in got)


def test_it_waits_for_a_run_follows_it_and_ends_with_it(tmp_path):
    with watching(tmp_path / "run") as client, client.stream("GET", "events") as response:
        with ThreadPoolExecutor() as pool:
            pool.submit(small.federation(run_dir=tmp_path / "run").run)
            got = [(id, data["kind"]) for id, data in messages(response.iter_lines())]
        assert got == logged(tmp_path / "run")


def test_kinds_are_chosen_and_the_header_outranks_the_query(finished):
    first = next(seq for seq, kind in logged(finished) if kind == "RoundCompleted")
    with watching(finished) as client:
        text = client.get(
            "events?kind=RoundCompleted&after=0", headers={"Last-Event-ID": str(first)}
        ).text
    assert [data["round"] for _, data in messages(text.split("\n"))] == [2, 3]
    assert text.endswith(f"id: {logged(finished)[-1][0]}\n\n")


def test_abandoned_events_are_left_out_and_no_text_can_forge_one(tmp_path):
    forgery = "x\n\nid: 1\r\ndata: {}\n\n"
    with forged(tmp_path) as log:
        log.commit(*played(2, {"voided": 1}))
        log.abandon_after(1)
        log.commit(*played(2, {forgery: 1}, loss=float("nan")), events.RunFinished("stopped"))
    with watching(tmp_path) as client:
        got = list(messages(client.get("events").text.splitlines()))
    assert [(id, data["kind"]) for id, data in got] == logged(tmp_path)
    assert [data["client"] for _, data in got if data["round"] == 2 and "client" in data] == [
        forgery
    ]
    assert got[-2][1]["metrics"] == {"test": {"loss": None}}


@pytest.mark.parametrize("id", ["-1", "one", "1.5", "9" * 30])
def test_a_bad_id_is_refused(finished, id):
    with watching(finished) as client:
        response = client.get("events", headers={"Last-Event-ID": id})
    assert (response.status_code, "Last-Event-ID" in response.text) == (400, True)


def test_an_idle_stream_is_kept_alive_until_its_token_is_revoked(tmp_path):
    with watching(tmp_path / "none") as client, client.stream("GET", "events") as response:
        lines = response.iter_lines()
        assert ": keep-alive" in lines
        client.coordinator.set_watch_token(None)
        with suppress(httpx.RemoteProtocolError):
            assert len(list(islice(lines, 10))) < 10


def test_a_reader_that_leaves_frees_its_place(tmp_path):
    with watching(tmp_path / "none", watchers=1) as client:
        with client.stream("GET", "events"):
            assert client.get("summary").status_code == 429
        deadline = time.monotonic() + 60
        while client.head("events").status_code != 200:
            assert time.monotonic() < deadline
            time.sleep(0.05)
