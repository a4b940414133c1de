import functools
from typing import Annotated, Optional, Union

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedcore import ClientData, Context, FLTask, TestResult, TrainResult, errors, federate
from tests import small


class Net(nn.Linear):
    pass


def spec(function):
    return federate.trainer.pytorch(function).__fl_task_trainer_config


def test_the_specs_have_fed_rags_fields():
    def train(lr: float, fit: DataLoader, net: Net, check: DataLoader, epochs=1) -> TrainResult: ...

    def evaluate(data: Dataset, *, net: nn.Module, top: int = 1) -> TestResult: ...

    assert federate.trainer.pytorch(train) is train
    found = train.__fl_task_trainer_config
    assert (found.net_parameter, found.net_parameter_class_name) == ("net", "Net")
    assert (found.train_data_param, found.val_data_param) == ("fit", "check")
    assert found.extra_train_kwargs == ["lr", "epochs"]
    found = federate.tester.huggingface(evaluate).__fl_task_tester_config
    assert (found.net_parameter, found.test_data_param) == ("net", "data")
    assert found.extra_test_kwargs == ["top"]


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (Optional[Net], Union[DataLoader, Dataset]),  # noqa: UP007, UP045
        (Net | nn.Conv1d | None, DataLoader[int]),
        (Annotated[nn.Module, "the model"], TensorDataset),
        ("torch.nn.Module", "torch.utils.data.DataLoader[tuple[int, int]] | None"),
        ("Optional['Net']", "Annotated[Dataset, 3]"),
        ("transformers.PreTrainedModel", "datasets.Dataset"),
        ("DefinedFurtherDown", "DataLoader"),
    ],
)
def test_annotations_as_people_write_them(model, data):
    def train(size: int, d, m) -> "TrainResult": ...

    train.__annotations__.update(m=model, d=data)
    assert (spec(train).net_parameter, spec(train).train_data_param) == ("m", "d")


def test_a_postponed_annotation_may_name_a_local_class():
    class Local(TensorDataset):
        pass

    @federate.trainer.pytorch
    def train(model: "Net", rows: "Local") -> "TrainResult": ...

    assert train.__fl_task_trainer_config.train_data_param == "rows"


def fill(model, value):
    model.weight.data.fill_(value)
    return TrainResult(loss=0)


class Site:
    value = 3.0

    def plain(self, model: Net, data: DataLoader) -> TrainResult:
        return fill(model, self.value)

    @federate.trainer.pytorch
    def marked(self, model: Net, data: DataLoader) -> TrainResult:
        return fill(model, self.value)

    def __call__(self, model: Net, data: DataLoader) -> TrainResult:
        return fill(model, self.value)


async def coroutine(model: Net, data: DataLoader) -> TrainResult:
    return fill(model, 3.0)


def positional(data: Dataset, model: Net, value: float = 3.0, /) -> TrainResult:
    return fill(model, value)


def distil(teacher: nn.Module, model: Net, data: DataLoader, value: float) -> TrainResult:
    return fill(model, value)


@federate.trainer.pytorch
def open_ended(model: Net, data: DataLoader, **options) -> TrainResult:
    return fill(model, options["value"])


@pytest.mark.parametrize(
    ("trainer", "config"),
    [
        (federate.trainer.pytorch(Site().plain), {}),
        (Site().marked, {}),
        (federate.trainer.pytorch(Site()), {}),
        (federate.trainer.pytorch(coroutine), {}),
        (federate.trainer.pytorch(positional), {}),
        (federate.trainer.pytorch(functools.partial(distil, Net(1, 1))), {"value": 3.0}),
        (federate.trainer.pytorch(functools.partial(distil, teacher=Net(1, 1), value=3.0)), {}),
        (functools.partial(open_ended, value=3.0), {}),
        (open_ended, lambda round: {"value": float(round)}),
    ],
)
def test_every_kind_of_callable_trains(trainer, config):
    result = small.federation(trainer, None, model=Net(1, 1), config=config).run()
    assert result.weights["weight"].item() == pytest.approx(3)


def test_data_arrives_in_the_form_that_is_asked_for():
    seen = []

    @federate.trainer.pytorch
    def train(model: Net, fit: Dataset, check: DataLoader | None) -> TrainResult:
        seen.append((type(fit), check and check.batch_size))
        return TrainResult()

    rows = small.rows(6)
    clients = {"a": ClientData(DataLoader(rows), val=rows, batch_size=5), "b": ClientData(rows)}
    small.federation(train, None, model=Net(1, 1), clients=clients, rounds=1).run()
    assert seen == [(TensorDataset, 5), (TensorDataset, None)]


def test_bad_signatures_name_the_fix():
    def no_result(model: Net, data: DataLoader) -> TestResult: ...
    def no_model(model, data: DataLoader) -> TrainResult: ...
    def no_data(model: Net, rows: int) -> TrainResult: ...

    with pytest.raises(errors.InvalidReturnType, match=r"no_result\(\).*-> TrainResult"):
        spec(no_result)
    with pytest.raises(errors.MissingNetParam, match=r"nn\.Module.*model, data"):
        spec(no_model)
    with pytest.raises(errors.MissingDataParam, match=r"DataLoader.*model, rows"):
        spec(no_data)


def test_bad_tasks_name_the_fix():
    @federate.tester.pytorch
    def evaluate(model: nn.Conv1d, data: DataLoader) -> TestResult: ...

    with pytest.raises(errors.MissingTrainerSpec, match=r"@federate\.trainer"):
        FLTask.from_trainer_and_tester(evaluate, open_ended)
    with pytest.raises(errors.MissingTesterSpec, match=r"@federate\.tester"):
        FLTask.from_trainer_and_tester(open_ended, open_ended)
    with pytest.raises(errors.NetTypeMismatch, match=r"Net.*Conv1d"):
        FLTask.from_trainer_and_tester(open_ended, evaluate)
    with pytest.raises(errors.NetTypeMismatch, match="is a Sequential"):
        small.federation(open_ended)


def test_config_is_checked_when_the_federation_is_built():
    @federate.trainer.pytorch
    def train(model: nn.Module, data: DataLoader, context: Context, epochs: int) -> TrainResult: ...

    with pytest.raises(errors.InvalidTask, match=r"'epoch'.*Did you mean 'epochs'"):
        small.federation(train, config={"epoch": 1})
    with pytest.raises(errors.InvalidTask, match="Nothing supplies the parameter 'epochs'"):
        small.federation(train)
    with pytest.raises(errors.InvalidTask, match="the engine passes"):
        small.federation(train, config={"epochs": 1, "data": torch.ones(1)})
