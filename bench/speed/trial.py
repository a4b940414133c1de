"""One run of one runner, as its own process sees it. The peers' venvs import this too."""

import json
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from bench.speed.workloads import BATCH, WORKLOADS, Workload

WATCH, UNWATCH = "<the last round begins>", "<the last round is over>"
"""What a runner prints, for the process that samples its memory."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    name: str
    """The workload's."""
    rounds: int
    device: str
    processes: int
    threads: int
    """Of each process."""
    inputs: str
    """The folder with the data and the starting weights."""
    outputs: str
    watched: bool
    """Whether memory is sampled in the last round, whose time then does not count."""
    ends: list[float] = field(default_factory=list)
    """When each round ended, in seconds since the epoch."""

    @classmethod
    def given(cls, settings: str | None = None) -> Self:
        return cls(**json.loads(settings or sys.argv[1]))

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name]

    def model(self) -> nn.Module:
        with torch.device("meta"):
            model = self.workload.model()
        start = torch.load(Path(self.inputs, f"{self.name}.pt"), weights_only=True)
        model.load_state_dict(start, assign=True)
        return model.to(self.device)

    def examples(self, client: int) -> tuple[Tensor, Tensor]:
        workload = self.workload
        file = Path(self.inputs, f"{workload.data}.pt") if workload.trains else None
        inputs, labels = _examples(file, workload.starts[-1])
        rows = slice(workload.starts[client], workload.starts[client + 1])
        return inputs[rows], labels[rows]

    def datasets(self) -> list[TensorDataset]:
        return [TensorDataset(*self.examples(client)) for client in range(self.workload.clients)]

    def loaders(self) -> list[DataLoader[Any]]:
        return [DataLoader(each, BATCH) for each in self.datasets()]

    def begin(self, round: int) -> list[int]:
        """The round's cohort. A watched round waits for the first sample, as it may be short."""
        if self.watched and round == self.rounds:
            print(WATCH, flush=True)
            while not Path(self.outputs, "watching").exists():
                time.sleep(0.01)
        return self.workload.draw(round)

    def end(self, when: float | None = None) -> None:
        if self.device.startswith("cuda") and when is None:
            torch.cuda.synchronize()
        self.ends.append(time.time() if when is None else when)
        if len(self.ends) == self.rounds:
            print(UNWATCH, flush=True)

    def finish(self, weights: Mapping[str, Tensor]) -> None:
        final = {name: tensor.detach().cpu() for name, tensor in weights.items()}
        torch.save(final, Path(self.outputs, "final.pt"))
        Path(self.outputs, "ends.json").write_text(json.dumps(self.ends))


@cache
def _examples(file: Path | None, rows: int) -> tuple[Tensor, Tensor]:
    if file is None:
        return torch.zeros(rows), torch.zeros(rows)
    # Mapped, so that a runner's processes share it; and read once, so that all of it counts.
    inputs, labels = torch.load(file, mmap=True, weights_only=True)
    inputs[:rows].sum()
    return inputs, labels
