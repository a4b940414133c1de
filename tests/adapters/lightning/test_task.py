"""Lightning modules against FedAvg written out with Lightning alone."""

import copy
import logging
import os
import signal
import warnings

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, random_split

from fedcore import ClientData, Context, Federation, errors, executors, strategies
from fedcore_adapters.lightning import LightningTask
from tests import small

SIZES = (10, 7)


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.05, hidden=6, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            layers = nn.Linear(4, hidden, False), nn.BatchNorm1d(hidden), nn.Dropout(dropout)
            self.net = nn.Sequential(*layers, nn.Linear(hidden, 2))
        self.seen = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.accuracy = self.seen.clone()

    def training_step(self, batch, index):
        x, y = batch
        loss = nn.functional.cross_entropy(scores := self.net(x.to(self.dtype)), y)
        self.seen(scores, y)
        self.log_dict({"train_loss": loss, "train_acc": self.seen}, on_step=False, on_epoch=True)
        self.logger and self.logger.experiment.add_histogram("scores", scores)
        return loss

    def validation_step(self, batch, index):
        x, y = batch
        self.accuracy.update(scores := self.net(x), y)
        self.log_dict({"val_loss": nn.functional.cross_entropy(scores, y), "acc": self.accuracy})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)


class Scheduled(Classifier):
    def training_step(self, batch, index):
        return super().training_step(batch, index) / (1 + self.current_epoch + self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [schedulers.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


class TwoOptimizers(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[n].parameters(), 0.1, momentum=0.5) for n in (0, 3)]


def loader(size):
    return DataLoader(small.rows(size, size), batch_size=4)


def alone(action, *given, **arguments):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            accelerator="cpu", enable_model_summary=False, **quiet, **arguments
        )
        getattr(trainer, action)(*given)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def by_hand(model, **arguments):
    model = copy.deepcopy(model)
    for _ in range(2):
        states = []
        for size in SIZES:
            alone("fit", local := copy.deepcopy(model), loader(size), **arguments)
            states.append(local.state_dict())
        for name, tensor in model.state_dict().items():
            mean = sum(state[name] * n for state, n in zip(states, SIZES, strict=True)) / sum(SIZES)
            tensor.copy_(mean if tensor.is_floating_point() else max(s[name] for s in states))
    return model.state_dict()


def federation(task=None, model=None, **settings):
    usual = {"clients": [loader(size) for size in SIZES], "rounds": 2, "strict": True}
    usual |= {"task": task or LightningTask(), "model": model or Classifier()}
    return Federation(**usual | {"executor": executors.InProcess()} | settings)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Classifier, {"max_epochs": 1}),
        (Classifier, {"max_steps": 4, "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}),
        (TwoOptimizers, {"max_epochs": 2}),
    ],
)
def test_a_module_gives_fedavg_by_hand(kind, arguments):
    model = kind().double()  # BatchNorm over two rows magnifies the rounding of a mean.
    result = federation(LightningTask(**arguments), model).run()
    torch.testing.assert_close(result.weights, by_hand(model, **arguments), atol=1e-10, rtol=0)
    assert type(result.model) is kind


def test_the_metrics_are_those_that_it_logs():
    clients = [ClientData(loader(10), val=loader(7))]
    result = federation(clients=clients, rounds=1, test_data=small.rows(50)).run()
    trained = alone("fit", model := Classifier(), loader(10), loader(7), max_epochs=1)
    assert result.metrics["train"] == pytest.approx(trained | {"loss": trained["train_loss"]})
    for split, rows in (("val", loader(7)), ("test", DataLoader(small.rows(50), 32))):
        logged = alone("validate", model, rows)
        assert result.metrics[split] == pytest.approx(logged | {"loss": logged["val_loss"]})


@pytest.mark.parametrize("keep_state", [False, True])
def test_a_resumed_run_has_the_same_bytes(keep_state, tmp_path):
    settings = {"clients": [small.rows(10), small.rows(7)], "model": Classifier(dropout=0.3)}
    task = LightningTask(keep_state=keep_state, callbacks=LearningRateMonitor())
    federation(task, rounds=1, run_dir=tmp_path, **settings).run()
    resumed = federation(task, run_dir=tmp_path, **settings).run()
    assert resumed.weights_sha256 == federation(task, **settings).run().weights_sha256
    longer = LightningTask(keep_state=keep_state, max_epochs=2)
    with pytest.raises(errors.WarningAsError, match="Trainer"):
        federation(longer, rounds=3, run_dir=tmp_path, **settings).run()


@pytest.mark.parametrize("kind", [Scheduled, TwoOptimizers])
def test_with_its_state_kept_one_client_is_one_long_fit(kind):
    task = LightningTask(keep_state=True, max_epochs=2)
    result = federation(task, kind(), clients=[loader(10)], rounds=3).run()
    alone("fit", model := kind(), loader(10), max_epochs=6)
    torch.testing.assert_close(result.weights, model.state_dict())


def test_a_scheduler_that_never_acts_is_reported():
    result = federation(model=Scheduled(), clients=[loader(7)], strict=False).run()
    assert small.codes(result) == ["schedule-restarts"]


def test_config_sets_hyperparameters_and_the_trainers_arguments():
    result = federation(config={"lr": 0.02, "max_epochs": 2}, clients=[loader(10)], rounds=1).run()
    alone("fit", model := Classifier(lr=0.02), loader(10), max_epochs=2)
    torch.testing.assert_close(result.weights, model.state_dict())
    stopping = {"config": lambda round: {"lr": 0.1 * (round == 1)}, "clients": [loader(10)]}
    first, second = (
        federation(LightningTask(keep_state=True), rounds=n, **stopping).run() for n in (1, 2)
    )
    assert torch.equal(first.weights["net.0.weight"], second.weights["net.0.weight"])


class Hospital(lightning.LightningDataModule):
    def setup(self, stage):
        if stage == "fit":
            self.fitted, self.held = random_split(small.rows(20), [14, 6])
        if stage == "test":
            self.tested = small.rows(9)

    def train_dataloader(self):
        SPLITS.append(sorted(self.fitted.indices))
        return DataLoader(self.fitted, 4)

    def val_dataloader(self):
        return DataLoader(self.held, 4)

    def test_dataloader(self):
        return DataLoader(self.tested, 4)


SPLITS = []


class Stream(IterableDataset):
    def __iter__(self):
        return iter(small.rows(11))


def test_data_modules_and_streams_weigh_their_rows():
    given = Hospital()
    clients = {"module": given, "stream": Stream(), "set": ClientData(small.rows(12), batch_size=4)}
    clients |= {"pair": small.rows(5).tensors, "batches": list(loader(7))}
    table = federation(LightningTask(limit_train_batches=2), clients=clients).run().store.table()
    rows = zip(table["client"], table["split"], table["weight"], strict=True)
    assert {row for row in rows if row[0]} == {
        *(("module", "train", 14), ("module", "val", 6), ("module", "test", 9)),
        *(("stream", "train", 11), ("set", "train", 12)),
        *(("pair", "train", 5), ("batches", "train", 7)),
    }
    assert [SPLITS[0]] * 2 == SPLITS
    assert not hasattr(given, "fitted")


def test_each_turn_has_its_own_callbacks_and_strategies_see_its_steps():
    stop = EarlyStopping("train_loss", patience=1, min_delta=9)
    result = federation(LightningTask(max_epochs=5, callbacks=[stop])).run()
    assert result.weights_sha256 == federation(LightningTask(max_epochs=2)).run().weights_sha256
    pulled = federation(strategy=strategies.FedProx(1.0), clients=[loader(24)], rounds=1).run()

    class Proximal(Classifier):
        def training_step(self, batch, index):
            pairs = zip(self.parameters(), start.parameters(), strict=True)
            drift = sum((own - first.detach()).square().sum() for own, first in pairs)
            return super().training_step(batch, index) + drift / 2

    start = Classifier()
    alone("fit", model := Proximal(), loader(24), max_epochs=1)
    torch.testing.assert_close(pulled.weights, model.state_dict())


def test_a_turn_leaves_no_trace_even_on_a_main_thread(tmp_path, monkeypatch, capfd):
    def process():
        return (
            dict(os.environ),
            [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)],
            torch.are_deterministic_algorithms_enabled(),
            [*warnings.filters],
            [*logging.getLogger("lightning.pytorch.utilities.rank_zero").filters],
        )

    class Watching(Classifier):
        def on_train_start(self):
            during.append(process()[1])

    monkeypatch.chdir(tmp_path)
    for name in ("SLURM_NTASKS", "WORLD_SIZE"):
        monkeypatch.setenv(name, "4")
    heard, during, published = [], [], []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda _, record: heard.append(record))
    model, data = Watching(), ClientData(loader(10), val=loader(7))
    task = LightningTask(deterministic=True).bind(model, None, 0).task
    facts = {"client": 0, "round": 1, "rounds": 1, "seed": 0, "device": torch.device("cpu")}
    context = Context(**facts, log=lambda name, value: published.append(name))
    with warnings.catch_warnings(action="error"):
        before = process()
        task.train(model, data, {}, context)
        task.test(model, data, "val", {}, context)
        assert process() == before
    assert during == [before[1]]
    assert (heard, [*tmp_path.iterdir()], capfd.readouterr()) == ([], [], ("", ""))
    assert "train_loss" in published


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": nn.Linear(1, 1)}, "the model is a Linear"),
        ({"model": lightning.LightningModule()}, r"has no \w+\(\)"),
        ({"task": LightningTask(max_epoch=1)}, "Did you mean 'max_epochs'"),
        ({"task": LightningTask(max_epochs=-1)}, "has no length"),
        ({"task": LightningTask(keep_state=True, max_epochs=-1, callbacks=[])}, "has no length"),
        ({"task": LightningTask(devices=2)}, "one device"),
        ({"task": LightningTask(precision=64)}, r"model.to\(torch.float64\)"),
        ({"task": LightningTask(logger=True)}, "subscribers="),
        ({"task": LightningTask(callbacks=[ModelCheckpoint()])}, "checkpointing="),
        ({"task": LightningTask(keep_state=True, max_steps=3)}, "cannot take max_steps"),
        ({"config": {"learning_rate": 1}}, "neither an argument"),
        ({"config": {"hidden": 3}}, "no method of Classifier names it"),
    ],
)
def test_a_mistake_is_named_before_the_run(settings, words):
    with pytest.raises(errors.InvalidInput, match=words):
        federation(**settings)
