"""On a stand-in for a system without worker processes."""

from fedcore.executors import Processes
from tests.adapters.http.rig import Rig, rows, simulate


def test_sites_and_a_coordinator_that_tests_need_no_executor_named(monkeypatch):
    monkeypatch.setattr(Processes, "SUPPORTED", False)
    settings = {"rounds": 1, "test_data": rows(50, 10)}
    expected = simulate(["east"], **settings)
    with Rig() as rig:
        url = rig.serve(coordinator := rig.coordinator(executor=None))
        run = rig.start(coordinator, ["east"], **settings)
        rig.join(url, "east", executor=None).result()
        result = run.result()
    assert (result.weights_sha256, result.metrics) == (expected.weights_sha256, expected.metrics)
