import pytest
import torch
from torch import nn

from fedcore import strategies
from fedcore.privacy import LocalDP
from fedcore.privacy.accountant import epsilon_of
from tests.privacy.federations import KEY, Move, Vector, epsilons, run


def dp(noise_multiplier, **settings):
    return LocalDP(noise_multiplier=noise_multiplier, delta=1e-6, clip=0.5, **settings)


def test_updates_are_clipped_and_count_equally():
    result = run([Move([3.0, 4.0], examples=99), [0.0, 0.0]], dp(0, client_metrics=True))
    assert result.weights["w"].tolist() == pytest.approx([0.15, 0.2])


def test_each_client_adds_noise_of_its_own():
    noise = run([0.0] * 4, dp(3, key=KEY), model=Vector(100_000)).weights["w"]
    assert noise.var().item() == pytest.approx(1.5**2 / 4, rel=0.02)


def test_epsilon_allows_for_any_other_data_and_gains_nothing_from_sampling():
    assert epsilons(run([0.0] * 10, dp(3), rounds=2, cohort=1))[-1] == epsilon_of(1.5, 1, 2, 1e-6)


def test_only_a_key_repeats_the_noise():
    keyed, again, fresh, other = (run([0.0], dp(1, key=k)).weights for k in (KEY, KEY, None, None))
    assert torch.equal(keyed["w"], again["w"])
    assert not torch.equal(fresh["w"], other["w"])


def test_integer_buffers_stay():
    result = run([{"num_batches_tracked": 7}], dp(1), model=nn.BatchNorm1d(1))
    assert result.model.num_batches_tracked == 0


@pytest.mark.parametrize("strategy", [strategies.Median(), strategies.FedBuff(buffer=2)])
def test_the_server_may_do_as_it_likes_with_noised_updates(strategy):
    result = run([[0.1, 0.0]] * 3, dp(1e-4), strategy=strategy)
    assert result.weights["w"].tolist() == pytest.approx([0.1, 0], abs=1e-3)
    assert len(epsilons(result)) == 1
