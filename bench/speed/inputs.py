"""The data and starting weights that all runners share, and the check of what they end with."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from bench.machine import data_folder
from bench.speed.workloads import CLIENTS, EXAMPLES, WORKLOADS
from fedcore.data.sources.idx import read_array


class Inputs:
    """One workload's files in `folder`. The first weights to be judged are the yardstick."""

    def __init__(self, folder: Path, name: str) -> None:
        workload = WORKLOADS[name]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self._model = workload.model().requires_grad_(False)
        torch.save(self._model.state_dict(), folder / f"{name}.pt")
        self._start = parameters_to_vector(self._model.parameters())
        self._first: Tensor | None = None
        self._test = _fashion("t10k", 2000) if workload.trains else None
        if workload.trains and not (folder / "train.pt").exists():
            torch.save(_fashion("train", CLIENTS * EXAMPLES), folder / "train.pt")

    def judge(self, weights: dict[str, Tensor]) -> tuple[float | None, float]:
        """The accuracy, and the distance from the yardstick as a share of the way that it came."""
        self._model.load_state_dict(weights)
        final = parameters_to_vector(self._model.parameters())
        if self._first is None:
            self._first = final
        drift = float(final.dist(self._first) / self._first.dist(self._start))
        if self._test is None:
            return None, drift
        images, labels = self._test
        guesses = torch.cat([self._model(batch).argmax(1) for batch in images.split(50)])
        return int((guesses == labels).sum()) / len(labels), drift


def _fashion(split: str, rows: int) -> tuple[Tensor, Tensor]:
    def read(part: str) -> Tensor:
        path = data_folder("fashion-mnist") / f"{split}-{part}-ubyte.gz"
        return torch.tensor(read_array(path)[:rows])

    return read("images-idx3").unsqueeze(1) / 255, read("labels-idx1").long()
