"""Run in pfl's venv, at its fastest: sliced tensors, and no evaluation or printing.

Where the clients are all of one size, its plain mean is FedAvg's, so it is spared the weighting.
"""

import os
import subprocess
import sys
from typing import Any

import torch
from torch import Tensor, nn

from bench.speed.trial import Trial
from bench.speed.workloads import BATCH, LR, nudge


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.net(images), labels)

    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Any]:
        return {}


def _balanced(cohort: list[int], sizes: list[int], processes: int) -> list[int]:
    """pfl deals clients out in turn. In this order, its processes get nearly equal work."""
    ranked, loads, order = sorted(cohort, key=lambda client: -sizes[client]), [0] * processes, []
    for first in range(0, len(ranked), processes):
        takers = sorted(range(processes), key=loads.__getitem__)
        dealt = dict(zip(takers, ranked[first : first + processes], strict=True))
        order += [dealt[process] for process in range(processes)]
        loads = [load + sizes[dealt[process]] for process, load in enumerate(loads)]
    return order


def simulate(trial: Trial, *, leads: bool) -> None:
    # pfl joins its other processes when it is imported.
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class Stopwatch(TrainingProcessCallback):  # type: ignore[misc]
        def after_central_iteration(self, *_: Any, **__: Any) -> Any:
            trial.end()
            return False, Metrics()

    module = Classifier(trial.model())
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0))
    model.evaluate = lambda *_: Metrics()  # No setting spares the first round its evaluation.
    if not trial.workload.trains:
        model.do_multiple_epochs_of = lambda *_: nudge(module)
    sizes = trial.workload.sizes
    clients = [Dataset(trial.examples(each), user_id=str(each)) for each in range(len(sizes))]
    draw = trial.begin if leads else trial.workload.draw
    cohorts = (draw(round) for round in range(1, trial.rounds + 1))
    order = (each for cohort in cohorts for each in _balanced(cohort, sizes, trial.processes))
    weighting = [WeightByDatapoints()] if trial.workload.spread else []
    data = FederatedDataset(clients.__getitem__, order.__next__)
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=trial.rounds,
            evaluation_frequency=trial.rounds,
            train_cohort_size=trial.workload.cohort,
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(data, data, postprocessors=weighting),
        model=model,
        model_train_params=NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=LR, local_batch_size=BATCH
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[Stopwatch()] if leads else [],
        send_metrics_to_platform=False,
    )
    if leads:
        trial.finish(module.net.state_dict())


def main(trial: Trial) -> None:
    torch.set_num_threads(trial.threads)
    os.environ["PFL_PYTORCH_DEVICE"] = trial.device
    leads, others = "PFL_WORKER_RANK" not in os.environ, []
    if leads and trial.processes > 1:
        if trial.workload.cohort % trial.processes:
            sys.exit("pfl draws the others' cohorts only if --pfl-processes divides the cohort.")
        addresses = (f"127.0.0.1:{29500 + rank}" for rank in range(trial.processes))
        os.environ.update(PFL_WORKER_ADDRESSES=",".join(addresses), PFL_WORKER_RANK="0")
        others = [
            subprocess.Popen(sys.orig_argv, env={**os.environ, "PFL_WORKER_RANK": str(rank)})
            for rank in range(1, trial.processes)
        ]
    simulate(trial, leads=leads)
    for other in others:
        other.wait()


if __name__ == "__main__":
    main(Trial.given())
