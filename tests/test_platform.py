import pytest
import torch

from fedcore import events, get_platform, open_run, set_platform
from fedcore.platform import GenericPlatform, Platform
from tests import small


class Recording(GenericPlatform):
    def __init__(self, root=None):
        super().__init__(root)
        self.metrics, self.heard, self.asked = [], [], 0

    def consume_metrics(self, metrics, iteration, context=None):
        self.metrics.append((iteration, metrics["test/loss"], context["job"]))

    def get_distributed_addresses(self, verbose=False):
        self.asked += 1
        return 0, None

    def get_platform_context(self):
        return {**super().get_platform_context(), "job": 7, "device": torch.device("cpu")}

    def get_default_callbacks(self):
        return [self.heard.append]


def test_the_engine_uses_all_five_methods(tmp_path):
    platform = Recording(tmp_path / "shared")
    result = small.federation(platform=platform, run_dir=tmp_path / "run").run()
    store = open_run(tmp_path / "run")
    assert platform.metrics == [(round, loss, 7) for round, loss in store.series("loss").items()]
    assert (platform.heard, platform.asked) == (store.events(), 1)
    context = store.last(events.RunStarted).context
    assert (context["job"], context["device"], context["torch"]) == (7, "cpu", torch.__version__)
    assert store.checkpoint_path(3).is_relative_to(tmp_path / "shared" / "checkpoints")
    assert small.same(store.load(3), result.weights)


def test_the_default_is_read_when_a_federation_is_built():
    platform = Recording()
    set_platform(platform)
    try:
        assert get_platform() is platform
        federation = small.federation()
    finally:
        set_platform(None)
    federation.run()
    assert len(platform.metrics) == 3
    assert isinstance(get_platform(), Platform)
    assert get_platform() is not platform


@pytest.mark.parametrize("method", [name for name in vars(Platform) if not name.startswith("_")])
def test_a_failing_platform_never_stops_training(tmp_path, method):
    broken = type("Broken", (GenericPlatform,), {method: lambda *arguments: 1 / 0})
    result = small.federation(platform=broken(), run_dir=tmp_path).run()
    (failure,) = result.store.events(events.SubscriberFailed)
    assert "ZeroDivisionError" in failure.error
    assert small.same(result.store.load(3), result.weights)
