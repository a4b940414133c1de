"""Models made of what torch offers."""

import torch
from oracle import Case, features, main, tokens
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

IMAGES, SEQUENCES = features(2, 6, 6), features(5, 4)


def mlp(*middle, first=lambda layer: layer):
    return nn.Sequential(first(nn.Linear(4, 8)), *middle, nn.Tanh(), nn.Linear(8, 3))


def cnn(*middle):
    return nn.Sequential(nn.Conv2d(2, 4, 3), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))


class Around(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call, self.head = inner, call, nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.call(self.inner, x))


def last_step(layer):
    return Around(layer, lambda inner, x: inner(x)[0][:, -1])


def tied():
    model = nn.Sequential(nn.Embedding(30, 8), nn.Tanh(), nn.Linear(8, 30, bias=False))
    model[2].weight = model[0].weight
    return model


def shared_layer():
    layer = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    return mlp(layer, nn.Tanh(), layer)


class Symmetric(nn.Module):
    def forward(self, x):
        return x.triu() + x.triu(1).T


def symmetric():
    return mlp(parametrize.register_parametrization(nn.Linear(8, 8), "weight", Symmetric()))


def globally_pruned():
    model = mlp()
    layers = [(model[0], "weight"), (model[2], "weight")]
    prune.global_unstructured(layers, prune.L1Unstructured, amount=0.3)
    return model


def quantization_aware(backend):
    model = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
    model.qconfig = backend
    return quantization.prepare_qat(model)


def fused_quantization_aware():
    model = cnn(nn.BatchNorm2d(4), nn.ReLU())
    quantization.fuse_modules_qat(model, ["0", "1", "2"], inplace=True)
    model.qconfig = quantization.default_qat_qconfig
    return quantization.prepare_qat(model)


def frozen_front():
    model = mlp(nn.BatchNorm1d(8))
    model[:2].requires_grad_(False)
    return model


def materialized():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    model(torch.randn(5, 4))
    return model


def hooked():
    model = mlp()
    model[0].register_forward_hook(lambda layer, inputs, outputs: 2 * outputs)
    return model


def masked_gradient():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient * (torch.arange(4) % 2))
    return model


def complex_layer():
    return Around(nn.Linear(4, 4, dtype=torch.cfloat), lambda inner, x: inner(x.cfloat()).abs())


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return Around(nn.TransformerEncoder(layer, 2), lambda inner, x: inner(x).mean(1))


def averaged():
    inner = nn.Linear(4, 4)
    model = Around(inner, lambda inner, x: inner(x))
    model.average = torch.optim.swa_utils.AveragedModel(inner)
    return model


def parameter_containers():
    inner = nn.ModuleDict(
        {
            "list": nn.ParameterList([torch.randn(4), torch.randn(())]),
            "dict": nn.ParameterDict({"empty": torch.empty(0), "unused": torch.ones(2)}),
        }
    )
    return Around(inner, lambda inner, x: x * inner["list"][0] + inner["list"][1])


def transposed_storage():
    model = mlp()
    model[0].weight = nn.Parameter(torch.randn(4, 8).T)
    return model


def embedded(layer):
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 3))


ZOO = {
    "mlp": Case(mlp),
    "mlp, LocalSGD": Case(mlp, local_sgd=True),
    "float64": Case(lambda: mlp().double(), features(4, dtype=torch.float64)),
    "complex": Case(complex_layer),
    "dropout": Case(lambda: mlp(nn.Dropout(0.3), nn.AlphaDropout(0.1), nn.RReLU())),
    "prelu": Case(lambda: mlp(nn.PReLU(8), nn.LayerNorm(8), nn.RMSNorm(8))),
    "batch norm": Case(lambda: mlp(nn.BatchNorm1d(8))),
    "batch norm, LocalSGD": Case(lambda: cnn(nn.BatchNorm2d(4)), IMAGES, local_sgd=True),
    "cumulative batch norm": Case(lambda: mlp(nn.BatchNorm1d(8, momentum=None))),
    "untracked batch norm": Case(lambda: mlp(nn.BatchNorm1d(8, track_running_stats=False))),
    "sync batch norm": Case(lambda: mlp(nn.SyncBatchNorm(8))),
    "instance norm": Case(lambda: cnn(nn.InstanceNorm2d(4, track_running_stats=True)), IMAGES),
    "group norm": Case(lambda: cnn(nn.GroupNorm(2, 4)), IMAGES),
    "channels last": Case(lambda: cnn().to(memory_format=torch.channels_last), IMAGES),
    "transposed storage": Case(transposed_storage),
    "transposed convolution": Case(lambda: cnn(nn.ConvTranspose2d(4, 4, 3, padding=1)), IMAGES),
    "lstm": Case(lambda: last_step(nn.LSTM(4, 4, 2, batch_first=True, dropout=0.2)), SEQUENCES),
    "gru": Case(lambda: last_step(nn.GRU(4, 2, batch_first=True, bidirectional=True)), SEQUENCES),
    "lstm, LocalSGD": Case(
        lambda: last_step(nn.LSTM(4, 4, batch_first=True)), SEQUENCES, local_sgd=True
    ),
    "weight-normed lstm": Case(
        lambda: last_step(
            parametrizations.weight_norm(nn.LSTM(4, 4, batch_first=True), "weight_hh_l0")
        ),
        SEQUENCES,
    ),
    "transformer": Case(encoder, SEQUENCES),
    "bilinear": Case(lambda: Around(nn.Bilinear(4, 4, 4), lambda inner, x: inner(x, x))),
    "sparse embedding": Case(lambda: embedded(nn.Embedding(30, 4, sparse=True)), tokens),
    "renormed embedding": Case(
        lambda: embedded(nn.Embedding(30, 4, padding_idx=3, max_norm=9.0)), tokens
    ),
    "embedding bag": Case(lambda: nn.EmbeddingBag(30, 3), tokens),
    "pretrained embedding": Case(
        lambda: embedded(nn.Embedding.from_pretrained(torch.randn(30, 4))), tokens
    ),
    "tied": Case(tied, tokens),
    "shared layer": Case(shared_layer),
    "parameter containers": Case(parameter_containers),
    "weight norm": Case(lambda: mlp(first=parametrizations.weight_norm)),
    "older weight norm": Case(lambda: mlp(first=nn.utils.weight_norm)),
    "spectral norm": Case(lambda: mlp(first=parametrizations.spectral_norm)),
    "older spectral norm": Case(lambda: mlp(first=nn.utils.spectral_norm)),
    "orthogonal": Case(lambda: mlp(first=parametrizations.orthogonal)),
    "own parametrization": Case(symmetric),
    "pruned": Case(lambda: mlp(first=lambda each: prune.l1_unstructured(each, "weight", 0.4))),
    "pruned, LocalSGD": Case(globally_pruned, local_sgd=True),
    "quantization-aware": Case(lambda: quantization_aware(quantization.default_qat_qconfig)),
    "quantization-aware by channel": Case(
        lambda: quantization_aware(quantization.get_default_qat_qconfig("x86"))
    ),
    "quantization-aware, fused": Case(fused_quantization_aware, IMAGES),
    "frozen front": Case(frozen_front),
    "lazy layers": Case(materialized),
    "forward hook": Case(hooked),
    "forward hook, LocalSGD": Case(hooked, local_sgd=True),
    "gradient hook": Case(masked_gradient),
    "gradient hook, LocalSGD": Case(masked_gradient, local_sgd=True),
    "checkpointed": Case(
        lambda: Around(
            nn.BatchNorm1d(4), lambda inner, x: checkpoint(inner, x, use_reentrant=False)
        )
    ),
    "averaged model": Case(averaged, between=lambda m: m.average.update_parameters(m.inner)),
    "traced by fx": Case(lambda: torch.fx.symbolic_trace(mlp(nn.BatchNorm1d(8)))),
    "scripted": Case(lambda: torch.jit.script(mlp()), refused="holds TorchScript"),
}

if __name__ == "__main__":
    main(ZOO)
