"""The `mlp` model and its training step. Flower's clients run this very file."""

import torch
from torch import Tensor, nn


def mlp() -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def one_epoch(model: nn.Module, x: Tensor, y: Tensor) -> None:
    """SGD by hand: a `torch.optim` optimizer costs each of Flower's fresh processes a second."""
    for images, labels in zip(x.split(10), y.split(10), strict=True):
        model.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                assert parameter.grad is not None
                parameter.sub_(parameter.grad, alpha=0.1)
