"""No class name, module path or missing default is part of a format."""

import io
import struct
from typing import Any

import pytest
from msgspec import field, msgpack, structs

from fedcore import codec, events, open_run, strategies
from fedcore.errors import InvalidInput, RunMismatch
from fedcore.formats import identifier, identifier_of
from fedcore.ports.stage import Capability, Stage, capabilities_of
from fedcore.privacy.secure import messages
from fedcore_adapters.http import protocol, stage_specs
from tests.compatibility import programs
from tests.compatibility.conftest import RELEASED

EXCHANGES = msgpack.decode((RELEASED / "http.msgpack").read_bytes())
ROUTES = {
    "terms": (protocol.Poll, protocol.RunInfo | protocol.Wait | protocol.RunEnded),
    "join": (protocol.Join, None),
    "poll": (protocol.Poll, protocol.Instruction),
    "log": (protocol.ProgressBatch, None),
    "leave": (None, None),
}


def within(released, now):
    if isinstance(released, dict):
        return all(key in now and within(value, now[key]) for key, value in released.items())
    if isinstance(released, list):
        return len(released) == len(now) and all(map(within, released, now))
    return released == now


def reread(data, kind):
    """The message, which this tree writes with all that the release wrote."""
    message = msgpack.decode(data, type=kind)
    whole = structs.asdict(message) if kind is protocol.SiteReport else message
    assert within(msgpack.decode(data), msgpack.decode(msgpack.encode(whole)))
    return message


def test_the_messages_of_protocol_1_are_read_and_written_as_they_were():
    seen, stages, secure = set(), set(), set()
    for exchange in EXCHANGES:
        route, sent, answer = exchange["path"].split("/")[-1], exchange["sent"], exchange["answer"]
        if exchange["status"] != 200:
            continue
        if exchange["method"] == "PUT":
            end = 4 + struct.unpack("<I", sent[:4])[0]
            found = [reread(sent[4:end], protocol.SiteReport)]
        elif exchange["method"] == "POST":
            bodies = zip((sent, answer), ROUTES[route], strict=True)
            found = [reread(body, kind) for body, kind in bodies if kind is not None]
        else:
            continue
        seen |= set(map(type, found))
        for message in found:
            for spec in message.terms.stages if isinstance(message, protocol.RunInfo) else ():
                if spec is not None:
                    again = stage_specs.describe(stage_specs.rebuild(spec, [programs.Handshake]))
                    assert (again.module, again.name) == (spec.module, spec.name)
                    assert within(msgpack.decode(spec.fields), msgpack.decode(again.fields))
                    stages.add(spec.name)
            notes = [*getattr(message, "notes", {}).values(), getattr(message, "reply", b"")]
            for note in filter(lambda note: note.startswith(b"\x01"), notes):
                read = messages.read(note, SECURE)
                assert sorted(messages.write(read)) == sorted(note)  # A set's order may differ.
                secure.add(type(read))
    assert seen >= {protocol.RunInfo, protocol.SiteAssignment, protocol.RunEnded, protocol.Join}
    assert secure == set(messages.Message.__subclasses__())
    assert stages == {*stage_specs._BUILT_IN, "Handshake"} - LATER_STAGES


LATER_STAGES = {"AccountedDPSGD", "DynamicPenalty", "LossWeights", "OwnModel"}
"""Release 0.1.0 lacks them."""

SECURE = (
    messages.Invitation
    | messages.PublicKeys
    | messages.Peers
    | messages.Envelopes
    | messages.Delivery
    | messages.Survivors
    | messages.Shares
)


def test_the_weights_that_the_release_served_are_read():
    downloads = [each["answer"] for each in EXCHANGES if each["method"] == "GET"]
    first = codec.read(io.BytesIO(downloads[0]), programs.net().state_dict())
    assert first.keys() == programs.net().state_dict().keys()


def built_in_parts():
    for settings in (*programs.RUNS.values(), *programs.SERVED.values()):
        plan = programs.federation(**settings())._run_config.plan
        yield from (plan.strategy, plan.strategy.aggregator, plan.strategy.pacing, *plan.stages)


def test_all_that_is_built_in_has_an_identifier_and_declares_what_it_does():
    parts = [part for part in built_in_parts() if type(part).__module__.startswith("fedcore")]
    kinds = {*map(type, parts), *(getattr(strategies, name) for name in strategies.__all__)}
    kinds |= {getattr(events, name) for name in events.__all__} - {
        events.Event,
        events.UnknownEvent,
    }
    assert [kind for kind in kinds if "_identifier" not in vars(kind)] == []
    assert len(set(map(identifier_of, kinds))) == len(kinds)
    for stage in filter(lambda part: isinstance(part, Stage), parts):
        declared = Capability.NONE
        for base in type(stage).__mro__:
            declared |= vars(base).get("capabilities", Capability.NONE)
        assert capabilities_of(stage) == declared


@identifier("Handshake")
class Successor(programs.Handshake, frozen=True):
    """The stage after a rename, with new fields."""

    limit: int = 3
    layers: tuple[str, ...] = ("a", "b")
    more: dict[str, Any] = field(default_factory=dict)


def test_a_renamed_stage_with_new_fields_resumes_while_they_have_their_defaults(stored):
    folder = stored("runs/own-stages")

    def resumed(stage):
        strategy = strategies.FedAvg() | stage | programs.Halve()
        return programs.federation(run_dir=folder, strategy=strategy).run()

    with pytest.raises(RunMismatch, match="limit is 4"):
        resumed(Successor(limit=4))
    assert resumed(Successor()).rounds == programs.ROUNDS


def test_a_site_with_the_older_stage_takes_new_fields_only_at_their_defaults():
    def at_the_site(stage):
        return stage_specs.rebuild(stage_specs.describe(stage), [programs.Handshake])

    assert at_the_site(Successor(shift=0.5)) == programs.Handshake(shift=0.5)
    with pytest.raises(InvalidInput, match="it has no 'limit'"):
        at_the_site(Successor(limit=4))


def test_a_renamed_event_is_read_from_an_earlier_log(stored):
    @identifier("RoundTimed")
    class Timing(events.Event, frozen=True):
        phases: dict[str, float]
        note: str = "none"

    with open_run(stored("runs/fedavg")) as store:
        assert [(each.round, each.note) for each in store.events(Timing)] == [
            (1, "none"),
            (2, "none"),
        ]
