"""Layers and trainers as people write them, which keep state in every place that Python allows."""

import math
import threading

import numpy as np
import torch
from oracle import Case, main
from torch import nn


class Net(nn.Module):
    """`start` adds state, `step` changes it in training, and `shift` makes it matter."""

    def __init__(self, start=None, step=None, shift=None):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 3)
        self.step, self.shift = step, shift
        if start is not None:
            start(self)

    def forward(self, x):
        if self.training and self.step is not None:
            with torch.no_grad():
                self.step(self, x)
        return self.head(self.body(x).tanh() + (self.shift(self) if self.shift else 0))


class WithExtraState(Net):
    def __init__(self):
        super().__init__(step=WithExtraState.count, shift=lambda net: net.level)
        self.level, self.steps = 0.0, 0

    def count(self, x):
        self.level, self.steps = 0.5 * self.level + x.mean().item(), self.steps + 1

    def get_extra_state(self):
        return {"level": self.level, "steps": self.steps}

    def set_extra_state(self, state):
        self.level, self.steps = state["level"], state["steps"]


def buffer(value, **options):
    return lambda net: net.register_buffer("kept", value, **options)


def attribute(make):
    return lambda net: setattr(net, "kept", make())


def assign(make):
    return lambda net, x: setattr(net, "kept", make(net.kept, x))


def kept(net):
    return net.kept.nan_to_num(0, 0, 0).sum()


def frozen_body(net):
    net.body.requires_grad_(False)


def teacher(net):
    net.teacher = nn.Linear(4, 4).requires_grad_(False)


def follow(net, x):
    for slow, fast in zip(net.teacher.parameters(), net.body.parameters(), strict=True):
        slow.data.lerp_(fast.data, 0.5)


def thaw(net):
    net.requires_grad_(True)


def clamp(net):
    net.body.weight.data = net.body.weight.data.clamp(-0.2, 0.2)


def as_vector(net):
    flat = nn.utils.parameters_to_vector(net.parameters())
    nn.utils.vector_to_parameters(0.99 * flat.detach(), net.parameters())


def views_of_one_tensor(net):
    whole = torch.randn(7, 4)
    net.body.weight, net.head.weight = nn.Parameter(whole[:4]), nn.Parameter(whole[4:])


def cache(net, x):
    if net.cache is None:
        net.cache = torch.arange(4.0)


def lambda_over_self(net):
    net.norm = nn.BatchNorm1d(4)
    net.shift = lambda _: net.norm(net.body.weight).square().mean(0) + net.norm.bias


def wrapped_forward(net):
    inner = net.body.forward
    net.body.forward = lambda x: 2 * inner(x)


def hook_that_reads_a_layer(net):
    net.gate = nn.Linear(4, 4)
    net.body.register_forward_hook(lambda layer, given, made: made * net.gate(given[0]).sigmoid())


def decay_by_hook(net):
    for each in net.parameters():
        each.register_hook(lambda gradient, weight=each: gradient + 0.5 * weight.detach())


def step_in_backward(net):
    def step(weight):
        weight.data.sub_(weight.grad.sign(), alpha=0.01)
        weight.grad = None

    net.body.weight.register_post_accumulate_grad_hook(step)


def hook_with_a_lock(net):
    lock = threading.Lock()
    net.body.weight.register_hook(lambda gradient: gradient * lock.locked())


ZOO = {
    "running buffer": Case(
        lambda: Net(buffer(torch.zeros(4)), lambda net, x: net.kept.lerp_(x.mean(0), 0.3), kept)
    ),
    "reassigned buffer": Case(
        lambda: Net(buffer(torch.zeros(4)), assign(lambda old, x: old / 2 + x.mean(0)), kept)
    ),
    "buffer from infinity": Case(
        lambda: Net(buffer(torch.tensor(math.inf)), assign(lambda old, x: old.min(x.min())), kept)
    ),
    "buffer from NaN": Case(
        lambda: Net(
            buffer(torch.full((4,), math.nan)),
            assign(lambda old, x: old.nan_to_num() / 2 + x.mean(0)),
            kept,
        )
    ),
    "mask of infinities": Case(lambda: Net(buffer(torch.full((3, 3), -math.inf).triu(1)))),
    "counter": Case(lambda: Net(buffer(torch.tensor(0)), lambda net, x: net.kept.add_(1))),
    "flag": Case(lambda: Net(buffer(torch.tensor(False)), lambda net, x: net.kept.fill_(True))),
    "counter that runs down": Case(
        lambda: Net(buffer(torch.tensor(50)), lambda net, x: net.kept.sub_(1), kept)
    ),
    "sparse buffer": Case(lambda: Net(buffer(torch.eye(4).to_sparse()))),
    "expanded buffer": Case(lambda: Net(buffer(torch.arange(4.0).expand(1, -1)), None, kept)),
    "unsaved constant": Case(lambda: Net(buffer(torch.ones(4), persistent=False), None, kept)),
    "unsaved statistics": Case(
        lambda: Net(buffer(torch.ones(4), persistent=False), lambda n, x: n.kept.add_(1), kept),
        warns="attribute-changed",
    ),
    "extra state": Case(WithExtraState),
    "number attribute": Case(
        lambda: Net(attribute(float), assign(lambda old, x: old + 0.1), lambda net: net.kept),
        warns="attribute-changed",
    ),
    "tensor attribute": Case(
        lambda: Net(attribute(lambda: torch.zeros(4)), lambda n, x: n.kept.add_(x[0]), kept),
        warns="attribute-changed",
    ),
    "array attribute": Case(
        lambda: Net(attribute(lambda: np.zeros(4)), lambda net, x: net.kept.fill(1)),
        warns="attribute-changed",
    ),
    "list attribute": Case(
        lambda: Net(attribute(list), lambda net, x: net.kept.append(x.mean())),
        warns="attribute-changed",
    ),
    "own generator": Case(
        lambda: Net(attribute(torch.Generator), lambda n, x: torch.rand(1, generator=n.kept)),
        warns="attribute-changed",
    ),
    "layers in a plain list": Case(
        lambda: Net(attribute(lambda: [nn.BatchNorm1d(4)]), lambda net, x: net.kept[0](x)),
        warns="attribute-changed",
    ),
    "thawed": Case(lambda: Net(frozen_body), between=thaw, warns="frozen-changed"),
    "thawed and federated": Case(
        lambda: Net(frozen_body), between=thaw, settings={"also_federate": ["body.*"]}
    ),
    "frozen by the trainer": Case(Net, between=frozen_body),
    "teacher": Case(lambda: Net(teacher, follow), warns="frozen-changed"),
    "federated teacher": Case(
        lambda: Net(teacher, follow), settings={"also_federate": ["teacher.*"]}
    ),
    "clamped through data": Case(Net, between=clamp),
    "set from a vector": Case(Net, between=as_vector),
    "cache": Case(lambda: Net(lambda net: setattr(net, "cache", None), cache)),
    "lambda over self": Case(lambda: Net(lambda_over_self)),
    "wrapped forward": Case(lambda: Net(wrapped_forward)),
    "hook that reads a layer": Case(lambda: Net(hook_that_reads_a_layer)),
    "decay by hook": Case(lambda: Net(decay_by_hook)),
    "step in backward": Case(lambda: Net(step_in_backward)),
    "hook with a lock": Case(lambda: Net(hook_with_a_lock), warns="hook-dropped"),
    "views of one tensor": Case(lambda: Net(views_of_one_tensor)),
}

if __name__ == "__main__":
    main(ZOO)
