"""Every strategy, compressor and mechanism gives on the device what it gives on the CPU."""

from functools import cache

import pytest
import torch
from torch import nn

from fedcore import ClientData, compression, privacy, strategies
from fedcore.training import LocalSGD
from tests import small
from tests.devices.accelerated import KIND, finished, needs_two_cards

NOISE = {"noise_multiplier": 1e-4, "delta": 1e-5, "clip": 0.1, "key": bytes(32)}
"""Too little to show. The draws, and ExampleDP's batches, depend on the weights' last bits."""
ARGUMENTS = {
    "Ditto": (0.1,),
    "FedDyn": (0.1,),
    "FedProx": (0.1,),
    "KeepLocal": ("last.*",),
    "Krum": (1,),
    "MultiKrum": (1,),
    "QFedAvg": (1.0, 0.1),
    "TrimmedMean": (0.2,),
}
STRATEGIES = sorted(set(strategies.__all__) - {"Strategy", "Synchronous"})
CASES = {
    **{n: {"strategy": getattr(strategies, n)(*ARGUMENTS.get(n, ()))} for n in STRATEGIES},
    "Half": {"compression": compression.Half(), "measure_bytes": True},
    "TopK": {"compression": compression.TopK(0.3)},
    "Quantize": {"compression": compression.Quantize()},
    "TopK and Quantize": {"compression": [compression.TopK(0.3), compression.Quantize(4)]},
    "CentralDP": {"privacy": privacy.CentralDP(**NOISE)},
    "LocalDP": {"privacy": privacy.LocalDP(**NOISE)},
    "ExampleDP": {"privacy": privacy.ExampleDP(**NOISE), "rounds": 1},
    "masked Scaffold": {"privacy": privacy.SecureAggregation(), "strategy": strategies.Scaffold()},
    "masked adaptive clipping": {
        "privacy": [
            privacy.CentralDP(**NOISE, adaptive=privacy.AdaptiveClipping()),
            privacy.SecureAggregation(),
        ]
    },
    "momentum": {"task": LocalSGD(batch_size=6, momentum=0.5, max_grad_norm=0.5)},
    "adam": {"task": LocalSGD(batch_size=6, optimizer="adam", lr=1e-3)},
}
REACH_INTO_THE_MODEL = [
    *("Ditto", "FedBN", "FedDyn", "FedNova", "FedProx", "QFedAvg", "masked Scaffold"),
    *("TopK and Quantize", "LocalDP", "ExampleDP", "momentum"),
]
DRAW_ON_THE_DEVICE = {"Quantize": 1e-2, "TopK and Quantize": 1e-1}
"""How far a GPU's own random numbers may move the weights. The fake device draws the CPU's."""


class Net(nn.Module):
    """It works on one device, and with its halves on two."""

    def __init__(self, norm):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 8, bias=False), norm(8), nn.Tanh())
        self.last = nn.Linear(8, 2)

    def forward(self, x):
        return self.last(self.first(x).to(self.last.weight.device)).to(x.device)


def weights(case, device, prepare=lambda model: None):
    settings = {"task": LocalSGD(batch_size=6), "rounds": 2} | CASES[case]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        prepare(model := Net(nn.LayerNorm if "privacy" in settings else nn.BatchNorm1d))
    clients = {n: ClientData(small.rows(6 + 6 * (n % 2), n)) for n in range(5)}
    federation = small.federation(model=model, clients=clients, device=device, **settings)
    return finished(federation).weights


@cache
def on_the_cpu(case):
    return weights(case, "cpu")


def assert_as_on_the_cpu(case, found):
    loose = DRAW_ON_THE_DEVICE.get(case) if KIND == "cuda" else None
    torch.testing.assert_close(found, on_the_cpu(case), rtol=1e-3, atol=loose or 1e-4)


@pytest.mark.parametrize("case", CASES)
def test_the_device_gives_the_weights_that_the_cpu_does(case, device):
    assert_as_on_the_cpu(case, weights(case, device))


@needs_two_cards
@pytest.mark.parametrize("case", REACH_INTO_THE_MODEL)
def test_so_does_a_model_that_is_spread_over_two_cards(case):
    def spread(model):
        model.first.to(f"{KIND}:0")
        model.last.to(f"{KIND}:1")
        model.last.register_forward_hook(lambda layer, x, y: seen.add(y.device.index))

    seen = set()
    assert_as_on_the_cpu(case, weights(case, None, spread))
    assert seen == {1}
