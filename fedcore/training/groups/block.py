"""Training one block: clients that can share a computation train in groups, and the others are
handed back to train one by one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec import Struct, structs
from torch import Tensor, nn

from fedcore.clients import ClientData
from fedcore.ports.groups import BlockPart, one_by_one
from fedcore.training.groups import rule, trials
from fedcore.training.groups.group import Group, SharedModel
from fedcore.training.groups.rows import ClientRows, Form, Passes
from fedcore.training.groups.stacked import Rates
from fedcore.training.groups.usage import Loss, ModelUsage, guessed_usage
from fedcore.training.scoring import are_not_classes
from fedcore.weights import Weights, torch_private
from fedcore.weights.modules import named_tensors, unwrap

_NO_TENSORS = "their data is empty, or no TensorDataset, Subset of one or plain loader over one"


class GroupSettings(Struct, frozen=True, kw_only=True):
    """A task's, under one `config`."""

    loss: Loss
    passes: Passes
    rates: Rates
    obstacle: str
    """A setting that groups cannot follow, in words."""


class SGDGroupTrainer(Struct, frozen=True):
    settings_under: Callable[[Mapping[str, Any]], GroupSettings]

    def block_size(
        self,
        model: nn.Module,
        clients: Sequence[ClientData],
        cohort: int,
        config: Mapping[str, Any],
    ) -> int | None:
        given = self.settings_under(config)
        sample = [rows for each in clients if (rows := ClientRows.of(each.train, given.passes))]
        if given.obstacle or _obstacle_in(model) or 2 * len(sample) <= len(clients):
            return None
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        guess = rule.RuleInput(guessed_usage(model, given.loss), trained, given.rates)
        return rule.block_size(sample, guess, cohort)

    def train_block(
        self,
        model: nn.Module,
        start: Weights,
        clients: Sequence[ClientData],
        seeds: Sequence[int],
        config: Mapping[str, Any],
        proximal: float,
    ) -> Iterator[BlockPart]:
        given, model = self.settings_under(config), unwrap(model.train())
        live = {name: tensor for name, tensor in named_tensors(model) if name in start}
        if obstacle := given.obstacle or _obstacle_in(model) or _obstacle_here(model, live):
            yield one_by_one(range(len(clients)), obstacle)
            return
        rates = structs.replace(given.rates, proximal=proximal)
        shared = SharedModel(model=model, live=live, start=start, loss=given.loss, rates=rates)
        forms: dict[Form, dict[int, ClientRows]] = defaultdict(dict)
        for place, each in enumerate(clients):
            if (rows := ClientRows.of(each.train, given.passes)) is None:
                yield one_by_one([place], _NO_TENSORS)
            elif are_not_classes(given.loss, rows.tensors[-1][: given.passes.batch_size]):
                yield one_by_one([place], "their training gives a warning")
            else:
                forms[rows.form][place] = rows
        for form, alike in forms.items():
            if (usage := trials.usage_in_groups(shared, form)).obstacle:
                yield one_by_one(list(alike), usage.obstacle)
                continue
            for choice in rule.choices(alike, rule.RuleInput(usage, live, rates)):
                yield _trained(choice, shared, usage, alike, seeds)


def takes_channels_last(model: nn.Module, data: Any, given: GroupSettings) -> bool:
    convolves = any(parameter.ndim == 4 for parameter in model.parameters())
    rows = ClientRows.of(data, given.passes) if convolves else None
    return rows is not None and trials.allows_channels_last(model, given.loss, rows.form)


def _trained(
    choice: rule.Choice,
    shared: SharedModel,
    usage: ModelUsage,
    clients: Mapping[int, ClientRows],
    seeds: Sequence[int],
) -> BlockPart:
    places, factored = choice.places, choice.factored
    if factored is None:
        return one_by_one(places, choice.reason, considered=True)
    rows = [clients[place] for place in places]
    group = Group(shared, usage, factored, rows, [seeds[place] for place in places])
    method = (
        f"in groups, with factors for {', '.join(factored)} and copies of the rest: that costs "
        "least at these row counts"
        if factored
        else "in groups, with copies of all tensors: factors would cost more at these row counts"
    )
    return BlockPart(places, method, group, considered=True)


def _obstacle_in(model: nn.Module) -> str:
    """What rules groups out, and can be seen without calling the model."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    kinds = {(t.dtype, t.device) for t in (*trained, *model.buffers()) if t.is_floating_point()}
    if not torch_private.LEAVES_VMAP:
        return "this release of torch lacks a function that groups need"
    if len(kinds) > 1 or {p.dtype for p in trained} not in ({torch.float32}, {torch.float64}):
        return "the model's tensors are not all float32, or all float64, on one device"
    if any(parameter.ndim > 3 and parameter.is_cpu for parameter in trained):
        return "on a CPU, convolutions gain nothing from a group"
    if any(any(torch_private.tensor_hooks(parameter)) for parameter in trained):
        return "a parameter has a hook"
    return ""


def _obstacle_here(model: nn.Module, live: Mapping[str, Tensor]) -> str:
    if torch_private.optimizers_are_watched():
        return "something in the process hooks optimizers"
    travelling = set(map(id, live.values()))
    if any(p.requires_grad and id(p) not in travelling for p in model.parameters()):
        return "a trained parameter does not travel"
    return ""
