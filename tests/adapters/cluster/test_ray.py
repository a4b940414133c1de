import sys
from pathlib import Path

import pytest

from fedcore.errors import InvalidInput, MissingExtra
from fedcore.executors import Processes
from fedcore.weights import weights_sha256
from fedcore_adapters.ray import RayExecutor
from tests.adapters.cluster import seeded


def test_on_a_real_cluster(sandbox):
    inner = Path(__file__).with_name("on_ray.py")
    output = sandbox.run(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", inner)
    assert "4 passed" in output or "3 passed, 1 skipped" in output


def test_worker_processes_give_the_bytes_that_clusters_must():
    result = seeded.federation(executor=Processes(workers=2)).run()
    assert weights_sha256(result.weights) == seeded.expected_sha256()
    assert result.store.find_metric("accuracy", seeded.ROUNDS) > 0.7


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtra, match=r'pip install "\.\[ray\]"'):
        RayExecutor(workers=1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"workers": 0}, "workers must be"),
        ({"gpus": -1}, "gpus must be"),
        ({"gpus": 1.5}, "whole numbers"),
        ({"resources": {"licence": "two"}}, "licence must be"),
        ({"patience": 0}, "patience must be"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(InvalidInput, match=words):
        RayExecutor(**{"workers": 1, **settings})
