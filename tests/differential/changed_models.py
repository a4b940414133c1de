"""Models that torch's tools have transformed, and trainers that transform them as they go."""

import copy

import torch
from oracle import Case, main
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.nn.utils import parametrizations, parametrize, prune


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def normed():
    return mlp(nn.BatchNorm1d(8))


def pruned():
    prune.l1_unstructured((model := mlp())[0], "weight", 0.2)
    return model


def prune_more(model):
    prune.l1_unstructured(model[0], "weight", 1)


def weight_normed():
    parametrizations.weight_norm((model := mlp())[0])
    return model


def wrapped_for_checkpointing():
    apply_activation_checkpointing(model := normed(), check_fn=lambda layer: layer is not model)
    return model


def masked():
    (model := mlp()).register_buffer("mask", torch.full((3, 3), torch.finfo().min).triu(1))
    return model


def observed(observer):
    fake = quantization.FakeQuantize.with_args(observer=observer)
    return lambda: mlp(fake())


def prepared_by_fx():
    mapping = quantization.get_default_qat_qconfig_mapping("qnnpack")
    return quantize_fx.prepare_qat_fx(mlp(), mapping, (torch.randn(2, 4),))


def quantized_front():
    front = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 8)), {nn.Linear})
    return nn.Sequential(front, nn.Tanh(), nn.Linear(8, 3))


def exported():
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(mlp(), (torch.randn(5, 4),), dynamic_shapes=(rows,))
    model = program.module()
    model.train = model.eval = lambda mode=True: model  # It has no modes, and refuses these.
    return model


def compiled_in_place():
    (model := normed()).compile(backend="eager")
    return model


def renamed_by_hooks():
    def save(layer, state, prefix, metadata):
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight")

    def load(layer, state, prefix, *rest):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")

    (model := mlp())[0].register_state_dict_post_hook(save)
    model[0].register_load_state_dict_pre_hook(load)
    return model


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = normed()

    def forward(self, x):
        halved = {name: value / 2 for name, value in self.inner.named_parameters()}
        return torch.func.functional_call(self.inner, halved, x)


class LateBuffer(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.centre is None:
            self.centre = x.mean(0)
        return super().forward(x - self.centre)

    def load_state_dict(self, state):
        self.centre = state["centre"].clone() if "centre" in state else None
        return super().load_state_dict(state)


def remove_once(check, remove):
    return lambda model: check(model[0]) and remove(model[0], "weight")


def fresh_head(model):
    model[-1].reset_parameters()


def swap_activation(model):
    model[-2] = nn.ReLU()


def anneal_dropout(model):
    model[1].p *= 0.8


def stop_observing(model):
    if model[1].scale.item() != 1:
        model.apply(quantization.disable_observer)


def reload(model):
    model.load_state_dict({name: 0.99 * value for name, value in model.state_dict().items()})


def learnable_quantization():
    fake = _LearnableFakeQuantize(quantization.MovingAverageMinMaxObserver)
    fake.enable_static_estimate()
    return mlp(fake)


def folded():
    layers = nn.Linear(4, 8).eval(), nn.BatchNorm1d(8).eval()
    return nn.Sequential(nn.utils.fuse_linear_bn_eval(*layers), nn.Tanh(), nn.Linear(8, 3))


def structurally_pruned():
    prune.ln_structured((model := mlp())[0], "weight", 0.5, n=2, dim=0)
    prune.random_unstructured(model[0], "bias", 0.5)
    return model


class Cached(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        parametrize.register_parametrization(self[0], "bias", nn.Softplus())

    def forward(self, x):
        with parametrize.cached():
            return super().forward(x)


def spectral():
    parametrizations.spectral_norm((model := mlp())[0])
    return model


def replace_head(model):
    model[-1] = copy.deepcopy(model[-1])


def two_squares():
    return mlp(nn.Linear(8, 8), nn.Linear(8, 8))


def tie(model):
    model[2].weight = model[1].weight


def swap_tensors(model):
    with torch.no_grad():
        model[0].bias.set_(model[0].bias * 0.9)


def assign_state(model):
    model[1].load_state_dict(copy.deepcopy(model[1].state_dict()), assign=True)


def slow_statistics(model):
    model[1].momentum /= 2


def untrack(model):
    model[1].track_running_stats = False


class Offloaded(nn.Sequential):
    def forward(self, x):
        with torch.autograd.graph.save_on_cpu():
            return super().forward(x)


def backward_hook():
    (model := mlp())[2].register_full_backward_hook(lambda layer, into, out: (-into[0],))
    return model


def regrow(model):
    model[0].weight_mask[0] = 1


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        stacked, _ = torch.func.stack_module_state([nn.Linear(4, 3) for _ in range(2)])
        self.weight, self.bias = map(nn.Parameter, stacked.values())

    def forward(self, x):
        return torch.vmap(nn.functional.linear, (None, 0, 0))(x, self.weight, self.bias).mean(0)


ZOO = {
    "randomized relu": Case(lambda: mlp(nn.RReLU(), nn.RMSNorm(8))),
    "autocast": Case(lambda: Autocast(*mlp())),
    "functional call": Case(Functional),
    "compiled in place": Case(compiled_in_place),
    "exported": Case(exported, unsendable=True),
    "renamed by hooks": Case(renamed_by_hooks),
    "wrapped for checkpointing": Case(wrapped_for_checkpointing),
    "mask of the lowest float": Case(masked),
    "pruned step by step": Case(pruned, between=prune_more),
    "pruning made permanent": Case(
        pruned, between=remove_once(prune.is_pruned, prune.remove), warns="update-rejected"
    ),
    "parametrization removed": Case(
        weight_normed,
        between=remove_once(parametrize.is_parametrized, parametrize.remove_parametrizations),
        warns="update-rejected",
    ),
    "pruned by the trainer": Case(mlp, between=prune_more, warns="update-rejected"),
    "histogram observer": Case(observed(quantization.HistogramObserver.with_args(bins=4))),
    "min-max observer": Case(observed(quantization.MinMaxObserver)),
    "observer switched off": Case(observed(quantization.MinMaxObserver), between=stop_observing),
    "quantization-aware by fx": Case(prepared_by_fx),
    "quantized front": Case(quantized_front),
    "buffer that starts as None": Case(LateBuffer),
    "fresh head": Case(mlp, between=fresh_head),
    "statistics reset": Case(normed, between=lambda model: model[1].reset_running_stats()),
    "batch norm held in eval": Case(normed, between=lambda model: model[1].eval()),
    "activation swapped": Case(mlp, between=swap_activation, warns="attribute-changed"),
    "dropout annealed": Case(
        lambda: mlp(nn.Dropout()), between=anneal_dropout, warns="attribute-changed"
    ),
    "reloaded": Case(mlp, between=reload),
    "cast and cast back": Case(normed, between=lambda model: model.double().float()),
    "shared memory": Case(lambda: normed().share_memory()),
    "learnable quantization": Case(learnable_quantization, warns="frozen-changed"),
    "batch norm folded": Case(folded),
    "structurally pruned": Case(structurally_pruned),
    "parametrized bias, cached": Case(Cached),
    "spectral norm, LocalSGD": Case(spectral, local_sgd=True),
    "head replaced": Case(mlp, between=replace_head),
    "tied by the trainer": Case(two_squares, between=tie),
    "parameter swapped": Case(mlp, between=swap_tensors),
    "assigned from a state dict": Case(normed, between=assign_state),
    "momentum changed": Case(normed, between=slow_statistics, warns="attribute-changed"),
    "statistics switched off": Case(normed, between=untrack),
    "saved tensors hooked": Case(lambda: Offloaded(*normed())),
    "backward hook": Case(backward_hook),
    "backward hook, LocalSGD": Case(backward_hook, local_sgd=True),
    "converted to sync batch norm": Case(lambda: nn.SyncBatchNorm.convert_sync_batchnorm(normed())),
    "weights grown again": Case(pruned, between=regrow),
    "ensemble under vmap": Case(Ensemble),
}

if __name__ == "__main__":
    main(ZOO)
