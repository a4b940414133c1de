import subprocess
import sys

import pytest

from fedcore import compression, samplers, strategies
from fedcore.errors import MissingExtra, UnsoundMix
from fedcore.ports.plan import Plan
from fedcore.privacy import CentralDP, LocalDP, SecureAggregation
from fedcore.privacy.central import SecretPoisson
from tests.privacy.federations import federation

CENTRAL = CentralDP(epsilon=2, delta=1e-6, clip=1)
LOCAL = LocalDP(epsilon=2, delta=1e-6, clip=1)
SECURE = SecureAggregation()


def plan(**settings):
    return Plan(rounds=1, population=8, cohort=4, strategy=strategies.FedAvg(), **settings)


@pytest.mark.parametrize(
    ("privacy", "settings", "reason"),
    [
        (CENTRAL, {"strategy": strategies.Median()}, "robust rule"),
        (CENTRAL, {"strategy": strategies.FedBuff()}, "FedBuff"),
        (CENTRAL, {"strategy": strategies.Scaffold()}, "without clipping or noise"),
        (CENTRAL, {"strategy": strategies.FedNova()}, "without clipping or noise"),
        (CENTRAL, {"strategy": strategies.Synchronous()}, "pacing"),
        (CENTRAL, {"round_deadline": 5}, "deadline"),
        (CENTRAL, {"over_select": 1}, "over-selection"),
        (CENTRAL, {"sampler": samplers.Uniform()}, "no amplification"),
        (CENTRAL, {"sampler": samplers.ByLoss()}, "no amplification"),
        (LOCAL, {"strategy": strategies.Scaffold()}, "without clipping or noise"),
        (SECURE, {"strategy": strategies.Krum()}, "robust rule"),
        (SECURE, {"strategy": strategies.FedBuff()}, "FedBuff"),
        (SECURE, {"compression": compression.TopK(0.1)}, "sparsity"),
        ([CENTRAL, SECURE], {"compression": compression.Half()}, "one encoding"),
        ([CENTRAL, CENTRAL], {}, "one budget"),
        ([CENTRAL, LOCAL], {}, "one budget"),
        ([LOCAL, SECURE, CENTRAL], {}, "one budget"),
        ([SECURE, SECURE], {}, "masked once"),
    ],
)
def test_an_unsound_mix_is_refused_when_the_federation_is_built(privacy, settings, reason):
    with pytest.raises(UnsoundMix, match=reason):
        federation([0.0] * 8, privacy, cohort=6, **settings)


@pytest.mark.parametrize("setting", ["real_time", "cohort_varies"])
def test_central_dp_needs_a_fixed_and_independent_chance_for_each_client(setting):
    with pytest.raises(UnsoundMix, match="CentralDP cannot be combined"):
        CENTRAL.adapt(plan(**{setting: True}))


def test_a_seeded_poisson_sampler_is_replaced_by_a_secret_one():
    sampler = CENTRAL.adapt(plan(sampler=samplers.Poisson())).sampler
    assert (type(sampler), sampler.rate) == (SecretPoisson, 0.5)


@pytest.mark.parametrize(
    ("privacy", "module"), [(CENTRAL, "dp_accounting"), (SECURE, "cryptography")]
)
def test_a_missing_extra_is_named(privacy, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtra, match=r"\.\[privacy\]"):
        federation([0.0] * 2, privacy)


def test_the_extra_is_imported_only_when_it_is_used():
    script = (
        "import sys, fedcore.privacy; print({'cryptography', 'dp_accounting'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
