"""The built-in models. Each takes the shape of one example and the number of outputs.

They are plain `Sequential`s of torch's own layers, so their weights load without fedcore.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import torch
from torch import nn

from fedcore.errors import InvalidInput
from fedcore.settings.checks import whole_number

MAX_PARAMETERS = 1_000_000_000
MAX_LAYERS = 1000


def linear(input_shape: Sequence[int], outputs: int) -> nn.Sequential:
    """Build one linear layer, for logistic or linear regression. It has 7,850 parameters on MNIST.

    Like the other built-in models, it takes the shape of one example and the number of outputs, and
    may have at most a billion parameters in 1,000 dense layers. It is a plain `Sequential`, whose
    weights load without fedcore.
    """
    return mlp(input_shape, outputs, hidden=())


def mlp(
    input_shape: Sequence[int], outputs: int, *, hidden: Sequence[int] = (200, 200)
) -> nn.Sequential:
    """Build a network with hidden layers of these widths, and ReLUs between them.

    The default is the "2NN" of McMahan et al.'s FedAvg paper, with 199,210 parameters on MNIST.
    """
    widths = [whole_number("Each hidden width", width, at_least=1) for width in hidden]
    return nn.Sequential(*_dense(prod(input_shape), *widths, outputs))


def cnn(input_shape: Sequence[int], outputs: int) -> nn.Sequential:
    """Build a network of two 3x3 convolutions with 32 and 64 channels, a pool, and 128 hidden
    units.

    It takes images of at least 6x6, and has 1,199,882 parameters on MNIST. Its weights are
    channels-last.
    """
    channels, height, width = _image("cnn", input_shape, at_least=6)
    return _channels_last(
        nn.Conv2d(channels, 32, 3),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 3),
        *_pool(),
        *_dense(64 * ((height - 4) // 2) * ((width - 4) // 2), 128, outputs),
    )


def lenet(input_shape: Sequence[int], outputs: int) -> nn.Sequential:
    """Build NIID-Bench's LeNet: pooled 5x5 convolutions with 6 and 16 channels, then 120 and 84
    units.

    It takes images of at least 16x16, and has 44,426 parameters on MNIST. Its weights are
    channels-last.
    """
    channels, height, width = _image("lenet", input_shape, at_least=16)
    return _channels_last(
        nn.Conv2d(channels, 6, 5),
        *_pool(),
        nn.Conv2d(6, 16, 5),
        *_pool(),
        *_dense(16 * ((height - 12) // 4) * ((width - 12) // 4), 120, 84, outputs),
    )


def _dense(*widths: int) -> list[nn.Module]:
    count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
    if count > MAX_PARAMETERS or len(widths) - 1 > MAX_LAYERS:
        raise InvalidInput(
            f"The model would have {count:,} parameters in {len(widths) - 1:,} dense layers, and a "
            f"built-in one may have {MAX_PARAMETERS:,} in {MAX_LAYERS:,}. Make it or its inputs "
            "smaller."
        )
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return layers[:-1]


def _pool() -> list[nn.Module]:
    # The two commute, and in this order the ReLU has a quarter of the work.
    return [nn.MaxPool2d(2), nn.ReLU()]


def _channels_last(*layers: nn.Module) -> nn.Sequential:
    """The layout in which a CPU convolves and pools fastest; activations follow the weights."""
    model = nn.Sequential(*layers)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def _image(model: str, shape: Sequence[int], *, at_least: int) -> Sequence[int]:
    if len(shape) != 3 or min(shape[1:]) < at_least:
        raise InvalidInput(
            f"The {model} model needs images of at least {at_least}x{at_least}, as (channels, "
            f"height, width), and these examples have the shape {tuple(shape)}. Use mlp or linear."
        )
    return shape
