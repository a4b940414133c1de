"""16-bit matrix products at float32's speed, on CPUs that have no instructions for them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from fedcore.weights.torch_private import DispatchMode
from fedcore.work import notices

P = ParamSpec("P")
R = TypeVar("R")

_aten = torch.ops.aten
_PRODUCTS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default}
_FEW_ROWS = 4
"""With no more rows than this, as in generation, widening costs more than the product does."""
_BLOCK = 1 << 21
"""Values of a matrix to widen at once, so that no float32 copy of a large weight ever exists."""


def float32_matmuls() -> "_Float32Matmuls":
    """Compute this thread's bf16 and fp16 matrix products on the CPU in float32.

    On a CPU without 16-bit matrix instructions, that is many times faster. Use it as a context
    manager, or as a decorator on a trainer or a tester, under any `federate` decorator. Each
    product is widened a block at a time, and weights and results keep their dtype, so they take no
    more memory and workers still share them.
    """
    return _Float32Matmuls()


class _Float32Matmuls:
    """A context manager or a decorator. Unlike `contextmanager`'s, it can be sent to workers."""

    def __enter__(self) -> None:
        notices.rule_out("slow-dtype")
        self._mode = _Widening() if DispatchMode else nullcontext()
        self._mode.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._mode.__exit__(*failure)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def widened(*arguments: P.args, **keywords: P.kwargs) -> R:
            with float32_matmuls():
                return function(*arguments, **keywords)

        return widened


class _Widening(DispatchMode or object):  # type: ignore[misc]
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not _is_slow(*args[-2:]):
            return func(*args, **kwargs)
        *bias, left, right = args
        result = left.new_empty((*left.shape[:-1], right.shape[-1]))
        terms, wide = [term.expand_as(result) for term in bias], left.float()
        width = max(1, _BLOCK // max(1, right[..., :1].numel()))
        for start in range(0, right.shape[-1], width):
            block = (..., slice(start, start + width))
            added = (term[block].float() for term in terms)
            result[block] = func(*added, wide, right[block].float(), **kwargs)
        return result


def _is_slow(left: Tensor, right: Tensor) -> bool:
    narrow = left.dtype is right.dtype and left.dtype in (torch.bfloat16, torch.float16)
    return narrow and left.is_cpu and left.shape[-2] > _FEW_ROWS
