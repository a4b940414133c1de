import pytest
import torch

from fedcore.training import matmuls
from fedcore_adapters.huggingface import float32_matmuls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_and_gradients_are_the_exact_ones_rounded(dtype, monkeypatch):
    monkeypatch.setattr(matmuls, "_BLOCK", 64)
    draw = torch.Generator().manual_seed(0)
    shapes = [(2, 6, 16), (11, 16), (11,), (2, 11, 5)]
    # Small whole numbers keep every sum exact, in any order.
    values = [torch.randint(-1, 2, shape, generator=draw) for shape in shapes]

    def compute(dtype):
        x, weight, bias, other = leaves = [v.to(dtype).requires_grad_() for v in values]
        result = torch.nn.functional.linear(x, weight, bias) @ other
        return [result, *torch.autograd.grad(result.sum(), leaves)]

    with float32_matmuls():
        found = compute(dtype)
    for narrow, exact in zip(found, compute(torch.float64), strict=True):
        assert narrow.dtype == dtype
        assert torch.equal(narrow.double(), exact)


def test_the_product_itself_runs_in_float32_a_block_at_a_time():
    seen = []

    class Spy(matmuls.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default:
                seen.append((args[1].dtype, args[1].numel()))
            return func(*args, **(kwargs or {}))

    weight = torch.ones(1024, 4096, dtype=torch.bfloat16)
    with Spy(), float32_matmuls():
        weight[:8, :1024] @ weight
        weight[:1, :1024] @ weight
    assert seen == [(torch.float32, 1 << 21)] * 2 + [(torch.bfloat16, 1 << 22)]
