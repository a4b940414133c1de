import pytest
import torch

from fedcore import Federation, events, executors, open_run
from fedcore.checkpointing import KeepLastN
from fedcore.compression import Quantize, TopK
from fedcore.data import load
from fedcore.errors import UnsoundMix
from fedcore.training import LocalSGD, linear
from fedcore.weights import size_of
from tests.codec.samples import assert_same


@pytest.fixture(scope="module")
def run():
    data = load(clients=3)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = linear(data.input_shape, data.outputs)

    def run(**settings):
        return Federation(
            task=LocalSGD(lr=0.5, batch_size=100),
            model=model,
            clients=data.clients,
            test_data=data.test,
            executor=executors.InProcess(),
            **settings,
        ).run()

    return run


def sizes(result):
    return {event.bytes for event in result.store.events(events.UpdateAccepted)}


def test_error_feedback_makes_up_for_sparse_uploads(run):
    def loss(*compression):
        return run(rounds=12, compression=list(compression)).store.find_metric("loss", 12)

    exact, forgetful = loss(), loss(TopK(0.05, error_feedback=False), Quantize(4))
    assert loss(TopK(0.05), Quantize(4)) - exact < (forgetful - exact) / 2


@pytest.mark.parametrize("first", [Quantize(), TopK(0.5)], ids=str)
def test_top_k_after_another_lossy_stage_is_refused_before_any_round(run, first):
    with pytest.raises(UnsoundMix, match="Put TopK first"):
        run(rounds=1, compression=[first, TopK()])


def test_bytes_are_raw_sizes_unless_they_are_measured(run):
    plain = run(rounds=1)
    assert sizes(plain) == {size_of(plain.weights.values())} == {2600}
    assert sizes(run(rounds=1, compression=Quantize(8))) == {650 + 2 * 6}
    measured = run(rounds=1, compression=Quantize(8), measure_bytes=True)
    assert 662 not in sizes(measured) and max(sizes(measured)) < 1100


def test_the_error_survives_a_restart_and_checkpoints_are_exact(run, tmp_path):
    settings = {"compression": [TopK(0.05), Quantize(4)], "checkpointing": KeepLastN(1)}
    run(rounds=2, run_dir=tmp_path, **settings)
    resumed = run(rounds=4, run_dir=tmp_path, **settings)
    assert_same(resumed.weights, run(rounds=4, **settings).weights)
    with open_run(tmp_path) as store:
        assert_same(store.load(4), resumed.weights)
