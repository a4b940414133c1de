"""Credentials and limits, tried with requests made by hand."""

import logging
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anyio
import httpx
import pytest
import torch
from msgspec import msgpack, structs
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Mount

from fedcore import codec, events
from fedcore.errors import InvalidInput
from fedcore.weights import weights_sha256
from fedcore_adapters.http import Coordinator, Limits, serve
from fedcore_adapters.http.protocol import StageSpec
from fedcore_adapters.http.stage_specs import rebuild
from fedcore_adapters.http.tokens import digest_of
from tests.adapters.http.rig import TOKENS, net, simulate, until

WATCH = "watch-token-9d2e"
ROUTES = [
    ("POST", "v1/terms"),
    ("POST", "v1/join"),
    ("POST", "v1/poll"),
    ("POST", "v1/leave"),
    ("GET", "v1/tensors/abc"),
    ("PUT", "v1/orders/abc"),
    ("POST", "v1/orders/abc/log"),
    ("POST", "v2/terms"),
]


def bearer(token):
    return {"authorization": f"Bearer {token}"}


class Puppet(httpx.Client):
    """A site that says whatever a test wants."""

    def __init__(self, url, name=None):
        headers = bearer(TOKENS.get(name, name)) if name else {}
        super().__init__(base_url=url, headers=headers, trust_env=False, verify=False, timeout=60)

    def say(self, path, **message):
        response = self.post(f"v1/{path}", content=msgpack.encode(message))
        return msgpack.decode(response.raise_for_status().content)

    def first_order(self):
        info = until(lambda: self.say("terms", hold=5).get("session"))
        self.say("join", session=info)
        return until(lambda: (order := self.say("poll", hold=5))["type"] == "Order" and order)

    def upload(self, order, data, offset=0, size=None):
        query = {"upload": "u", "offset": offset, "size": len(data) if size is None else size}
        return self.put(f"v1/orders/{order['id']}", params=query, content=data)


def update(tensors=None, **report):
    tensors = {f"delta/{n}": t for n, t in net().state_dict().items() if t.is_floating_point()} | (
        tensors or {}
    )
    packed = msgpack.encode({"examples": {"train": 5}, **report})
    return struct.pack("<I", len(packed)) + packed + codec.encode(tensors)


@pytest.fixture(scope="module")
def idle():
    """A coordinator with no run."""
    watcher = PlainTextResponse("the page")
    with serve(Coordinator(TOKENS, watch_token=WATCH, watcher=watcher)) as url:
        yield url


@pytest.fixture(scope="module")
def north_alone():
    return weights_sha256(simulate(["north"], rounds=1).weights)


def test_the_list_of_routes_here_is_whole():
    assert len(Coordinator(TOKENS).app.routes) == len(ROUTES) + 1


@pytest.mark.parametrize(
    "headers",
    [
        {},
        bearer("wrong"),
        bearer(TOKENS["east"][:-1]),
        bearer(digest_of(TOKENS["east"])),
        {"authorization": "Bearer"},
        {"authorization": "Basic !!"},
        {"authorization": b"Bearer \xff\xfe"},
    ],
)
def test_every_route_needs_a_credential(idle, headers):
    with Puppet(idle) as caller:
        for method, path in [*ROUTES, ("GET", "watch/"), ("GET", "watch"), ("GET", "elsewhere")]:
            assert caller.request(method, path, headers=headers).status_code == 401


def test_the_watch_token_only_reads_and_a_sites_token_does_not_watch(idle):
    with Puppet(idle, WATCH) as watcher, Puppet(idle, "east") as site:
        assert {watcher.request(*route).status_code for route in ROUTES} == {403}
        assert watcher.get("watch/").text == "the page"
        assert watcher.post("watch/").status_code == 403
        assert site.get("watch/").status_code == 403
        assert site.get("watch/", auth=("anyone", WATCH)).text == "the page"


def test_a_stream_ends_when_its_watch_token_is_revoked(rig):
    async def ticks():
        while True:
            yield b"tick\n"
            await anyio.sleep(0.01)

    async def watcher(scope, receive, send):
        await StreamingResponse(ticks())(scope, receive, send)

    coordinator = rig.coordinator(watch_token=WATCH, watcher=watcher)
    with Puppet(rig.serve(coordinator), WATCH) as caller:
        with caller.stream("GET", "watch/") as stream:
            lines = stream.iter_lines()
            assert next(lines) == "tick"
            coordinator.set_watch_token(None)
            with pytest.raises(httpx.RemoteProtocolError):
                list(lines)
        assert caller.get("watch/").status_code == 401


def test_another_protocol_is_named(idle):
    with Puppet(idle, "east") as site:
        response = site.post("v2/terms")
    assert response.status_code == 426
    assert "protocol 2, and the coordinator protocol 1" in response.text


def test_a_token_acts_for_its_own_site_alone(rig):
    coordinator = rig.coordinator()
    url, run = rig.serve(coordinator), rig.start(coordinator, ["east", "north"], rounds=1)
    with Puppet(url, "east") as east, Puppet(url, "north") as north:
        order, _ = east.first_order(), north.first_order()
        assert north.upload(order, update()).status_code == 410
        assert north.post(f"v1/orders/{order['id']}/log").status_code == 410
        assert north.get("v1/tensors/other").status_code == 410
        assert east.upload(order, update()).status_code == 200
    with pytest.raises(InvalidInput, match="'south' is not a client of this run"):
        rig.join(url, "south").result()
    run.cancel()


def test_a_cut_or_repeated_piece_adds_nothing(rig):
    coordinator = rig.coordinator()
    url, run = rig.serve(coordinator), rig.start(coordinator, ["east"], rounds=1)
    data = update({"delta/0.bias": torch.full([13], 2.0)}, examples={"train": 4})
    with Puppet(url, "east") as east:
        order = east.first_order()
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as cut:
            target = f"/v1/orders/{order['id']}?upload=u&offset=0&size={len(data)}"
            head = f"PUT {target} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n"
            cut.sendall(f"{head}authorization: Bearer {TOKENS['east']}\r\n\r\n".encode() + b"junk")
        for offset, stop in [(0, 100), (0, 100), (200, 300)]:
            answer = east.upload(order, data[offset:stop], offset, len(data))
            assert msgpack.decode(answer.content) == 100
        assert east.upload(order, data[100:], 100, len(data)).status_code == 200
        assert east.upload(order, data).status_code == 410
        east.say("leave")
    rig.join(url, "east")
    result = run.result()
    assert len(result.store.events(events.UpdateAccepted)) == 1
    assert torch.allclose(result.weights["0.bias"], torch.full([13], 2.0))


BAD_UPDATES = {
    "too many metrics": (update(metrics={"train": {str(n): 1 for n in range(11)}}), 422, "11 metr"),
    "text as a metric": (update(metrics={"train": {"loss": "low"}}), 422, "malformed"),
    "a long name": (update(metrics={"train": {"n" * 201: 1}}), 422, "malformed"),
    "another split": (update(metrics={"test": {"loss": 0}}), 422, "split 'test'"),
    "no count": (update(examples={}), 422, "no example count"),
    "a negative count": (update(examples={"train": -1}), 422, "malformed"),
    "a huge count": (update(examples={"train": 10**15}), 422, "max_examples"),
    "another's name": (update(client="north"), 422, "unknown field"),
    "a long error": (update(status="failed", problem="x" * 20_001), 422, "malformed"),
    "a large state": (update(state=bytes(33)), 422, "malformed"),
    "a large report": (update(reply=bytes(40_000)), 422, "Limits.report"),
    "noise": (b"\x01\x00", 422, "malformed"),
    "too large": (update() + bytes(200_000), 413, "Limits allows"),
    "a bomb": (update({"delta/x": torch.zeros(10**6)}), 200, "max_bytes"),
    "cut tensors": (update()[:-9], 200, "end too early"),
    "a tail": (update() + b"more", 200, "4 bytes follow"),
    "NaN": (update({"delta/0.bias": torch.full([13], torch.nan)}), 200, "non-finite"),
    "a wrong shape": (update({"delta/0.bias": torch.zeros(2)}), 200, "wrong shape"),
    "a stray tensor": (update({"other": torch.zeros(2)}), 200, "unexpected tensor"),
}


@pytest.mark.parametrize("case", BAD_UPDATES)
def test_a_bad_update_is_rejected_and_leaves_no_trace(rig, north_alone, case):
    data, status, words = BAD_UPDATES[case]
    coordinator = rig.coordinator(limits=Limits(metrics=10, report=30_000, update=100_000))
    url, run = rig.serve(coordinator), rig.start(coordinator, ["east", "north"], rounds=1)
    with Puppet(url, "east") as east:
        assert east.upload(east.first_order(), data).status_code == status
        east.say("leave")
    rig.join(url, "north")
    result = run.result()
    (rejected,) = result.store.events(events.UpdateRejected)
    assert rejected.client == "east"
    assert words in rejected.reason
    assert weights_sha256(result.weights) == north_alone


def test_a_site_that_calls_but_never_answers_times_out(rig):
    coordinator = rig.coordinator(patience=1)
    url = rig.serve(coordinator)
    run = rig.start(coordinator, ["east", "north"], rounds=1, client_timeout=1)
    with Puppet(url, "east") as east:
        order = east.first_order()
        rig.join(url, "north")
        until(lambda: east.say("poll", hold=1, working=order["id"])["type"] != "Stay")
        assert east.upload(order, update()).status_code == 410
        east.say("leave")
    assert "no answer in 2 seconds" in run.result().store.events(events.ClientFailed)[0].error


def test_a_revoked_site_is_out_at_once_and_no_token_is_ever_written(rig, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    coordinator = rig.coordinator(tokens={name: digest_of(t) for name, t in TOKENS.items()})
    url, run = rig.serve(coordinator), rig.start(coordinator, run_dir=tmp_path / "run")
    east, _ = rig.join_all(url, ["east", "north"], state_dir=tmp_path / "state")
    until(lambda: len(coordinator.connected()) == 2)
    coordinator.revoke("east")
    rig.join(url, "south")
    with pytest.raises(InvalidInput, match="revoked") as rejection:
        east.result()
    store = run.result().store
    assert {e.client for e in store.events(events.UpdateAccepted) if e.round > 1} == {
        "north",
        "south",
    }
    assert store.events(events.ClientFailed)[-1].error == "the site's token is revoked"
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "Site 'east' joined" in caplog.text
    assert b"token-of-" not in written + f"{caplog.text}{rejection.value}".encode()


def test_a_coordinator_keeps_no_token_in_the_clear():
    token_store = Coordinator(TOKENS, watch_token=WATCH)._tokens
    assert "token-" not in repr(vars(token_store))
    assert digest_of(WATCH) in repr(vars(token_store))


def raw_answer(url, request):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60) as connection:
        connection.sendall(request.encode())
        return connection.recv(4096)


def test_a_large_body_is_refused_unread_and_a_stalled_one_dropped(rig):
    url = rig.serve(rig.coordinator(limits=Limits(stall=0.5)))
    head = f"POST /v1/terms HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKENS['east']}\r\n"
    assert b" 413 " in raw_answer(url, head + "content-length: 99999999999\r\n\r\n")
    assert b" 408 " in raw_answer(url, head + "content-length: 9\r\n\r\nabc")
    assert raw_answer(url, head) == b""  # Its headers never end.
    with Puppet(url, "east") as east:
        assert east.post("v1/terms", content=iter([bytes(1 << 19)] * 3)).status_code == 413
        assert east.post("v1/terms", content=b"\xc1").status_code == 400


def test_rate_and_concurrency_are_limited_for_each_token(rig):
    url = rig.serve(rig.coordinator(limits=Limits(rate=1)))
    with Puppet(url, "east") as east, Puppet(url, "north") as north:
        refused = until(lambda: (answer := east.post("v1/leave")).status_code == 429 and answer)
        assert refused.headers["retry-after"] == "1"
        assert north.post("v1/leave").status_code == 428
    url = rig.serve(rig.coordinator(limits=Limits(requests=3), heartbeat=2))
    with Puppet(url, "east") as east, ThreadPoolExecutor(5) as threads:
        hold = msgpack.encode({"hold": 9})
        answers = threads.map(lambda _: east.post("v1/terms", content=hold), range(5))
        assert sorted(answer.status_code for answer in answers) == [200, 200, 200, 429, 429]


def test_sockets_are_limited(rig):
    url = rig.serve(rig.coordinator(limits=Limits(sockets=2)))
    with Puppet(url) as first, Puppet(url) as second:
        assert first.get("").status_code == second.get("").status_code == 401
        assert b" 429 " in raw_answer(url, "")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("base", "insecure", "status"),
    [
        ("http://192.0.2.1", False, 403),
        ("http://192.0.2.1", True, 428),
        ("https://192.0.2.1", False, 428),
        ("http://127.0.0.1", False, 428),
    ],
)
async def test_a_mounted_app_refuses_plain_http_beyond_loopback(base, insecure, status):
    host = Starlette(routes=[Mount("/a/b", Coordinator(TOKENS, insecure=insecure).app)])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host), base_url=base) as http:
        answer = await http.post("/a/b/v1/leave", headers=bearer(TOKENS["east"]))
    assert answer.status_code == status


def test_neither_end_starts_on_plain_http_beyond_loopback(rig):
    with pytest.raises(InvalidInput, match="insecure=True"):
        rig.serve(rig.coordinator(), host="192.0.2.1")
    with pytest.raises(InvalidInput, match="insecure=True"):
        rig.join("http://fl.invalid", "east").result()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tokens": {"a": "same", "b": "same"}}, "also that of 'a'"),
        ({"tokens": {"a": "same"}, "watch_token": "same"}, "also that of 'a'"),
        ({"tokens": {"a": ""}}, "1 to 512 ASCII"),
        ({"tokens": {"a": "two words"}}, "without spaces"),
        ({"tokens": ["a"]}, "must map"),
        ({"tokens": "no-such-file"}, "not a token file"),
        ({"tokens": {}, "patience": 1, "heartbeat": 1}, "heartbeat"),
        ({"tokens": {}, "wait": -1}, "wait"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(InvalidInput, match=words):
        Coordinator(**settings)


def test_a_site_is_told_of_a_wrong_token_or_address_at_once(rig, idle):
    with pytest.raises(InvalidInput, match="token is missing, unknown or revoked"):
        rig.join(idle, "east", token="wrong").result()
    with pytest.raises(InvalidInput, match="prefix"):
        rig.join(idle + "/elsewhere", "east").result()
    for url in ("localhost:80", "ftp://localhost", "https://user:secret@localhost"):
        with pytest.raises(InvalidInput, match="address must"):
            rig.join(url, "east").result()


@pytest.mark.parametrize(
    ("module", "name"),
    [("this", "s"), ("fedcore.__main__", "main"), ("fedcore.strategies", "FedAvg")],
)
def test_a_site_imports_and_builds_nothing_but_stages(module, name, capsys):
    with pytest.raises(InvalidInput, match="does not have"):
        rebuild(StageSpec(module, name, b"\x80"), [])
    assert capsys.readouterr().out == ""


class NoMetrics:
    def adapt(self, plan):
        return structs.replace(plan, client_metrics=False)


def test_metrics_that_the_plan_forbids_never_reach_the_log(rig):
    coordinator = rig.coordinator()
    run = rig.start(coordinator, ["east"], rounds=1, privacy=NoMetrics())
    with Puppet(rig.serve(coordinator), "east") as east:
        order = east.first_order()
        east.say(f"orders/{order['id']}/log", first=0, points=[("train", "leak", 1.0)])
        east.upload(order, update(metrics={"train": {"leak": 1.0}}))
        east.say("leave")
    store = run.result().store
    assert [event.examples for event in store.events(events.UpdateAccepted)] == [1]
    assert "leak" not in [event.name for event in store.events(events.MetricRecorded)]
