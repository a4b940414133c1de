"""What a model does with each of its tensors, as one call on made-up rows shows it."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedcore.training.dense import DenseClassifier
from fedcore.training.groups.rows import Form
from fedcore.training.scoring import Criterion, score_batch
from fedcore.weights import is_plain, torch_private
from fedcore.weights.modules import named_tensors
from fedcore.work.attributes import Attributes, same_values
from fedcore.work.seeding import borrowed_globals, seed_globals

Loss = Criterion | None
Kind = Literal["linear", "embedding"]


class ModelUsage(Struct, kw_only=True):
    obstacle: str = ""
    """Why clients cannot share a computation, if they cannot."""
    factorable: dict[str, tuple[Kind, int]] = {}
    """Weights that are used in one such way alone, with the rows or lookups of one example."""
    one_by_one: set[Any] = set()
    """Functions that draw random numbers, or that `vmap` cannot run."""
    pads: bool = False
    """Rows do not affect each other, so a short batch can be filled up with unscored ones."""
    dense: bool = False
    """Alone, its steps need no autograd."""
    calls: int = 0
    values: int = 0
    """How many numbers the calls produce for one example."""


def kind_of_call(
    function: Any, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Kind | None:
    """Whether it is a call that works on factors. Its weight is then its second argument."""
    if function is functional.linear:
        return "linear" if len(arguments) > 1 else None
    if function is functional.embedding_bag:
        simple = options["offsets"] is None and options["per_sample_weights"] is None
        if arguments[0].ndim != 2 or options["mode"] == "max" or not simple:
            return None
    elif function is not functional.embedding:
        return None
    return None if options["max_norm"] or options["scale_grad_by_freq"] else "embedding"


def replaced(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    """A call's arguments or results, with other tensors."""
    if isinstance(value, Tensor):
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([replaced(item, replace) for item in value])
    if type(value) is dict:
        return {key: replaced(item, replace) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    found: list[Tensor] = []
    replaced(value, found.append)
    return iter(found)


def made_up_rows(form: Form, count: int, device: torch.device) -> list[Tensor]:
    """The same in every process, so that what is learnt from them is too."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.rand(count, *shape, generator=generator).to(device, dtype)
        if dtype.is_floating_point
        else torch.randint(2, (count, *shape), generator=generator).to(device, dtype)
        for shape, dtype in form
    ]


def guessed_usage(model: nn.Module, loss: Loss) -> ModelUsage:
    """From the layers alone, for the host, which never calls the model."""
    layers = [(name, each) for name, each in model.named_modules() if not list(each.children())]
    kinds: dict[type, Kind] = {nn.Linear: "linear", nn.Embedding: "embedding"}
    kinds[nn.EmbeddingBag] = "embedding"
    return ModelUsage(
        factorable={
            f"{name}.weight".lstrip("."): (kinds[type(each)], 1)
            for name, each in layers
            if type(each) in kinds
        },
        pads=not any(isinstance(each, torch_private.BATCH_NORMS) for _, each in layers),
        dense=DenseClassifier.of(model, loss) is not None,
        calls=len(layers) + 1,
    )


def usage_of(
    model: nn.Module,
    loss: Loss,
    form: Form,
    size: int,
    layout: torch.memory_format = torch.preserve_format,
) -> ModelUsage:
    """With convolutions in this `layout`. The model and the generators are left as they were."""
    named, attributes = dict(named_tensors(model)), Attributes(model)
    device = next(model.parameters()).device
    watched = _WatchedCalls(attributes.tensors, device, layout)
    with borrowed_globals(torch.get_num_threads(), device), torch.no_grad():
        seed_globals(0, device)
        batch = made_up_rows(form, size, device)
        try:
            with watched:
                score_batch(loss, model, batch)
        except Exception as error:
            return ModelUsage(obstacle=f"a trial call on made-up rows raised {error!r:.200}")
        finally:
            changed, _ = attributes.undo()
        first = (random.Random(0).random(), np.random.RandomState(0).random())
        if (random.random(), np.random.random()) != first:
            return ModelUsage(obstacle="the model draws from Python's or NumPy's generator")
    statistics = {id(tensor) for tensor in named.values() if not isinstance(tensor, nn.Parameter)}
    changed += watched.changed(statistics)
    if changed:
        return ModelUsage(obstacle=f"calling the model changes its {changed[0]!r}")
    return ModelUsage(
        factorable={
            name: (use[0], use[1] // size)
            for name, tensor in named.items()
            if tensor.requires_grad and (use := watched.sole_use(tensor)) and not use[1] % size
        },
        one_by_one=watched.drawing,
        dense=DenseClassifier.of(model, loss) is not None,
        calls=watched.calls,
        values=watched.values // size,
    )


class _WatchedCalls(TorchFunctionMode):
    """The calls get copies of the model's tensors, but for the frozen parameters."""

    def __init__(
        self, tensors: Mapping[str, Tensor], device: torch.device, layout: torch.memory_format
    ) -> None:
        super().__init__()
        self.drawing: set[Any] = set()
        self.calls = self.values = 0
        self._device = device
        self._tensors = tensors
        self._versions = {id(t): torch_private.version_of(t) for t in tensors.values()}
        self._copies = {
            id(t): t.clone(memory_format=layout if t.ndim == 4 else torch.preserve_format)
            for t in tensors.values()
            if is_plain(t) and (t.requires_grad or not isinstance(t, nn.Parameter))
        }
        self._rows: dict[int, Counter[Kind | None]] = {key: Counter() for key in self._copies}

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options, before = options or {}, self._generators()
        given, named = replaced((arguments, options), lambda t: self._copies.get(id(t), t))
        result = function(*given, **named)
        if isinstance(result, torch.Size | torch.dtype | torch.device | int):
            return result
        self.calls += 1
        self.values += sum(tensor.numel() for tensor in tensors_in(result))
        if not all(map(torch.equal, before, self._generators())):
            self.drawing.add(function)
        others = list(tensors_in((arguments, options)))
        if (kind := kind_of_call(function, arguments, options)) and others[1].ndim == 2:
            x, weight = others[0], others.pop(1)
            rows = x.numel() // (x.shape[-1] if kind == "linear" else 1)
            self._rows.get(id(weight), Counter())[kind] += rows
        for tensor in others:
            self._rows.get(id(tensor), Counter())[None] += 1
        return result

    def sole_use(self, tensor: Tensor) -> tuple[Kind, int] | None:
        match list(self._rows.get(id(tensor), {}).items()):
            case [("linear" | "embedding" as kind, rows)] if rows:
                return kind, rows
        return None

    def changed(self, statistics: set[int]) -> Iterator[str]:
        """The paths of the tensors that changed. `statistics` may, if they keep their shape."""
        for path, tensor in self._tensors.items():
            copy = self._copies.get(id(tensor), tensor)
            kept = torch_private.version_of(tensor) == self._versions[id(tensor)]
            same = id(tensor) in statistics or copy is tensor or same_values(tensor, copy)
            if not (kept and same and copy.shape == tensor.shape):
                yield path

    def _generators(self) -> list[Tensor]:
        states = [torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return states
