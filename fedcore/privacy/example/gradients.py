"""Each row's own gradient, from Opacus's formulas for each kind of layer.

Opacus's `GradSampleModule` would attach them by full backward hooks, which warn for a model's
first layer and fail before an activation that works in place. A hook on the output does neither.
"""

import importlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from fedcore.errors import InvalidTask, UnsoundMix
from fedcore.privacy.compatibility import refuse
from fedcore.weights.torch_private import BATCH_NORMS

_FIX = "opacus.validators.ModuleValidator.fix(model) replaces it; call that before federating"


def refuse_batch_norm(where: str = "BatchNorm") -> UnsoundMix:
    return refuse(
        "ExampleDP", where, f"it mixes a batch's rows. Use GroupNorm or LayerNorm: {_FIX}"
    )


def check_layers(model: nn.Module) -> None:
    """A frozen BatchNorm in eval mode is a fixed function of each row, and may stay."""
    for name, layer in model.named_modules():
        where = f"the {type(layer).__name__} layer {name!r}"
        trained = any(parameter.requires_grad for parameter in layer.parameters())
        if isinstance(layer, BATCH_NORMS) and (trained or layer.training or not model.training):
            raise refuse_batch_norm(where)
        if trained and isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            raise refuse("ExampleDP", where, f"it hides each row's gradient. {_FIX}")


@cache
def _opacus() -> Any:
    """Importing it gives the root logger a handler, which is the host's to decide."""
    placeholder = logging.NullHandler()  # `basicConfig` leaves a logger with a handler alone.
    logging.getLogger().addHandler(placeholder)
    try:
        importlib.import_module("opacus.layers")
        return importlib.import_module("opacus")
    finally:
        logging.getLogger().removeHandler(placeholder)


class RowGradients:
    def __init__(self, model: nn.Module) -> None:
        self._formulas = _opacus().GradSampleModule.GRAD_SAMPLERS
        self._layers = dict(self._owners("", model))
        self._rows = 0
        self._found: dict[Tensor, Tensor] = {}

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, name in self._layers.items():
                if type(layer) not in self._formulas:
                    self._prepare_general(layer, name)
                    hooks.callback(delattr, layer, "ft_compute_sample_grad")
                hooks.enter_context(layer.register_forward_hook(partial(self._forward, name)))
            yield

    @contextmanager
    def collecting(self, rows: int) -> Iterator[dict[Tensor, Tensor]]:
        """Around the backward pass of a mean over `rows`. It fills in, for each parameter that
        took part, the gradients of the rows' own losses."""
        self._rows = rows
        try:
            yield self._found
        finally:
            self._rows, self._found = 0, {}

    def _owners(self, name: str, layer: nn.Module) -> Iterator[tuple[nn.Module, str]]:
        """A layer with parameters of its own and no formula is differentiated as a whole."""
        own = any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
        # Opacus's recurrent layers only have further names for their children's parameters.
        if own and not isinstance(layer, _opacus().layers.dp_rnn.DPRNNBase):
            yield layer, f"the {type(layer).__name__} layer {name!r}"
            if type(layer) not in self._formulas:
                return
        for part, child in layer.named_children():
            yield from self._owners(f"{name}.{part}".lstrip("."), child)

    def _prepare_general(self, layer: nn.Module, name: str) -> None:
        try:
            _opacus().grad_sample.functorch.prepare_layer(layer)
        except NotImplementedError as error:
            raise _no_formula(name, str(error)) from None

    def _forward(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> Any:
        general = type(layer) not in self._formulas
        if not isinstance(output, Tensor) or not inputs or (general and len(inputs) > 1):
            raise _no_formula(name, "it must map one positional tensor to one tensor")
        if not output.requires_grad:
            return output
        # Opacus's formula for a convolution is silently wrong for channels-last inputs.
        kept = [x.detach().contiguous() if isinstance(x, Tensor) else x for x in inputs]
        output.register_hook(partial(self._backward, name, layer, kept))
        return output.clone()  # A view that is changed in place would lose its hook.

    def _backward(self, name: str, layer: nn.Module, inputs: list[Any], gradient: Tensor) -> None:
        if not self._rows:
            return
        if gradient.shape[:1] != (self._rows,):
            raise InvalidTask(
                f"ExampleDP cannot tell the rows apart in {name}, whose first axis is not that of "
                "the batch. Keep the rows on the first axis of every layer's input, and call "
                "backward() once for each batch of the given loader, skipping none."
            )
        general = _opacus().grad_sample.functorch.ft_compute_per_sample_gradient
        formula = self._formulas.get(type(layer), general)
        for parameter, rows in formula(layer, inputs, gradient.detach() * self._rows).items():
            if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
                rows[:, layer.padding_idx] = 0
            earlier = self._found.get(parameter)
            self._found[parameter] = rows if earlier is None else earlier + rows


def _no_formula(name: str, why: str) -> InvalidTask:
    return InvalidTask(
        f"Opacus cannot give each row's gradient for {name}: {why.rstrip('.')}. Move its "
        "parameters into standard layers, freeze them, or see opacus.grad_sample."
        "register_grad_sampler."
    )
