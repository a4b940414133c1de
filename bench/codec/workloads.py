"""Pretrained weights as published, and the updates that a little fine-tuning makes of them."""

import csv
import random
from collections.abc import Mapping

import msgspec
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bench.machine import RESULTS, data_folder

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_WEIGHTS = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "minilm": _MINILM,
}
_UPDATES = {"update-fp32": torch.float32, "update-bf16": torch.bfloat16}
NAMES = [*_WEIGHTS, *_UPDATES]

_STEPS, _BATCH, _LEARNING_RATE = 8, 16, 2e-5


class Workload(msgspec.Struct, frozen=True):
    tensors: dict[str, Tensor]
    base: dict[str, Tensor] | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def load(name: str) -> Workload:
    from huggingface_hub import hf_hub_download

    if name in _WEIGHTS:
        return Workload(copy(load_file(hf_hub_download(_WEIGHTS[name], "model.safetensors"))))
    before, after = (RESULTS / f"codec-{name}-{when}.safetensors" for when in ("before", "after"))
    if not after.exists():
        update = _fine_tune(_UPDATES[name])
        RESULTS.mkdir(exist_ok=True)
        save_file(update.base or {}, before)
        save_file(update.tensors, after)
    return Workload(copy(load_file(after)), copy(load_file(before)))


def copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def raw(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def same_bits(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> bool:
    return ours.keys() == theirs.keys() and all(
        torch.equal(raw(tensor), raw(theirs[name])) for name, tensor in ours.items()
    )


def _fine_tune(dtype: torch.dtype) -> Workload:
    """AdamW on Banking77's intents, in float32. The update is that of the encoder, in `dtype`."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with (data_folder("banking77") / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    intents = sorted({row["category"] for row in rows})
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(_MINILM)
    model = AutoModelForSequenceClassification.from_pretrained(_MINILM, num_labels=len(intents))

    def encoder() -> dict[str, Tensor]:
        state = model.base_model.state_dict()
        return {name: tensor.to(dtype, copy=True) for name, tensor in state.items()}

    before = encoder()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=_LEARNING_RATE)
    draws = random.Random(0)
    for _ in range(_STEPS):
        batch = draws.sample(rows, _BATCH)
        inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        labels = torch.tensor([intents.index(row["category"]) for row in batch])
        optimizer.zero_grad()
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
    return Workload(encoder(), before)
