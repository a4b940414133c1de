"""Three ways to merge clients' LoRA adapters.

An adapter stands for the product `B @ A`, and the mean of products is not the product of means.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor, nn

from fedcore.errors import InvalidInput, InvalidUpdate
from fedcore.formats import identifier
from fedcore.ports.stage import Capability, ClientContext, ServerContext, Stage, Update
from fedcore.strategies import Strategy
from fedcore.weights import Layout, Weights
from fedcore.work import Sum

_FACTORS = {".lora_A.": ".lora_B.", ".lora_embedding_A.": ".lora_embedding_B."}
# PEFT starts one factor at zero and draws the other. For an embedding, the drawn one is B.
_DRAWN = (".lora_A.", ".lora_embedding_B.")


@identifier("FedLoRA")
class FedLoRA(Strategy):
    """Federated averaging for the LoRA adapters of a PEFT model.

    An adapter stands for the product of B and A, so averaging the two apart is only approximate. At
    rank 1, A = B = 1 and A = B = -1 average to 0, though both products are 1.

    | Mode | Merges | Cost |
    | --- | --- | --- |
    | "average" | A and B apart, as `FedAvg` does | It is approximate |
    | "frozen_a" | B alone, exactly. A stays fixed, and is never sent | Fewer weights learn |
    | "svd" | The products, cut back to the adapter's rank | The server needs each update |

    "svd" therefore rules out secure aggregation and central DP. It works on the clients' stacked
    factors, and never forms a layer's full matrix. The train metric `lora_truncation_error` is the
    share of the mean product that it cuts off, by Frobenius norm over all layers.

    Args:
        mode: One of the above.
        server_lr: The factor by which the server applies the merged update.
    """

    def __init__(
        self, mode: Literal["average", "frozen_a", "svd"] = "average", *, server_lr: float = 1.0
    ) -> None:
        if mode not in ("average", "frozen_a", "svd"):
            raise InvalidInput(f'There is no mode {mode!r}. Use "average", "frozen_a" or "svd".')
        super().__init__(
            FrozenA() if mode == "frozen_a" else RequireLoRA(),
            aggregator=ProductMean() if mode == "svd" else None,
            server_lr=server_lr,
        )


@identifier("Adapters")
class RequireLoRA(Stage, frozen=True):
    """Refuses a model without LoRA, on which every mode would quietly be `FedAvg`."""

    def start(self, server: ServerContext) -> None:
        marks = (*_FACTORS, *_FACTORS.values())
        if not any(mark in name for name in server.layout.tensors for mark in marks):
            raise InvalidInput(
                "FedLoRA found no trainable LoRA factors in the model. Pass the result of "
                "peft.get_peft_model, or load a saved adapter with is_trainable=True."
            )


@identifier("FrozenA")
class FrozenA(RequireLoRA, frozen=True):
    capabilities = Capability.WRAPS_TRAINING

    def stays_local(self, name: str, model: nn.Module) -> bool:
        return any(mark in name for mark in _DRAWN)

    @contextmanager
    def training(self, visit: ClientContext) -> Iterator[None]:
        frozen = {n: t for n, t in visit.tensors.items() if self.stays_local(n, visit.model)}
        before = {name: t.requires_grad_(False).clone() for name, t in frozen.items()}
        yield
        for name, tensor in frozen.items():
            if not torch.equal(tensor, before[name].to(tensor)):
                raise InvalidUpdate(f'the trainer changed {name!r}, which "frozen_a" holds fixed')


@identifier("ProductMean")
class ProductMean(Struct, frozen=True):
    def aggregate(self, updates: Sequence[Update], server: ServerContext) -> Weights:
        running = Sum()
        for update in updates:
            running.add(update)
        total = running.total()
        assert total is not None
        mean = {name: summed / total.weight for name, summed in total.delta.items()}
        shares = torch.tensor([u.weight / total.weight for u in updates], dtype=torch.float64)

        def trained(name: str) -> Tensor:
            deltas = torch.stack([update.delta[name] for update in updates])
            return (server.weights[name].double() + deltas).flatten(2)

        lost = whole = 0.0
        for pair in _pairs(server.layout):
            factors, spectrum = refactor(trained(pair[0]), trained(pair[1]), shares)
            for name, factor in zip(pair, factors, strict=True):
                start = server.weights[name]
                mean[name] = (factor.reshape(start.shape) - start).to(mean[name].dtype)
            lost += float(spectrum[len(factors[0]) :].square().sum())
            whole += float(spectrum.square().sum())
        server.log("lora_truncation_error", math.sqrt(lost / whole) if whole else 0.0)
        return mean


def refactor(a: Tensor, b: Tensor, shares: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The factors (A, B) closest to the weighted mean of `b[i] @ a[i]`, and its singular values.

    `a` is (clients, rank, inputs) and `b` is (clients, outputs, rank). Side by side they are two
    thin factors of the mean, so its SVD is that of a core of at most clients x rank rows.
    """
    rank, shares = a.shape[1], shares.view(-1, 1, 1)
    left, left_core = torch.linalg.qr((shares * b).transpose(0, 1).flatten(1))
    right, right_core = torch.linalg.qr(a.flatten(0, 1).T)
    u, spectrum, vh = torch.linalg.svd(left_core @ right_core.T, full_matrices=False)
    outputs, inputs = left @ (u * spectrum)[:, :rank], vh[:rank] @ right.T

    # Many factorings have this product. The usual even split would shrink A along with the
    # product, and two factors near zero hardly learn. So A keeps the clients' size, and is turned
    # to lie nearest their mean, which also keeps momentum on either side meaningful.
    size = math.sqrt(float((shares * a.square()).sum()) / rank) or 1.0
    p, _, qh = torch.linalg.svd((shares * a).sum(0) @ inputs.T, full_matrices=False)
    turn = p @ qh
    return (size * turn @ inputs, outputs @ turn.T / size), spectrum


def _pairs(layout: Layout) -> Iterator[tuple[str, str]]:
    """The names of each A and its B. If only one of them trains, its mean is exact already."""
    trained = layout.having("parameter")
    for name, spec in trained.items():
        for mark, partner in _FACTORS.items():
            other = name.replace(mark, partner)
            # In a grouped convolution the ranks differ, and the adapter is no single product.
            if mark in name and other in trained and trained[other].shape[1] == spec.shape[0]:
                yield name, other
