"""FedAvg as a hand-written loop, with no log, no checks and no workers."""

import torch

from bench.speed.trial import Trial
from bench.speed.workloads import EXAMPLES


def main(trial: Trial) -> None:
    torch.set_num_threads(trial.threads)
    model, loaders, device = trial.model(), trial.loaders(), torch.device(trial.device)
    local = model.state_dict()
    weights = {name: tensor.clone() for name, tensor in local.items()}
    for round in range(1, trial.rounds + 1):
        cohort = trial.begin(round)
        sums = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        for client in cohort:
            for name, tensor in local.items():
                tensor.copy_(weights[name])
            trial.workload.train(model, loaders[client], device)
            for name, tensor in local.items():
                sums[name].add_(tensor, alpha=EXAMPLES)
        weights = {name: total.div_(EXAMPLES * len(cohort)) for name, total in sums.items()}
        trial.end()
    trial.finish(weights)


if __name__ == "__main__":
    main(Trial.given())
