"""Real sites and a real coordinator, with a tap on all that reaches it."""

import sqlite3
from contextlib import closing

import pytest
import torch

from fedcore import ClientData, FLTask, codec, events
from fedcore.errors import InvalidInput
from fedcore.privacy import CentralDP, LocalDP, SecureAggregation
from fedcore.privacy.primitives import new_key, public_key
from fedcore.weights import raw_bytes
from fedcore.work.validation import UpdateValidator
from tests.adapters.http.rig import TOKENS, Rig
from tests.privacy.federations import KEY, Move, Vector, epsilons, move, run

SIZE = 4096
NAMES = sorted(TOKENS)
UPDATES = torch.randn(3, SIZE, generator=torch.Generator().manual_seed(0)) / 100
MOVES = [*map(Move, UPDATES), Move(None)]


class Tap:
    def __init__(self, monkeypatch):
        self.received, self.sent, self.tensors, self.secrets = bytearray(), bytearray(), [], []
        accept = UpdateValidator.accept

        def decoded(intake, update, broadcast):
            self.tensors += [t.clone() for t in (*update.delta.values(), *update.extras.values())]
            return accept(intake, update, broadcast)

        def remembered():
            self.secrets.append(key := new_key())
            return key

        monkeypatch.setattr(UpdateValidator, "accept", decoded)
        monkeypatch.setattr("fedcore.privacy.secure.client.new_key", remembered)

    def around(self, app):
        async def tapped(scope, receive, send):
            async def take():
                message = await receive()
                self.received += message.get("body", b"")
                return message

            async def give(message):
                self.sent += message.get("body", b"")
                await send(message)

            await app(scope, take, give)

        return tapped

    def likeness(self):
        """The highest correlation of any tensor received with any plain update."""
        rows = [t[2 : 2 + SIZE] if len(t) > SIZE else t for t in self.tensors if t.ndim]
        matrix = torch.corrcoef(torch.stack([row.double() for row in (*UPDATES, *rows)]))
        return matrix[:3, 3:].abs().max()


def at_sites(privacy, tap, **settings):
    common = {"task": FLTask.from_trainer_and_tester(move), "model": Vector(SIZE)}
    with Rig() as rig:
        coordinator = rig.coordinator()
        coordinator.app = tap.around(coordinator.app)
        url = rig.serve(coordinator)
        for name, data in zip(NAMES, MOVES, strict=True):
            rig.join(url, name, data=ClientData(train=data), **common)
        return rig.start(coordinator, NAMES, privacy=privacy, **common, **settings).result()


def contents(run_dir):
    """Every byte of a run folder, and of the tensors that are encoded in it."""
    with closing(sqlite3.connect(run_dir / "log.sqlite")) as log:
        encoded = [body for (body,) in log.execute("SELECT body FROM client_states")]
    encoded += [path.read_bytes() for path in run_dir.rglob("*.fct")]
    decoded = [raw_bytes(tensor) for data in encoded for tensor in codec.decode(data).values()]
    return b"".join([*decoded, *(p.read_bytes() for p in run_dir.rglob("*") if p.is_file())])


def test_the_coordinator_gets_the_private_sum_and_nothing_of_one_client(monkeypatch, tmp_path):
    privacy = [CentralDP(epsilon=2, delta=1e-6, clip=1, key=KEY), SecureAggregation(threshold=3)]
    expected = run(MOVES, privacy, model=Vector(SIZE), rounds=2)
    result = at_sites(privacy, tap := Tap(monkeypatch), rounds=2, run_dir=tmp_path)

    assert len(result.store.events(events.UpdateAccepted)) == 6
    assert torch.equal(result.weights["w"], expected.weights["w"])
    assert epsilons(result) == epsilons(expected)

    assert [tensor.dtype for tensor in tap.tensors] == [torch.int64] * 6
    assert tap.likeness() < 0.1
    stored = contents(tmp_path)
    assert public_key(tap.secrets[0]) in tap.received
    assert result.weights["w"][:4].numpy().tobytes() in stored
    plain = [update[:4].numpy().tobytes() for update in (*UPDATES, UPDATES.sum(0))]
    for hidden in (*tap.secrets, *plain, KEY.encode()):
        assert hidden not in tap.received + tap.sent + stored


@pytest.mark.parametrize(("noise", "seen"), [(0, True), (1, False)])
def test_local_noise_is_added_before_the_update_leaves_the_site(noise, seen, monkeypatch):
    privacy = LocalDP(noise_multiplier=noise, delta=1e-6, clip=1)
    at_sites(privacy, tap := Tap(monkeypatch), rounds=1)
    assert (tap.likeness() > 0.1) == seen


def test_a_key_for_local_noise_is_never_sent_to_sites():
    privacy = LocalDP(epsilon=2, delta=1e-6, clip=1, key=KEY)
    with Rig() as rig, pytest.raises(InvalidInput, match="cannot be described to sites"):
        rig.start(rig.coordinator(), privacy=privacy).result()
