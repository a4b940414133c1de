"""`python -m bench lossy`: uploaded bytes and accuracy on MNIST under each kind of compression.

The task is that of McMahan et al. 2017: 784-200-200-10, 100 IID clients, 10 a round, one epoch in
batches of 10.
"""

import argparse
import statistics

import msgspec
import torch

from bench.machine import RESULTS, data_folder, hardware
from fedcore import Federation, events, executors
from fedcore.compression import Half, Quantize, TopK
from fedcore.data import FederatedData, load
from fedcore.ports.stage import Stage
from fedcore.training import LocalSGD, mlp

_SETTINGS: dict[str, list[Stage]] = {
    "lossless": [],
    "bf16": [Half()],
    "8-bit": [Quantize(8)],
    "4-bit": [Quantize(4)],
    "top-k-4-bit": [TopK(0.07), Quantize(4)],
}
_LEAST_RATIO, _MOST_POINTS = 30, 0.5


class Figures(msgspec.Struct, frozen=True):
    upload: float
    """The mean encoded size of an update, in bytes."""
    accuracy: float
    """On the test set after the last round, in percent."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench lossy", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_SETTINGS), default=list(_SETTINGS))
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--workers", type=int, default=2, help="0 trains in this process")
    options = parser.parse_args(argv)
    data = load(data_folder("mnist"), clients=100)
    print(f"{hardware()}; {options.rounds} rounds; the mean of seeds {options.seeds}")
    print(f"{'':14}bytes an update  times fewer  accuracy  points lost")
    results: dict[str, Figures] = {}
    met = False
    for name in dict.fromkeys(["lossless", *options.only]):
        runs = [_run(data, name, options.rounds, seed, options.workers) for seed in options.seeds]
        row = results[name] = Figures(
            statistics.mean(run.upload for run in runs),
            statistics.mean(run.accuracy for run in runs),
        )
        ratio = results["lossless"].upload / row.upload
        lost = results["lossless"].accuracy - row.accuracy
        met |= ratio >= _LEAST_RATIO and lost <= _MOST_POINTS
        print(
            f"{name:14}{row.upload:15,.0f}{ratio:13.1f}{row.accuracy:10.2f}{lost:13.2f}", flush=True
        )
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / "lossy.json").write_bytes(msgspec.json.encode(results))
    print(f"{_LEAST_RATIO} times fewer within {_MOST_POINTS} points: {'met' if met else 'MISSED'}")
    return 0 if met else 1


def _run(data: FederatedData, setting: str, rounds: int, seed: int, workers: int) -> Figures:
    torch.manual_seed(seed)
    result = Federation(
        task=LocalSGD(lr=0.1, batch_size=10),
        model=mlp(data.input_shape, data.outputs),
        clients=data.clients,
        test_data=data.test,
        test_every=rounds,
        rounds=rounds,
        cohort=10,
        compression=_SETTINGS[setting],
        measure_bytes=True,
        executor=executors.Processes(workers=workers) if workers else executors.InProcess(),
        seed=seed,
    ).run()
    sizes = [event.bytes for event in result.store.events(events.UpdateAccepted)]
    return Figures(statistics.mean(sizes), 100 * result.store.series("accuracy")[rounds])
