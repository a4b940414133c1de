"""A site's audit log: complete, written first, and telling if it was changed."""

import hashlib
import json
import types

import pytest

from fedcore import events
from fedcore.cli.dispatch import main
from fedcore.errors import RunDamaged, RunFailed
from fedcore.privacy import SecureAggregation
from fedcore_adapters.http import Limits, SitePolicy
from fedcore_adapters.http.site.audit import AuditLog
from tests.adapters.http.rig import NAMES, TOKENS, net, task_that
from tests.adapters.http.scripted import Scripted

pytestmark = pytest.mark.filterwarnings("ignore::fedcore.FedcoreWarning")


def entries_in(folder):
    return [json.loads(line) for line in (folder / "audit.jsonl").read_bytes().splitlines()]


def listening(coordinator, heard):
    """The coordinator, which calls `heard(site, upload, body)` as each body arrives."""

    async def app(scope, receive, send):
        token = dict(scope["headers"])[b"authorization"].decode().split()[1]
        site, body = next(name for name in TOKENS if TOKENS[name] == token), bytearray()

        async def tapped():
            message = await receive()
            body.extend(message.get("body", b""))
            if body and message["type"] == "http.request" and not message.get("more_body"):
                heard(site, scope["path"] if scope["method"] == "PUT" else None, bytes(body))
            return message

        await coordinator.app(scope, tapped, send)

    return types.SimpleNamespace(app=app, limits=coordinator.limits, insecure=False)


@pytest.mark.parametrize("privacy", [None, SecureAggregation()], ids=["plain", "masked"])
def test_each_byte_that_the_coordinator_receives_was_in_the_log_first(privacy, rig, tmp_path):
    messages, uploads = [], {}

    def heard(site, upload, body):
        lines = (tmp_path / site / "audit.jsonl").read_bytes().split(b"\n")[:-1]
        known = {(each["sha256"], each["bytes"]) for each in map(json.loads, lines)}
        if upload is None:
            messages.append((known, body))
        else:
            uploads.setdefault(upload, (known, bytearray()))[1].extend(body)

    def chatty(context):
        for step in range(70):
            context.log("step", step)

    coordinator = rig.coordinator(limits=Limits(body=1 << 16))
    url, both = (
        rig.serve(listening(coordinator, heard)),
        {"model": net(2000), "task": task_that(chatty)},
    )
    sites = [rig.join(url, name, state_dir=tmp_path / name, **both) for name in NAMES]
    result = rig.start(coordinator, rounds=2, privacy=privacy, **both).result()
    assert [site.result().reason for site in sites] == ["completed"] * 3

    assert max(len(body) for _, body in uploads.values()) > 1 << 16
    for known, body in (*messages, *uploads.values()):
        assert (hashlib.sha256(body).hexdigest(), len(body)) in known
    logs = {name: entries_in(tmp_path / name) for name in NAMES}
    sent = [each for log in logs.values() for each in log]
    answers = [each for each in sent if each["what"] in ("update", "test result", "reply")]
    assert sum(each["bytes"] for each in answers) == sum(len(b) for _, b in uploads.values())
    assert {"join", "progress", "leave"} < {each["what"] for each in sent}
    assert {
        (name, each["details"]["round"]): each["details"]["tensor_bytes"]
        for name, log in logs.items()
        for each in log
        if each["what"] == "update"
    } == {(e.client, e.round): e.bytes for e in result.store.events(events.UpdateAccepted)}


def test_nothing_is_sent_that_the_disk_did_not_take(rig, tmp_path):
    def lose_the_disk(context):
        (tmp_path / "audit.jsonl").rename(tmp_path / "gone")

    coordinator = Scripted({})
    site = rig.join(
        rig.serve(coordinator), "east", task=task_that(lose_the_disk), state_dir=tmp_path
    )
    with pytest.raises(RunFailed, match="audit log"):
        site.result()
    assert coordinator.uploads == []


def test_the_command_shows_what_left_under_which_settings(rig, tmp_path, capsys):
    coordinator = Scripted({"config": {"lr": 0.25}}, {"config": {"\x1b[2J": 1}})
    policy = SitePolicy(config={"lr": None})
    with pytest.raises(ValueError, match="config"):
        rig.join(rig.serve(coordinator), "east", policy=policy, state_dir=tmp_path).result()
    assert main(["audit", str(tmp_path)]) == 0
    text, (upload,) = capsys.readouterr().out, coordinator.uploads
    digest = hashlib.sha256(upload).hexdigest()
    assert f"update in round 1: {len(upload):,} bytes, sha256 {digest[:16]}" in text
    assert all(
        said in text for said in ('"lr":0.25', "16 train rows", "its rule config", "Verified")
    )
    assert "\x1b" not in text
    assert main(["audit", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["verified"], report["hash"]) == (True, entries_in(tmp_path)[-1]["hash"])
    assert digest in [each["sha256"] for each in report["entries"]]


def rehashed(line):
    body = b"{" + line.partition(b",")[2].replace(b'"bytes":11', b'"bytes":10')
    return b'{"hash":"%s",%s' % (hashlib.sha256(body[:-1]).hexdigest().encode(), body[1:])


CHANGES = {
    "a size": lambda a, b, c: [a, b.replace(b'"bytes":11', b'"bytes":10'), c],
    "a size and its hash": lambda a, b, c: [a, rehashed(b), c],
    "the first gone": lambda a, b, c: [b, c],
    "one between gone": lambda a, b, c: [a, c],
    "the last gone": lambda a, b, c: [a, b],
    "the last cut short": lambda a, b, c: [a, b, c[:-1]],
    "all gone": lambda a, b, c: [],
    "the order": lambda a, b, c: [a, c, b],
    "one twice": lambda a, b, c: [a, b, b, c],
}


@pytest.fixture
def log(tmp_path):
    written = AuditLog(tmp_path)
    for size in (10, 11, 12):
        written.append("update", size, "", {})
    return tmp_path / "audit.jsonl"


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_log_fails_the_command_and_stops_the_site(change, log, capsys):
    log.write_bytes(b"".join(CHANGES[change](*log.read_bytes().splitlines(keepends=True))))
    assert main(["audit", str(log.parent)]) == 1
    out, err = capsys.readouterr()
    assert ("Verified" in out, "was changed" in err) == (False, True)
    with pytest.raises(RunDamaged):
        AuditLog(log.parent)


def test_an_entry_that_a_crash_cut_short_is_dropped(log):
    log.write_bytes(log.read_bytes() + b'{"hash":"' + b"0" * 999)
    assert main(["audit", str(log.parent)]) == 0
    AuditLog(log.parent).append("update", 13, "", {})
    assert [each["bytes"] for each in entries_in(log.parent)] == [10, 11, 12, 13]


def test_two_writers_keep_one_chain_and_one_count_of_turns(tmp_path):
    writers = AuditLog(tmp_path), AuditLog(tmp_path)
    for writer in writers * 2:
        writer.begin_turn("train", {})
    assert (main(["audit", str(tmp_path)]), writers[1].turns["train"]) == (0, 4)


def test_a_folder_without_a_log_is_not_called_verified(tmp_path, capsys):
    assert main(["audit", str(tmp_path)]) == 2
    assert "has no audit.jsonl" in capsys.readouterr().err
