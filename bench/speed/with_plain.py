"""FedAvg as a hand-written loop, with no log, no checks and no workers."""

import torch

from bench.speed.trial import Trial


def main(trial: Trial) -> None:
    torch.set_num_threads(trial.threads)
    model, loaders, device = trial.model(), trial.loaders(), torch.device(trial.device)
    sizes = trial.workload.sizes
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
                sums[name].add_(tensor, alpha=sizes[client])
        rows = sum(sizes[client] for client in cohort)
        weights = {name: total.div_(rows) for name, total in sums.items()}
        trial.end()
    trial.finish(weights)


if __name__ == "__main__":
    main(Trial.given())
