import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.data import IID, Dirichlet, LabelShards, Partitioner, QuantitySkew
from fedcore.errors import InvalidInput

LABELS = np.arange(10_000) % 10
DRAWN = [
    IID(),
    Dirichlet(0.5),
    Dirichlet(1e-9),
    Dirichlet(0.01, balance=True),
    LabelShards(1),
    QuantitySkew(0.01),
]


def counts(partition, clients, seed=0):
    shares = partition.split(LABELS, clients, seed=seed).values()
    return np.array([np.bincount(LABELS[rows], minlength=10) for rows in shares])


@given(st.sampled_from(DRAWN), st.lists(st.integers(0, 5), min_size=1), st.data())
def test_disjoint_complete_and_no_client_empty(partition, labels, data):
    clients = data.draw(st.integers(1, len(labels)))
    shares = list(partition.split(labels, clients, seed=data.draw(st.integers(0, 99))).values())
    assert len(shares) == clients
    assert all(map(len, shares))
    assert sorted(np.concatenate(shares)) == list(range(len(labels)))


@pytest.mark.parametrize("partition", DRAWN)
def test_the_seed_decides(partition):
    assert (counts(partition, 20) == counts(partition, 20)).all()
    assert (counts(partition, 20) != counts(partition, 20, seed=1)).any()


def test_extreme_skew_on_few_rows():
    shares = Dirichlet(0.01).split(LABELS[:1000], 100)
    assert len(shares) == 100
    assert min(map(len, shares.values())) >= 1


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    shares = np.array([counts(Dirichlet(alpha), 10, seed) for seed in range(30)]) / 1000
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.15)


def test_balance_gives_a_full_client_no_further_class():
    found = counts(Dirichlet(0.1, balance=True), 10)
    full_before = found.cumsum(axis=1) - found >= 1000
    assert full_before.any()
    assert not found[full_before].any()


def test_shards_give_equal_clients_two_labels_at_most():
    found = counts(LabelShards(2), 100)
    assert (found.sum(axis=1) == 100).all()
    assert set((found > 0).sum(axis=1)) == {1, 2}


def test_quantity_skew_keeps_the_mix_of_labels():
    found = counts(QuantitySkew(0.5), 10)
    sizes = found.sum(axis=1)
    assert sizes.max() > 10 * sizes.min()
    assert found[sizes.argmax()] / sizes.max() == pytest.approx([0.1] * 10, abs=0.03)


def test_refusals():
    with pytest.raises(InvalidInput, match=r"more clients \(4\) than training rows \(3\)"):
        Dirichlet().split([0, 1, 0], 4)
    with pytest.raises(InvalidInput, match="need 4 training rows"):
        LabelShards(2).split([0, 1, 0], 2)
    with pytest.raises(InvalidInput, match="alpha is nan"):
        QuantitySkew(float("nan"))


def test_a_file_can_name_a_partitioner():
    assert msgspec.convert({"name": "dirichlet", "alpha": 0.1}, Partitioner) == Dirichlet(0.1)
