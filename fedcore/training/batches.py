"""From a client's data to batches on the device."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fedcore.clients import is_loader_or_dataset
from fedcore.errors import InvalidInput, InvalidTask
from fedcore.training.columns import backing_tensors
from fedcore.weights import is_plain
from fedcore.weights.devices import has_streams
from fedcore.work.data_forms import TARGET_KEYS, as_rows, holds_columns
from fedcore.work.examples import length_of, rows_in

Collate = Callable[[list[Any]], Any]

IGNORED = -100
"""The class number that torch's losses skip, which pads ragged targets."""

_SEQUENTIAL = (nn.RNNBase, nn.MultiheadAttention, nn.Conv1d)
_GATHER_BYTES = 4 << 20


def batches(
    data: Any, size: int, *, shuffle: bool, device: torch.device, collate: Collate | None = None
) -> Iterator[Any]:
    """One pass over the data. Shuffling draws on the global generator, as a `DataLoader` does."""
    source: Iterable[Any]
    if data is None:
        raise InvalidInput("There is no data for this split. Give the client's ClientData some.")
    if isinstance(data := as_rows(data), DataLoader):
        source = data
    elif collate is None and (columns := backing_tensors(data)) is not None:
        source = _sliced(*columns, size, shuffle)
        if all(tensor.device == device for tensor in columns[0]):
            return iter(source)
    elif _has_no_rows(data):
        raise InvalidInput(
            f"LocalSGD cannot take rows from this {type(data).__name__}. Give one (X, y) of "
            "arrays, Dataset, loader or list of examples. For a table, use fedcore.data.load."
        )
    elif holds_rows(data):
        if length_of(data) == 0:
            return iter(())
        shuffle = shuffle and not isinstance(data, IterableDataset)
        source = DataLoader(data, size, shuffle=shuffle, collate_fn=collate or padded)
    else:
        source = data
    return _prefetched(source, device)


def _has_no_rows(data: Any) -> bool:
    """Whether `data[0]` is no example, although the data can be indexed."""
    if isinstance(data, Mapping):
        return bool(data) and 0 not in data and not isinstance(data, Dataset)
    if isinstance(data, tuple | list) and data and is_loader_or_dataset(data[0]):
        return True
    listed = holds_columns(data) and any(isinstance(each, list) for each in data)
    return listed or (hasattr(data, "iloc") and data.ndim == 2)


def holds_rows(data: Any) -> bool:
    """Whether batches are made from it. Any other data, such as a loader, brings its own."""
    indexed = isinstance(data, Dataset) or hasattr(data, "__getitem__")
    return indexed and not isinstance(data, DataLoader)


def whole_batches(data: Any, size: int, epoch: Iterator[Any]) -> Iterator[Any]:
    """One of `batches`' passes, without a short last batch."""
    size = batch_size_of(data, size)
    if (count := length_of(data)) is not None:
        return islice(epoch, count // size)
    return (batch for batch in epoch if rows_in(batch) == size)


def own_batch_size(data: Any) -> int:
    """A loader's batch size, or 0 if it does not tell, or the data is no loader."""
    if not isinstance(data, DataLoader):
        return 0
    return data.batch_size or getattr(data.batch_sampler, "batch_size", 0)


def batch_size_of(data: Any, size: int) -> int:
    """`size`, unless the data is a loader, which has its own."""
    size = size if holds_rows(data) else own_batch_size(data)
    if not size:
        raise InvalidInput(
            "drop_last=True cannot tell which of these ready batches is short. Leave that batch "
            "out of the data, and remove the setting."
        )
    return size


def parts_of(batch: Any, *, own_loss: bool) -> tuple[Sequence[Any], Mapping[str, Any], Any]:
    """The model's positional and keyword arguments, and the targets.

    A model that returns its `own_loss` is given the targets too.
    """
    if isinstance(batch, tuple | list) and (own_loss or len(batch) > 1):
        return batch if own_loss else batch[:-1], {}, batch[-1]
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        if key is None and not own_loss:
            raise InvalidTask(
                f"The batch has the keys {list(batch)} and no targets. Put them under one of "
                f"{list(TARGET_KEYS)}, or pass loss=None if the model returns its own loss."
            )
        named = {k: v for k, v in batch.items() if own_loss or k != key}
        return (), named, batch.get(key)
    if own_loss:
        return (batch,), {}, None
    raise InvalidTask(
        "LocalSGD needs batches of (inputs, targets), or dicts, but this one has no "
        "targets. Pass loss=None if the model returns its own loss."
    )


def as_source(data: Any, model: nn.Module) -> Any:
    """A list of ready batches as a loader, since any other list holds examples.

    A batch of rows looks like one sequence, so the model decides, by whether it takes the first.
    """
    match data:
        case [[Tensor() as x, Tensor() as y], *_] if x.ndim and y.ndim:
            reads_sequences = any(isinstance(layer, _SEQUENTIAL) for layer in model.modules())
            if len(x) == len(y) and x.ndim > 1 + (reads_sequences and x.is_floating_point()):
                modes = [(layer, layer.training) for layer in model.modules()]
                try:
                    with torch.no_grad():
                        outputs = model.eval()(x.to(next(model.parameters()).device))
                    if len(outputs) == len(y) and outputs.ndim <= y.ndim + 1:
                        return DataLoader(cast(Any, data), batch_size=None)
                except Exception:  # So it is one example.
                    pass
                finally:
                    for layer, training in modes:
                        layer.training = training
    return data


def _sliced(
    tensors: Sequence[Tensor], rows: Tensor | None, size: int, shuffle: bool
) -> Iterator[tuple[Tensor, ...]]:
    count = len(tensors[0] if rows is None else rows)
    if not count:
        return
    order = torch.randperm(count) if shuffle else torch.arange(count)
    order = order if rows is None else rows[order]
    # Gathering many batches at once saves calls; a bound keeps them in the cache. It also copies,
    # so a model that works in place cannot spoil the client's data.
    batch_bytes = size * sum(tensor.nbytes // len(tensor) for tensor in tensors)
    for block in order.split(size * max(1, _GATHER_BYTES // max(1, batch_bytes))):
        gathered = (tensor.index_select(0, block.to(tensor.device)) for tensor in tensors)
        yield from zip(*(tensor.unsafe_split(size) for tensor in gathered), strict=True)


def padded(examples: list[Any], *, target: bool = False) -> Any:
    """Stack examples. Ragged inputs are padded at the end with 0, and class numbers with -100."""
    first = examples[0]
    if isinstance(first, Mapping):
        return {k: padded([e[k] for e in examples], target=k in TARGET_KEYS) for k in first}
    if isinstance(first, str | bytes) or first is None:
        return examples
    if isinstance(first, tuple) or (isinstance(first, list) and _holds_fields(first)):
        fields = list(zip(*examples, strict=True))
        return tuple(padded(list(f), target=f is fields[-1]) for f in fields)
    tensors = [torch.as_tensor(example) for example in examples]
    if all(tensor.shape == tensors[0].shape for tensor in tensors):
        return torch.stack(tensors)
    filler = IGNORED if target and not tensors[0].is_floating_point() else 0
    return pad_sequence(tensors, batch_first=True, padding_value=filler)


def _holds_fields(example: list[Any]) -> bool:
    """Whether a list is an example's parts, such as [x, y], rather than a sequence of numbers."""
    return any(isinstance(item, Tensor | np.ndarray | Mapping | str) for item in example)


def _prefetched(source: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Start each batch's copy to the device before the one ahead of it is used."""
    if device.type == "cpu":
        yield from (_moved(batch, device) for batch in source)
        return
    waiting: list[Any] = []
    for batch in source:
        waiting.append(_moved(batch, device))
        if len(waiting) > 1:
            yield waiting.pop(0)
    yield from waiting


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        if not (has_streams(device) and value.is_cpu and is_plain(value)):
            return value.to(device)
        # A copy from pageable memory would make the host wait. `pin_memory()` keeps the strides,
        # and so fails where rows overlap, as after `expand`.
        if not value.is_pinned():
            value = torch.empty_like(value, pin_memory=True).copy_(value)
        return value.to(device, non_blocking=True)
    if isinstance(value, Mapping):
        return {key: _moved(item, device) for key, item in value.items()}
    if hasattr(value, "to"):  # Such as a `PackedSequence`, which is a tuple too.
        return value.to(device)
    if isinstance(value, tuple | list):
        items = [_moved(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
