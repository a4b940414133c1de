"""The data and starting weights that all runners share, and the check of what they end with."""

import csv
import random
import re
import zlib
from itertools import cycle, islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from bench.machine import data_folder
from bench.speed.workloads import TOKENS, WORDS, WORKLOADS
from fedcore.data.sources.idx import read_array


class Inputs:
    """One workload's files in `folder`. The first weights to be judged are the yardstick."""

    def __init__(self, folder: Path, name: str) -> None:
        workload = WORKLOADS[name]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self._model = workload.model().requires_grad_(False).eval()
        torch.save(self._model.state_dict(), folder / f"{name}.pt")
        self._start = parameters_to_vector(self._model.parameters())
        self._first: Tensor | None = None
        read = {"fashion-mnist": _fashion, "banking77": _banking}[workload.data]
        self._test = [each[:2000] for each in read("test")] if workload.trains else None
        if workload.trains and not (file := folder / f"{workload.data}.pt").exists():
            torch.save(read("train"), file)

    def judge(self, weights: dict[str, Tensor]) -> tuple[float | None, float]:
        """The accuracy, and the distance from the yardstick as a share of the way that it came."""
        self._model.load_state_dict(weights)
        final = parameters_to_vector(self._model.parameters())
        if self._first is None:
            self._first = final
        drift = float(final.dist(self._first) / self._first.dist(self._start))
        if self._test is None:
            return None, drift
        inputs, labels = self._test
        guesses = torch.cat([self._model(batch).argmax(1) for batch in inputs.split(50)])
        return int((guesses == labels).sum()) / len(labels), drift


def _fashion(split: str) -> tuple[Tensor, Tensor]:
    def read(part: str) -> Tensor:
        name = f"{split.replace('test', 't10k')}-{part}-ubyte.gz"
        return torch.tensor(read_array(data_folder("fashion-mnist") / name))

    return read("images-idx3").unsqueeze(1) / 255, read("labels-idx1").long()


def _banking(split: str) -> tuple[Tensor, Tensor]:
    """In a fixed random order. Words are hashed, and repeated to fill a text's `TOKENS`."""
    with (data_folder("banking77") / f"{split}.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    classes = sorted({row["category"] for row in rows})
    texts = (islice(cycle(re.findall(r"\w+", row["text"].lower())), TOKENS) for row in rows)
    words = [[zlib.crc32(word.encode()) % WORDS for word in text] for text in texts]
    return torch.tensor(words), torch.tensor([classes.index(row["category"]) for row in rows])
