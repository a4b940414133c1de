import msgspec
import numpy as np
import pytest

from fedcore.data import CDF, MinMax, Summary, ZScore


@pytest.fixture
def sites():
    random = np.random.default_rng(0)
    return [
        random.lognormal(size=5000),
        random.normal(40, 3, size=700),
        random.integers(3, size=2000).astype(float),
        np.array([np.nan, -5.0, np.inf]),
        np.array([]),
    ]


def test_pooled_summaries_match_the_pooled_rows(sites):
    sent = [msgspec.json.encode(Summary.of(site)) for site in sites]
    pooled = Summary.pool(msgspec.json.decode(message, type=Summary) for message in sent)
    rows = np.concatenate(sites)
    rows = rows[np.isfinite(rows)]
    assert (pooled.count, pooled.missing) == (len(rows), 2)
    assert (pooled.mean, pooled.variance) == pytest.approx((rows.mean(), rows.var()), rel=1e-12)
    assert (pooled.quantile(0), pooled.quantile(1)) == (rows.min(), rows.max())
    for share in np.linspace(0, 1, 101):
        value = pooled.quantile(share)
        assert (rows < value).mean() - 0.01 <= share <= (rows <= value).mean() + 0.01


def test_the_order_of_sites_changes_nothing(sites):
    summaries = [Summary.of(site) for site in sites]
    assert Summary.pool(summaries) == Summary.pool(reversed(summaries))


def test_a_large_offset_costs_no_precision():
    pooled = Summary.pool([Summary.of([1e12, 1e12 + 2]), Summary.of([1e12 + 4])])
    assert pooled.variance == pytest.approx(8 / 3)


def test_each_normalizer_gives_its_distribution(sites):
    rows = np.concatenate(sites[:2])
    summary = Summary.pool(map(Summary.of, sites[:2]))
    z, unit, ranks = (kind.fit(summary)(rows) for kind in (ZScore, MinMax, CDF))
    assert (z.mean(), z.std()) == pytest.approx((0, 1))
    assert (unit.min(), unit.max()) == (0, 1)
    assert np.sort(ranks) == pytest.approx(np.linspace(0, 1, len(rows)), abs=0.015)


@pytest.mark.parametrize(("kind", "expected"), [(ZScore, 0), (MinMax, 0), (CDF, 0.5)])
def test_constant_and_empty_columns(kind, expected):
    constant = kind.fit(Summary.pool([Summary.of([0.1] * 3), Summary.of([0.1] * 7)]))
    assert constant([0.1]) == [expected]
    assert abs(constant([0.2])) < 1
    assert kind.fit(Summary.of([np.nan]))([0]) == [expected]
