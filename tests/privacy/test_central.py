import math

import numpy as np
import pytest
import torch
from msgspec import structs
from rich.pretty import pretty_repr
from torch import nn

from fedcore import events, strategies
from fedcore.errors import InvalidInput
from fedcore.ports.stage import Stage
from fedcore.privacy import AdaptiveClipping, CentralDP, SimulatedCohort
from fedcore.privacy.accountant import epsilon_of
from fedcore.privacy.clipping import VOTE
from tests.privacy.federations import KEY, Move, Vector, epsilons, metric, run


def dp(noise_multiplier=0, clip=1, **settings):
    return CentralDP(noise_multiplier=noise_multiplier, delta=1e-6, clip=clip, **settings)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
        self.also_a = self.a


class Distort(Stage, frozen=True, kw_only=True):
    """Lossy compression at its worst, or a faulty site."""

    def adapt(self, plan):
        return structs.replace(plan, compression=(self,))

    def receive(self, update, receipt):
        update.delta["w"].mul_(100)
        return structs.replace(update, extras={VOTE: torch.tensor(1e6, dtype=torch.float64)})


def test_one_norm_spans_all_tensors_and_counts_tied_ones_once():
    model = run([{"a": 3.0, "b": 4.0}], dp(), model=Tied()).model
    assert [model.a.item(), model.b.item(), model.also_a.item()] == pytest.approx([0.6, 0.8, 0.6])


def test_weights_are_equal_and_the_divisor_is_fixed():
    changes = [Move([0.5, 0.0], examples=1000), [0.0, 9.0], [0.0, 0.0], [math.nan, 0.0], None]
    result = run([*changes, Move([1.0, 1.0], examples=0)], dp(), quorum=6)
    assert result.weights["w"].tolist() == pytest.approx([0.5 / 6, 1 / 6])
    assert [event.client for event in result.store.events(events.UpdateRejected)] == [3]


def test_an_update_and_its_vote_are_bounded_again_after_decoding():
    result = run([[0.3, 0.4]], [dp(), Distort()])
    assert result.weights["w"].tolist() == pytest.approx([0.6, 0.8])
    assert metric(result, "clipped_fraction") == [1]


@pytest.mark.parametrize(
    ("settings", "deviation"),
    [
        ({}, 1.5 * 0.4 / 4),
        ({"adaptive": AdaptiveClipping(share=0.36)}, 1.5 * 0.4 / 4 / 0.8),
        ({"simulate": SimulatedCohort(cohort=1000, population=10**5)}, 1.5 * 0.4 / 1000),
    ],
)
def test_the_noise_on_zero_updates_has_the_stated_variance(settings, deviation):
    noise = run([0.0] * 4, dp(1.5, clip=0.4, key=KEY, **settings), model=Vector(200_000)).weights[
        "w"
    ]
    assert noise.var().item() == pytest.approx(deviation**2, rel=0.01)
    assert abs(noise.mean()) < 0.01 * deviation


def test_an_empty_cohort_still_gets_its_noise():
    result = run([0.0] * 20, dp(1, key=KEY), model=Vector(50_000), rounds=8, cohort=1)
    assert 0 in [event.cohort for event in result.store.events(events.RoundStarted)]
    assert len(epsilons(result)) == 8
    assert result.weights["w"].var().item() == pytest.approx(8, rel=0.03)


def test_cohorts_are_poisson_and_accounted_as_such():
    result = run([0.0] * 40, dp(key=KEY), rounds=40, cohort=4)
    sizes = [event.cohort for event in result.store.events(events.RoundStarted)]
    assert np.mean(sizes) == pytest.approx(4, abs=0.8)
    assert 2 < np.var(sizes) < 6
    assert epsilons(run([0.0] * 40, dp(1), cohort=4)) == [epsilon_of(1, 0.1, 1, 1e-6)]
    assert epsilons(run([0.0] * 4, dp(1))) == [epsilon_of(1, 1, 1, 1e-6)]


def test_noise_and_cohorts_follow_the_key_and_never_the_seed():
    def outcome(key, seed):
        result = run([0.0] * 40, dp(1, key=key), cohort=20, seed=seed)
        cohort = [event.client for event in result.store.events(events.UpdateAccepted)]
        return result.weights["w"].tolist(), cohort

    assert outcome(KEY, seed=0) == outcome(KEY, seed=1)
    for first, second in zip(outcome(None, seed=0), outcome(None, seed=0), strict=True):
        assert first != second


def test_one_key_never_puts_the_same_noise_on_two_values():
    first, second = (
        run([x], dp(1, key=KEY), model=Vector(1000)).weights["w"] for x in (0.0, 0.001)
    )
    assert (first - second).std() > 1.3


def test_the_key_is_in_no_repr_and_no_file(tmp_path):
    privacy = dp(1, key=KEY)
    run([0.0], privacy, run_dir=tmp_path)
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"noise_multiplier" in files
    assert KEY.encode() not in files + (repr(privacy) + pretty_repr(privacy)).encode()


def test_float_buffers_share_the_norm_and_integer_buffers_stay():
    change = {"bias": 3.0, "running_mean": 4.0, "num_batches_tracked": 7}
    shared = run([change], dp(), model=nn.BatchNorm1d(1)).model
    assert [shared.bias.item(), shared.running_mean.item()] == pytest.approx([0.6, 0.8])
    assert shared.num_batches_tracked == 0
    local = run([change], dp(buffers="local"), model=nn.BatchNorm1d(1)).model
    assert [local.bias.item(), local.running_mean.item()] == pytest.approx([1, 0])


def test_noise_leaves_no_negative_variance():
    model = run([{}], dp(10), model=nn.BatchNorm1d(100), rounds=2).model
    assert model.running_var.min() >= 0
    assert model.running_var.std() > 1


def test_the_server_optimizer_sees_only_the_noised_mean():
    result = run(
        [0.0], dp(1, key=KEY), model=Vector(20_000), strategy=strategies.FedAvg(server_lr=3)
    )
    assert result.weights["w"].std().item() == pytest.approx(3, rel=0.03)


def test_client_metrics_are_withheld_unless_asked_for():
    def reported(privacy):
        store = run([Move(0.1, examples=7)], privacy).store
        names = {event.name for event in store.events(events.MetricRecorded) if event.client == 0}
        return names, store.last(events.UpdateAccepted).examples

    assert reported(dp()) == (set(), 1)
    assert reported(dp(client_metrics=True)) == ({"loss", "progress"}, 7)


def test_the_clipped_fraction_and_signal_to_noise_are_noisy_estimates():
    changes = [1.0, 1.0, 1.0, 0.0]
    assert metric(run(changes, dp()), "clipped_fraction") == [0.75]
    result = run(changes, dp(0.01, key=KEY), model=Vector(10_000), rounds=40)
    fractions = metric(result, "clipped_fraction")
    assert np.std(fractions) == pytest.approx(3 * 0.01 / 4, rel=0.3)
    assert metric(result, "signal_to_noise") == pytest.approx([3 / (0.01 * 100)] * 40, rel=0.03)


@pytest.mark.parametrize("start", [0.5, 100])
def test_adaptive_clipping_finds_the_quantile_within_the_same_epsilon(start):
    privacy = dp(0.1, clip=start, adaptive=AdaptiveClipping(quantile=0.75, rate=1), key=KEY)
    result = run([[float(norm), 0.0] for norm in range(1, 9)], privacy, rounds=25)
    assert 5.5 < metric(result, "clip")[-1] < 7.5
    assert epsilons(result)[-1] == epsilon_of(0.1, 1, 25, 1e-6)


def test_the_quantile_is_estimated_with_its_share_of_the_noise():
    privacy = dp(0.1, adaptive=AdaptiveClipping(share=0.04, rate=1e-3), key=KEY)
    fractions = metric(run([0.0, 9.0], privacy, rounds=60), "clipped_fraction")
    assert np.std(fractions) == pytest.approx(0.1 / 0.2 / 2 / 2, rel=0.25)


def test_a_simulation_is_labelled_and_the_true_epsilon_is_still_told():
    larger = SimulatedCohort(cohort=100, population=1000)
    result = run([0.0] * 2, CentralDP(epsilon=2, delta=1e-6, clip=1, simulate=larger), rounds=2)
    assert result.rounds == 2
    assert metric(result, "simulated_epsilon")[-1] == pytest.approx(2, rel=0.01)
    assert epsilons(result)[-1] > 1000


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"epsilon": None}, "needs epsilon"),
        ({"epsilon": 0}, "epsilon must be"),
        ({"epsilon": math.inf}, "epsilon must be"),
        ({"delta": 0}, "delta must be"),
        ({"delta": 1}, "delta must be"),
        ({"clip": 0}, "clip must be"),
        ({"noise_multiplier": -1}, "noise_multiplier must be"),
        ({"buffers": "noise"}, "buffers must be"),
        ({"client_metrics": "no"}, "client_metrics must be"),
        ({"adaptive": True}, r"adaptive must be AdaptiveClipping\("),
        ({"key": "0"}, "key must be"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        CentralDP(**{"epsilon": 2, "delta": 1e-6, "clip": 1} | settings)
