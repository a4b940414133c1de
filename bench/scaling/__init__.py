"""Check the cost model against one and two workers, and then estimate a large cluster with it."""

import argparse

import torch
from torch import nn

from bench.machine import hardware
from bench.scaling import measure
from bench.scaling.model import Costs, Machines, Workload, estimate
from fedcore.executors import Processes
from fedcore.executors.cores import usable_cores
from fedcore.training import LocalSGD, linear, mlp

_TOLERANCE = 0.25
_TRIES = 3
"""Of each row, of which the one with the median error counts: a machine's speed drifts."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench scaling", description=__doc__)
    parser.add_argument("--gpus", type=int, default=64)
    parser.add_argument("--gigabits", type=float, default=25, help="the leader's link")
    parser.add_argument("--megabytes", type=float, default=45, help="the model's size")
    parser.add_argument("--client-seconds", type=float, default=0.25, help="one client on a GPU")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)

    print(f"{hardware()}\n")
    costs = measure.leader_costs()
    _print_costs(costs)
    worst = _check(costs)
    _extrapolate(costs, options)
    if worst > _TOLERANCE:
        print(f"\nThe model is off by more than {_TOLERANCE:.0%}. Was the machine busy?")
    return int(worst > _TOLERANCE)


def _print_costs(costs: Costs) -> None:
    _head("Each round", "Each client", "Step and commit", "Fold", "Receive")
    per_byte = (costs.commit_per_byte, costs.fold_per_byte, costs.receive_per_byte)
    fixed = (f"{costs.per_round * 1e3:.1f} ms", f"{costs.per_client * 1e6:.0f} µs")
    _row(*fixed, *(f"{cost * 1e9:.2f} ms/MB" for cost in per_byte))


def _check(costs: Costs) -> float:
    print()
    _head("Model", "Cohort", "A client", "Workers", "Predicted", "Measured", "Error")
    errors = []
    for build, cohort in ((mlp, 100), (linear, 400)):
        model = build((1, 28, 28), 10)
        for workers in (1, 2):
            tries = [_try(costs, model, cohort, workers) for _ in range(_TRIES)]
            client, predicted, took = sorted(tries, key=lambda t: t[1] / t[2])[_TRIES // 2]
            errors.append(predicted / took - 1)
            setting = (build.__name__, cohort, f"{client * 1e3:.1f} ms", workers)
            _row(*setting, f"{predicted:.3f} s", f"{took:.3f} s", f"{errors[-1]:+.0%}")
    return max(map(abs, errors))


def _try(costs: Costs, model: nn.Module, cohort: int, workers: int) -> tuple[float, float, float]:
    """A client's seconds, as timed before and after, and a round's as predicted and as measured."""
    setting = (LocalSGD(), model, measure.IMAGES, cohort)
    before = measure.client_seconds(*setting)
    took = measure.round_seconds(*setting, Processes(workers))
    client = (before + measure.client_seconds(*setting)) / 2
    size = sum(each.nbytes for each in model.parameters())
    work = Workload(cohort=cohort, model_bytes=size, client_seconds=client)
    machines = Machines(workers=workers, cores=usable_cores())
    return client, estimate(costs, work, machines).round, took


def _extrapolate(costs: Costs, options: argparse.Namespace) -> None:
    print(f"\nAn estimate for {options.gpus} GPUs. Nothing below was measured.\n")
    _head("Cohort", "Workers", "Leader", "Serial", "Round", "GPUs busy")
    machines = Machines(workers=options.gpus, link=options.gigabits * 1e9 / 8)
    for cohort in (100, 1000, 10_000, measure.POPULATION):
        size, seconds = int(options.megabytes * 1e6), options.client_seconds
        work = Workload(cohort=cohort, model_bytes=size, client_seconds=seconds)
        found = estimate(costs, work, machines)
        parts = (found.workers, found.leader, found.serial, found.round)
        busy = cohort * seconds / options.gpus / found.round
        _row(f"{cohort:,}", *(f"{part:,.1f} s" for part in parts), f"{busy:.0%}")


def _head(*names: str) -> None:
    _row(*names)
    _row(*["---"] * len(names))


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
