"""A coordinator keeps a large model's weights in files. Here every model counts as large."""

import gc
import mmap
from pathlib import Path

import pytest
import torch

from fedcore import strategies
from fedcore.weights import mapped, weights_sha256
from fedcore.work import validation
from fedcore_adapters.http.coordinator import session
from tests.adapters.http.rig import simulate

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="nothing is mapped")


@pytest.fixture
def served(rig, tmp_path, monkeypatch):
    def served(**settings):
        monkeypatch.setattr(session, "_WEIGHTS_IN_MEMORY", 0)
        monkeypatch.setattr(validation, "_LARGE", 0)
        monkeypatch.setattr(mapped, "_PIECE", 64)
        rig.join_all(rig.serve(coordinator))
        return rig.start(coordinator, **settings).result()

    (tmp_path / "spool").mkdir()
    coordinator = rig.coordinator(spool_dir=tmp_path / "spool")
    return served


def mappings_in(folder):
    gc.collect()
    return Path("/proc/self/maps").read_text().count(str(folder))


@pytest.mark.parametrize(
    "settings", [{"block_size": 2}, {"strategy": strategies.FedAdam()}], ids=["blocks", "FedAdam"]
)
def test_the_bytes_are_the_simulations(settings, served, tmp_path):
    expected = simulate(**settings).weights_sha256
    assert served(run_dir=tmp_path / "run", **settings).weights_sha256 == expected


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's /proc")
def test_the_results_model_weights_and_store_are_apart_and_free_their_files(
    served, simulated, tmp_path, rig
):
    result, expected = served(), simulated.weights_sha256
    assert mappings_in(tmp_path / "spool") >= 3
    with torch.no_grad():
        for parameter in result.model.parameters():
            assert parameter.requires_grad
            parameter.add_(1)
    mapped.page_out()
    assert result.weights_sha256 == expected
    result.weights["0.weight"].zero_()
    assert result.model[0].weight.equal(simulated.model[0].weight + 1)
    assert weights_sha256(result.model_at(3).state_dict()) == expected
    del result, parameter
    rig.close()
    assert mappings_in(tmp_path / "spool") == 0


def test_a_folder_that_fails_costs_only_memory(served, simulated, tmp_path, caplog):
    (tmp_path / "spool").rmdir()
    assert served().weights_sha256 == simulated.weights_sha256
    assert "stay in memory" in caplog.text
