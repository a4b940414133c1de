import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientData
from fedcore.training import LocalSGD
from tests import small


def test_channels_last_changes_only_the_rounding():
    images = TensorDataset(torch.rand(20, 2, 6, 6), torch.arange(20) % 2)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(48, 2))
    layouts = []
    model[0].register_forward_hook(lambda module, x, out: layouts.append(out.is_contiguous()))
    settings = {"model": model, "clients": {0: ClientData(images)}, "test_data": None, "rounds": 1}
    runs = [
        small.federation(task=LocalSGD(channels_last=on), **settings).run() for on in (False, True)
    ]
    torch.testing.assert_close(runs[0].weights, runs[1].weights)
    assert layouts == [True, True, False, False]
