"""All that fedcore takes from torch's private API.

Each use is a short cut. Where a release of torch lacks it, the answer here makes the caller take
its general path, which is slower and gives the same result.
"""

import ctypes
import importlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self, cast

import torch
from torch import Tensor, nn


def _found(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def _has(owner: object, *names: str) -> bool:
    return all(hasattr(owner, name) for name in names)


_TENSOR, _MODULE = torch.empty(0, device="cpu"), nn.Module()
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_MODULE_HOOKS = tuple(f"_global{hooks}" for hooks in _MODULE_HOOKS)
_OPTIMIZER_HOOKS = [
    _found("torch.optim.optimizer", f"_global_optimizer_{when}_hooks") for when in ("pre", "post")
]

READS_MODULES = _has(_MODULE, "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
TRACKS_TENSORS = _has(_TENSOR, "_version", *_TENSOR_HOOKS)
SHARES_STORAGES = _has(_TENSOR.untyped_storage(), "_cdata") and _has(torch.TypedStorage, "untyped")
COPIES_ON_WRITE = _has(_TENSOR, "_lazy_clone", "const_data_ptr")
SKIPS_OPTIMIZERS = None not in _OPTIMIZER_HOOKS and _has(torch, "_foreach_add", "_foreach_add_")
SKIPS_AUTOGRAD = (
    TRACKS_TENSORS
    and _has(_MODULE, *_MODULE_HOOKS)
    and _has(nn.modules.module, *_GLOBAL_MODULE_HOOKS)
    and _has(torch, "_log_softmax_backward_data")
)

_FUNCTORCH = _found("torch._C", "_functorch")
LEAVES_VMAP = TRACKS_TENSORS and _has(
    _FUNCTORCH,
    *("_vmap_increment_nesting", "_vmap_decrement_nesting"),
    *("_add_batch_dim", "_remove_batch_dim", "is_batchedtensor"),
    *("pop_dynamic_layer_stack", "push_dynamic_layer_stack"),
    *("_is_vmap_fallback_enabled", "_set_vmap_fallback_enabled"),
)

foreach_add: Any = _found("torch", "_foreach_add")
foreach_add_: Any = _found("torch", "_foreach_add_")
log_softmax_backward: Any = _found("torch", "_log_softmax_backward_data")
DispatchMode: Any = _found("torch.utils._python_dispatch", "TorchDispatchMode")
BATCH_NORMS: Any = _found("torch.nn.modules.batchnorm", "_BatchNorm") or (
    nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
)


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """One that has several names comes once for each."""
    if READS_MODULES:
        held: Any = module._modules  # TorchScript's is no dict.
        return held if isinstance(held, dict) else dict(held.items())
    inner = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in inner if name and "." not in name}


def own_tensors(module: nn.Module) -> Iterable[tuple[str, Tensor | None]]:
    """The parameters and the persistent buffers, without those of its children."""
    if READS_MODULES:
        skipped = module._non_persistent_buffers_set
        buffers = [each for each in module._buffers.items() if each[0] not in skipped]
        return [*module._parameters.items(), *buffers]
    saved = module.state_dict(keep_vars=True)
    buffers = [*module.named_buffers(recurse=False, remove_duplicate=False)]
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return [*parameters, *(each for each in buffers if each[0] in saved)]


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy that shares the tensor's memory until either is written, where torch can do that."""
    if COPIES_ON_WRITE:
        with suppress(RuntimeError):  # Another library owns the memory.
            return tensor._lazy_clone()
    return tensor.clone()


def address_of(tensor: Tensor) -> int:
    """`data_ptr`, which counts as a write to a `lazy_clone`."""
    reading: Any = tensor
    return int(reading.const_data_ptr()) if COPIES_ON_WRITE else tensor.data_ptr()


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place. This and the next say nothing unless `TRACKS_TENSORS`."""
    return tensor._version if TRACKS_TENSORS else 0


def tensor_hooks(tensor: Tensor) -> tuple[Any, ...]:
    return (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if TRACKS_TENSORS else ()


def is_hooked(module: nn.Module) -> bool:
    """Needs `SKIPS_AUTOGRAD`."""
    everywhere = (getattr(nn.modules.module, hooks) for hooks in _GLOBAL_MODULE_HOOKS)
    return any(getattr(module, hooks) for hooks in _MODULE_HOOKS) or any(everywhere)


def optimizers_are_watched() -> bool:
    return not SKIPS_OPTIMIZERS or any(_OPTIMIZER_HOOKS)


class VmapLevel:
    """Entering it is `vmap` over `size` entries. Needs `LEAVES_VMAP`, as `no_vmap_loops` does."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.outside = _OutsideVmap()
        """Inside this, calls work on whole tensors again, and may draw random numbers."""

    def __enter__(self) -> Self:
        self._level = _FUNCTORCH._vmap_increment_nesting(self._size, "error")
        return self

    def __exit__(self, *failure: object) -> None:
        _FUNCTORCH._vmap_decrement_nesting()

    def batched(self, whole: Tensor) -> Tensor:
        """A tensor with the entries along its first axis, as a mapped function sees it."""
        return cast(Tensor, _FUNCTORCH._add_batch_dim(whole, 0, self._level))

    def whole(self, tensor: Tensor) -> Tensor:
        return cast(Tensor, _FUNCTORCH._remove_batch_dim(tensor, self._level, self._size, 0))

    def is_batched(self, tensor: Tensor) -> bool:
        return bool(_FUNCTORCH.is_batchedtensor(tensor))


class _OutsideVmap:
    def __enter__(self) -> None:
        self._left = _FUNCTORCH.pop_dynamic_layer_stack()

    def __exit__(self, *failure: object) -> None:
        _FUNCTORCH.push_dynamic_layer_stack(self._left)


@contextmanager
def no_vmap_loops() -> Iterator[None]:
    """Where `vmap` has no rule for a call it raises, rather than warn and run a loop."""
    torch.vmap(torch.neg)(torch.zeros(1, device="cpu"))  # Its first call registers further rules.
    before = _FUNCTORCH._is_vmap_fallback_enabled()
    _FUNCTORCH._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        _FUNCTORCH._set_vmap_fallback_enabled(before)


def onednn_linear(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T` for float32 on a CPU, by oneDNN if torch has it."""
    kernel = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    if kernel is None or not torch.backends.mkldnn.is_available():
        return torch.mm(x, matrix.T)
    return cast(Tensor, kernel(x, matrix, None, "none", [], ""))


def storage_id(storage: torch.UntypedStorage) -> int:
    """Needs `SHARES_STORAGES`, as the next two do."""
    return int(storage._cdata)


def untyped(storage: Any) -> torch.UntypedStorage:
    """`TypedStorage.untyped` would warn of a class that torch's own pickles still use."""
    return cast(torch.UntypedStorage, getattr(storage, "_untyped_storage", storage))


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def has_state_dict_hooks(module: nn.Module) -> bool:
    return bool(getattr(module, "_state_dict_hooks", True))


def parametrize_again(module: nn.Module, attributes: dict[str, Any]) -> None:
    """Finish unpickling a parametrized layer, which torch refuses to pickle."""
    vars(module).update(attributes)
    _found("torch.nn.utils.parametrize", "_inject_new_class")(module)
    for name in cast(nn.ModuleDict, module.parametrizations):
        _found("torch.nn.utils.parametrize", "_inject_property")(module, name)
    module.__setstate__(attributes)


def is_slow_on_this_cpu(dtype: torch.dtype) -> bool:
    """Whether it is a 16-bit float for which this CPU has no matrix instructions."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    with suppress(AttributeError, RuntimeError):
        return name is not None and not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    return False


def import_for_optimizers() -> None:
    """What the first optimizer takes a second to import. Making one would ask CUDA for devices."""
    _found("torch._dynamo", "disable")


def end_persistent_workers(loader: Any) -> None:
    loader._iterator = None


def use_one_thread() -> None:
    """Make this thread's tensor work serial. `torch.set_num_threads` would change all threads'."""
    torch.get_num_threads()  # torch sets each thread up on first use, which would undo this.
    with suppress(OSError, KeyError):
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
            if hasattr(library, name):
                getattr(library, name)(1)
