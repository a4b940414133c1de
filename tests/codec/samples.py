"""Tensors to encode, and a comparison of their bits that owes nothing to the codec."""

import torch

DTYPES = sorted(
    {
        value
        for value in vars(torch).values()
        if isinstance(value, torch.dtype) and not str(value).startswith(("torch.qi", "torch.qu"))
    },
    key=str,
)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def noise(dtype, *shape, seed=0):
    """Any bit pattern, so NaNs with payloads and subnormals too."""
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel() * dtype.itemsize
    high = 2 if dtype == torch.bool else 256
    data = torch.randint(high, (count + 16,), dtype=torch.uint8, generator=generator)
    return data[: count + dtype.itemsize].view(dtype)[:-1].view(shape)


def weights(*shape, dtype=torch.float32, seed=0):
    return (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGERS[tensor.itemsize]).cpu().numpy().tobytes()


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        same = bits(found[name]) == bits(tensor)  # apart, or pytest would diff megabytes
        assert same, name


def model():
    """An update and its base, with chunks of every kind: split, pooled, whole and differenced."""
    base = {
        "embedding": weights(1201, 1000),
        "bias": weights(300, seed=1),
        "matrix": weights(301, 301, dtype=torch.bfloat16, seed=2),
        "transposed": weights(700, 900, seed=3).T,
    }
    tensors = {name: tensor * 1.004 for name, tensor in base.items()}
    tensors |= {
        "head": tensors["embedding"],
        "new": weights(1100, 1000, dtype=torch.bfloat16, seed=4),
        "steps": torch.tensor(7),
        "mask": weights(50, 9) > 0,
        "phases": torch.complex(weights(99), weights(99, seed=5)),
        "nothing": torch.empty(0, 3),
    }
    return tensors, base
