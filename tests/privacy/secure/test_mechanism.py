import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec import structs
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData, events, executors, strategies
from fedcore.errors import InvalidInput
from fedcore.privacy import AdaptiveClipping, CentralDP, LocalDP, SecureAggregation
from fedcore.privacy.secure.mechanism import Masking
from fedcore.training import LocalSGD
from tests.privacy.federations import KEY, Move, Vector, federation, metric, run

KEYS, ENVELOPES, UPDATE, SHARES, NEVER = range(5)
_MESSAGES = {KEYS: b"Invitation", ENVELOPES: b"Peers", SHARES: b"Survivors"}


class Flaky(Masking, frozen=True, kw_only=True):
    """Each client fails in the phase given for it."""

    leaves: tuple[int, ...]

    def adapt(self, plan):
        return structs.replace(plan, masking=(self,))

    def answer(self, message, client, memory):
        if _MESSAGES.get(self.leaves[client], b"no message at all") in message[:16]:
            raise ConnectionError("gone")
        return super().answer(message, client, memory)

    def send(self, update, visit):
        if self.leaves[update.client] == UPDATE:
            raise ConnectionError("gone")
        return super().send(update, visit)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0, 1, 2, 3, 4, 4, 4]), min_size=5, max_size=5))
def test_dropouts_give_the_survivors_mean_or_the_old_model(leaves):
    assume(max(leaves) > UPDATE)  # A run in which every client fails ends with an error.
    stage = Flaky(
        count=3, fraction=None, neighbours=None, max_value=99, max_examples=9, leaves=tuple(leaves)
    )
    result = run([Move([2.0**c, -0.25], examples=c + 1) for c in range(5)], stage)
    skipped = result.store.last(events.RoundCompleted).skipped
    if leaves.count(NEVER) < 3:
        assert skipped
        assert result.weights["w"].tolist() == [0, 0]
        return
    survivors = [c for c in range(5) if leaves[c] > UPDATE]
    mean = sum(2**c * (c + 1) for c in survivors) / sum(c + 1 for c in survivors)
    assert result.weights["w"].tolist() == pytest.approx([mean, -0.25], rel=2e-7)
    failed = {event.client for event in result.store.events(events.ClientFailed)}
    assert failed == {c for c in range(5) if leaves[c] != NEVER}


def test_sixteen_clients_of_60_000_examples_do_not_overflow():
    result = run([Move([1000.0, -(2.0**-20)], examples=60_000)] * 16, SecureAggregation())
    assert result.weights["w"].tolist() == pytest.approx([1000, -(2.0**-20)], rel=2e-7)


def test_a_bad_update_is_reported_by_its_client_and_costs_only_itself():
    changes = [1.0, 3.0, 1001.0, float("nan"), Move(1.0, examples=10**6 + 1), Move(1.0, examples=0)]
    result = run(changes, SecureAggregation(threshold=2))
    assert result.weights["w"].tolist() == [2, 2]
    reasons = [event.reason for event in result.store.events(events.UpdateRejected)]
    for reason, words in zip(reasons, ("±1000", "NaN", "max_examples", "no examples"), strict=True):
        assert words in reason


class Garbling(Flaky, frozen=True, kw_only=True):
    def answer(self, message, client, memory):
        reply = super().answer(message, client, memory)
        return (
            reply[:-1] + bytes([reply[-1] ^ 1])
            if b"Survivors" in message[:16] and not client
            else reply
        )


def test_a_wrong_share_aborts_the_round_rather_than_spoil_the_model():
    stage = Garbling(
        count=2, fraction=None, neighbours=None, max_value=9, max_examples=9, leaves=(NEVER,) * 3
    )
    result = run([1.0] * 3, stage)
    assert "did not cancel" in result.store.last(events.RoundCompleted).skipped
    assert result.weights["w"].tolist() == [0, 0]


@pytest.mark.parametrize(("threshold", "needed"), [(None, 4), (3, 3), (0.8, 5), (0.01, 2)])
def test_the_threshold_is_a_majority_a_count_or_a_fraction(threshold, needed):
    for working, moved in ((needed, 1), (needed - 1, 0)):
        changes = [1.0] * working + [None] * (6 - working)
        assert run(changes, SecureAggregation(threshold=threshold)).weights["w"][0] == moved


@pytest.mark.parametrize(
    "strategy", [strategies.FedAdam(), strategies.Scaffold(), strategies.FedNova()]
)
def test_real_training_matches_plain_aggregation(strategy):
    generator = torch.Generator().manual_seed(0)
    clients = {
        f"site {i}": ClientData(
            train=TensorDataset(torch.randn(rows, 4, generator=generator), torch.arange(rows) % 3)
        )
        for i, rows in enumerate((10, 20, 30, 40, 20, 10))
    }
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    common = {"task": LocalSGD(), "clients": clients, "model": model, "strategy": strategy}
    plain, secure = (
        run([], privacy, rounds=3, cohort=5, **common).weights
        for privacy in (None, SecureAggregation(neighbours=2))
    )
    assert (plain.pop("0.num_batches_tracked") > 0, secure.pop("0.num_batches_tracked")) == (
        True,
        0,
    )
    torch.testing.assert_close(secure, plain, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_it_composes_with_central_dp_in_either_order(order):
    dp = CentralDP(noise_multiplier=0, delta=1e-6, clip=1, adaptive=AdaptiveClipping())
    changes = [Move([3.0, 4.0], examples=50), [0.0, 0.2], [0.2, 0.0], None]
    result = run(changes, [dp, SecureAggregation(threshold=2)][::order])
    assert result.weights["w"].tolist() == pytest.approx([0.2, 0.25])
    assert metric(result, "clipped_fraction") == [0.375]


def test_an_aborted_round_has_no_noise_and_no_charge():
    dp = CentralDP(noise_multiplier=1, delta=1e-6, clip=1)
    result = run([0.1, 0.1, None], [dp, SecureAggregation(threshold=3)])
    assert "threshold of 3" in result.store.last(events.RoundCompleted).skipped
    assert not result.weights["w"].any()
    assert not result.store.events(events.PrivacySpent)


@pytest.mark.parametrize(("kind", "variance"), [(CentralDP, 1 / 16), (LocalDP, 1 / 4)])
def test_noise_is_as_large_under_the_masks(kind, variance):
    dp = kind(noise_multiplier=1, delta=1e-6, clip=1, key=KEY)
    result = run([0.0] * 4, [dp, SecureAggregation()], model=Vector(100_000))
    assert result.weights["w"].var().item() == pytest.approx(variance, rel=0.02)


def test_worker_processes_give_the_same_bytes():
    privacy = [CentralDP(noise_multiplier=1, delta=1e-6, clip=1, key=KEY), SecureAggregation()]
    here, there = (
        run([0.1, 0.2, 3.0, None], privacy, rounds=2, executor=executor).weights["w"]
        for executor in (executors.InProcess(), executors.Processes(workers=1))
    )
    assert here.all()
    assert torch.equal(here, there)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"threshold": 1}, "at least 2"),
        ({"threshold": 2.5}, "at most 1"),
        ({"threshold": 6}, "every round would be aborted"),
        ({"threshold": 4, "neighbours": 2}, "a group has only 3"),
        ({"neighbours": 3}, "must be even"),
        ({"max_value": 1e9}, "64 bits cannot hold"),
    ],
)
def test_bad_settings_are_refused_before_any_round(settings, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        federation([0.0] * 5, SecureAggregation(**settings))
