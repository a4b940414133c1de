"""Run in pfl's venv: a whole simulation of its own, in one process."""

import itertools
import json
import sys
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.algorithm.fedprox import FedProx, FedProxParams
from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.user_state import InMemoryUserStateStorage
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.bridge.pytorch.scaffold import PyTorchSCAFFOLDBridge
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn


class Regression(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(inputs, 1))

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.mse_loss(x @ self.weight, y)

    def metrics(self, x: Tensor, y: Tensor, eval: bool = False) -> dict[str, Any]:
        return {}


def fit(case: dict[str, Any]) -> Any:
    clients = [(torch.tensor(x), torch.tensor(y)) for x, y in case["clients"]]
    module, settings = Regression(clients[0][0].shape[1]), case["settings"]
    server = torch.optim.SGD(module.parameters(), 1.0, momentum=settings.get("momentum", 0))
    data = FederatedDataset(
        lambda user: Dataset(clients[user], user_id=str(user)),
        itertools.cycle(range(len(clients))).__next__,
    )
    common = {
        "central_num_iterations": case["rounds"],
        "evaluation_frequency": case["rounds"],
        "train_cohort_size": len(clients),
        "val_cohort_size": 0,
    }
    if case["strategy"] == "SCAFFOLD":
        algorithm = SCAFFOLD()
        params = SCAFFOLDParams(
            population=len(clients),
            use_gradient_as_control_variate=False,
            user_state_storage=InMemoryUserStateStorage(),
            **common,
        )
    elif case["strategy"] == "FedProx":
        algorithm, params = FedProx(), FedProxParams(mu=settings["mu"], **common)
    else:
        algorithm, params = FederatedAveraging(), NNAlgorithmParams(**common)
    algorithm.run(
        algorithm_params=params,
        backend=SimulatedBackend(data, data, postprocessors=[WeightByDatapoints()]),
        model=PyTorchModel(module, torch.optim.SGD, server),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=case["steps"], local_learning_rate=case["lr"], local_batch_size=None
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        send_metrics_to_platform=False,
    )
    return module.weight.ravel().tolist()


def use_the_papers_sign() -> None:
    """pfl 0.6's option II keeps (y - x) / (K * lr), the negative of the paper's control variate.

    Swapping c and c_i in its local step undoes that, and leaves the rest of its algorithm as it is.
    """
    step = PyTorchSCAFFOLDBridge.do_control_variate_sgd
    PyTorchSCAFFOLDBridge.do_control_variate_sgd = staticmethod(
        lambda *args, local_c, server_c: step(*args, local_c=server_c, server_c=local_c)
    )


if __name__ == "__main__":
    use_the_papers_sign()
    torch.set_default_dtype(torch.float64)
    print(json.dumps([fit(case) for case in json.load(sys.stdin)]))
