from bench.privacy.audit import audit
from tests.privacy.federations import KEY


def test_canaries_refute_the_claim_only_when_the_noise_is_cut():
    honest, cut = (audit(canaries=400, rate=1, rounds=1, cut=by, key=KEY) for by in (1, 10))
    assert honest.lower_bound < honest.claimed == cut.claimed < cut.lower_bound
