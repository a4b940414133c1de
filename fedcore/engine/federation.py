"""`Federation`: the settings of a run, and the ways to start, test, fork and replay it."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from msgspec import structs

from fedcore.clients import ClientData, ClientId
from fedcore.engine import arguments, blocking, evaluation, replay
from fedcore.engine.building import run_config_of
from fedcore.engine.forking import Fork
from fedcore.engine.replay import Replay
from fedcore.engine.result import RunResult
from fedcore.engine.run import Run, started
from fedcore.engine.run_config import RunConfig
from fedcore.engine.warning_channel import WarningChannel
from fedcore.errors import FedcoreWarning, InvalidInput
from fedcore.metrics import Merge, Metrics
from fedcore.ports.executor import Executor
from fedcore.ports.jobs import Notice
from fedcore.ports.model import BindsModel, as_given
from fedcore.ports.plan import Mechanism, StrategyLike
from fedcore.ports.platform import Mirror, Platform
from fedcore.ports.policy import Checkpointing, Sampler, Schedule, Stopping
from fedcore.ports.stage import Stage
from fedcore.ports.task import Task
from fedcore.settings import checks
from fedcore.settings.run import RunSettings


@dataclass(eq=False, repr=False)
class Federation(RunSettings):
    """A model that several clients train together, and all the settings of that training.

    In each round, a cohort of clients trains copies of the model on their own data, and a strategy
    merges their updates. Building a federation checks its settings, and neither starts nor changes
    anything. It can be run any number of times: from the beginning without a `run_dir`, and from
    its last completed round with one. A setting that the others leave without effect causes the
    warning "setting-unused" before the first round.

    ```python
    from fedcore import Federation, data, executors, training

    digits = data.load(clients=3)
    result = Federation(
        task=training.LocalSGD(lr=0.1),
        model=lambda: training.linear(digits.input_shape, digits.outputs),
        clients=digits.clients,
        rounds=2,
        test_data=digits.test,
        executor=executors.InProcess(),
    ).run()
    print(result.metrics["test"]["accuracy"])
    ```

    Raises:
        InvalidInput: A setting is wrong, or does not fit the others. The message names the fix.
    """

    task: Task | BindsModel | Callable[..., Any]
    """How a client trains and tests: an [`FLTask`][fedcore.FLTask] of your functions, a trainer
    alone, [`LocalSGD`][fedcore.training.LocalSGD],
    [`LightningTask`][fedcore_adapters.lightning.LightningTask] or
    [`SklearnTask`][fedcore_adapters.sklearn.SklearnTask].
    """
    model: Any
    """The starting model: a `torch.nn.Module`, arrays in dicts and lists, or an estimator.

    It is never changed. It may also be a class, or a function without arguments, that builds the
    model. That is called once, with Python's, NumPy's and torch's generators set to `seed`, and
    your own generators are put back afterwards. A site's `join` builds with the seed 0.

    Tensors are matched by name. `torch.compile`, DDP and `DataParallel` do not change the names,
    and the last two are taken off before training. A model that holds TorchScript is refused, and
    so is one whose layers are offloaded or not yet initialized.

    | Tensor | How it is federated |
    | --- | --- |
    | Parameter | Averaged by examples. The server's optimizer and rate apply |
    | Float buffer, such as BatchNorm's statistics | Averaged by examples |
    | Integer or bool buffer | The elementwise maximum over the accepted clients |
    | bf16, fp16 | Summed in float32, and rounded back once |
    | Tied | Travels once, under its first name, and stays tied |
    | Frozen parameter | Is not sent or checkpointed, unless `also_federate` names it |
    | Buffer of a PEFT base, other than a norm's statistics | The same |
    | Non-persistent buffer | Is not sent |
    | Dynamic state | Travels whole. Floats are averaged, and integers take their maximum |

    Dynamic state is a module's extra state, or a buffer that starts infinite, is added by the
    trainer or changes its shape. Its shapes, and any values that are not numbers, must be the same
    at all clients. No stage sees it, so under privacy, a robust rule or local layers it stays
    behind, with a warning.
    """
    clients: Mapping[Any, Any] | Iterable[Any]
    """Each client's data, by name. Names are all strings or all integers, in any order.

    A client's data is what it trains on, such as a loader, a data set or `(X, y)`. For more splits,
    use [`ClientData`][fedcore.ClientData] or a dict with the keys "train", "val" and "test". A
    client with no training data is tested, and never drawn for a cohort.

    A list of data names its clients 0, 1, 2 and so on, and a list of `(name, data)` pairs is read
    as a dict. Any `Mapping` that is not a `dict`, such as [`LazyClients`][fedcore.LazyClients], is
    read in the workers as each client is needed, so it may have millions of entries. For real
    sites, pass a list of their names.
    """
    rounds: int | None
    """The number of the last round. With None, the run goes on until a stopping rule or the host
    ends it.
    """
    _: KW_ONLY
    strategy: StrategyLike | Stage | None = None
    """How updates are made and merged: one of [`fedcore.strategies`][fedcore.strategies], or a
    stage. The default is `FedAvg()`.
    """
    sampler: Sampler | None = None
    """Chooses each round's cohort: one of [`fedcore.samplers`][fedcore.samplers]. The default draws
    uniformly.
    """
    config: Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None = None
    """Further arguments for the trainer and the tester, by name, or a function from the round's
    number to such a dict. A key that the task does not take is an error.
    """
    schedules: Schedule | Sequence[Schedule] | None = None
    """Rules from [`fedcore.schedules`][fedcore.schedules] that change a setting, such as the
    learning rate, between rounds.
    """
    stopping: Stopping | Sequence[Stopping] | None = None
    """Rules from [`fedcore.stopping`][fedcore.stopping] that end the run early."""
    test_data: Any = None
    """Data for the central test, in any form that the tester takes.

    Its metrics are those of the split "test". If clients report a "test" metric of the same name,
    their merged value is called `clients/NAME`.
    """
    test_clients: Iterable[ClientId] | None = None
    """The clients on whose `val` and `test` data the tester runs.

    The default is every client that has such data, or for a lazy mapping those of the round's
    cohort. It needs a tester, and under privacy `client_metrics=True`.
    """
    merge: Mapping[str, str | Merge] | None = None
    """How the clients' values of a metric become one, by the metric's name.

    A rule is "mean", "sum", "min", "max" or a function of `(values, weights)`. The default is the
    mean, weighted by examples. Values that are not finite are left out.
    """
    compression: Stage | Sequence[Stage] | None = None
    """Stages from [`fedcore.compression`][fedcore.compression] that shrink each update, in order.
    """
    privacy: Mechanism | Sequence[Mechanism] | None = None
    """Mechanisms from [`fedcore.privacy`][fedcore.privacy]: differential privacy and secure
    aggregation.
    """
    executor: Executor | None = None
    """Where clients train: one of [`fedcore.executors`][fedcore.executors], a cluster's executor,
    or the coordinator of real sites.

    The default is `Processes()`, or `InProcess()` for a single GPU and on Windows. Where the
    platform has several ranks it is `DistributedExecutor`, and any other executor runs a whole
    federation on each rank.
    """
    device: str | torch.device | None = None
    """The device that clients train on. The default is the model's.

    | Value | Clients train |
    | --- | --- |
    | "cuda" | In one worker process for each visible card, or in this process if there is one |
    | "cuda:1" | On that card, in this process |
    | "cuda", with Ray | On each actor's card. The driver needs none |
    | "cuda", under torchrun or Slurm | On the card of the rank's place on its node |
    | "mps" | On a Mac's GPU. What needs float64, such as a clipped norm, is computed on the CPU |

    The server's weights, and all that is stored, are on the CPU. During a turn the client's card is
    the current one, so a plain `.cuda()` goes there. The host's current card and generators are
    left as they were. A GPU draws its own random numbers, so dropout and `Quantize` give other
    results than on a CPU. None of this has run on a real GPU.

    | The model is | The cards hold |
    | --- | --- |
    | On the CPU | One copy for each worker, which is the least |
    | On a card | Your copy, and one for each worker |
    | On several cards, as `device_map` leaves it | Your copy and one worker's, on the same cards |

    For a model on several cards, updates are computed on the first parameter's card unless you name
    another. With one visible card and `InProcess`, your model, the worker and `result.model` share
    frozen parameters until one writes to them or takes their `data_ptr()`, as `torch.save` does.
    That needs a torch with `Tensor.const_data_ptr`, and does not cover quantized parameters.
    """
    checkpointing: Checkpointing | Sequence[Checkpointing] | None = None
    """Which rounds' weights to keep: a strategy from
    [`fedcore.checkpointing`][fedcore.checkpointing], or a list that keeps what any of them keeps.

    The default keeps the last round, and never deletes a checkpoint that an earlier start's
    strategy saved. Resuming does not depend on checkpoints.
    """
    snapshots: Checkpointing | Sequence[Checkpointing] | None = None
    """A checkpointing strategy that says which rounds' whole states to keep: the weights, the
    server's state and every client's. A fork at such a round needs no replay. It needs `run_dir`.
    """
    subscribers: Sequence[Callable[[Any], Any]] | None = None
    """Functions that are called with each of the run's [events][fedcore.events]."""
    platform: Platform | None = None
    """The machine or cluster that the run is on. The default is
    [`get_platform()`][fedcore.get_platform].
    """
    run_dir: str | os.PathLike[str] | None = None
    """The run folder: new, empty, or holding this federation's run, which then resumes. Without
    one, the run is kept in memory.
    """
    storage: Mirror | str | None = None
    """A URL or a [`RemoteStorage`][fedcore_adapters.storage.RemoteStorage] that keeps a second copy
    of `run_dir`.
    """
    assets: Mapping[str, bytes] | None = None
    """Small files, from name to bytes, to keep with a new run. `store.assets()` gives them back."""

    def __post_init__(self) -> None:
        self._run_config = run_config_of(self)

    def start(self, *, paused: bool = False) -> AbstractAsyncContextManager[Run]:
        """Run in the background of an `async with` block, under asyncio or trio.

        The block gets a [`Run`][fedcore.Run], with which to watch and steer. Leaving it early, an
        exception in it, cancellation and Ctrl-C all stop the run so that it can be resumed. Once
        the block is left, the workers are gone and the folder is unlocked. A failure that
        `run.result()` has not raised is raised there.

        Args:
            paused: Wait before the first round, so that commands can affect it.
        """
        return started(structs.replace(self._trainable(), embedded=True, paused=paused))

    def run(self) -> RunResult:
        """Run to the end, and return the result.

        It works in any thread, even one with an event loop, as in a notebook. After an interrupt,
        call it again: with a `run_dir` it goes on from the last completed round.
        """
        try:
            return blocking.run(self._trainable())
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(
                "The run is stopped, and nothing is kept. With run_dir=, run() would resume it."
                if self.run_dir is None
                else f"The completed rounds are in {self.run_dir}. Call run() again to go on."
            )
            raise

    def evaluate(self, weights: evaluation.Tested = None) -> Metrics:
        """Run the tester on `test_data` and on the clients, without training or writing anything.

        Clients use their own local layers, from the result or the run folder, unless the weights
        have trained ones. Weights that an earlier round in `run_dir` ended with are tested with
        that round's `config` and local layers. Of a lazy mapping, every client is tested unless
        `test_clients` names some.

        Args:
            weights: A `state_dict`, a model or a result. The default is the newest weights in
                `run_dir`, or else the model's own. After a run without a `run_dir`, pass one.

        Returns:
            The metrics, as `metrics[split][name]`.

        Raises:
            InvalidInput: There is nothing to test, or that round's local layers are gone. They are
                kept for the last two rounds and for `snapshots`.
        """
        return evaluation.evaluate(self._run_config, self._tested(weights))

    def cross_evaluate(
        self, weights: evaluation.Tested = None
    ) -> dict[ClientId, dict[ClientId, Metrics]]:
        """Test every client's own model on every client's data.

        Without local layers all clients have the same model, so all rows are alike.

        Args:
            weights: As for `evaluate`.

        Returns:
            The metrics, as `matrix[owner of the model][owner of the data][split][name]`.
        """
        return evaluation.cross_evaluate(self._run_config, self._tested(weights))

    def fork(
        self,
        at: int,
        *,
        run_dir: str | os.PathLike[str] | None = None,
        without: Iterable[ClientId] = (),
        server_lr: float | None = None,
        **settings: Any,
    ) -> "Federation":
        """Return a federation whose run begins after round `at` of the run in `run_dir`.

        The parent is only read. The fork's log has the parent's rounds up to `at`, and once the
        fork has started it needs the parent no more. It inherits no checkpoints, subscribers or
        storage. The parent's steering commands hold in it, later ones too, unless it is given that
        setting, `clients`, or a task with another value for it. If a round that has to be replayed
        differs from the log, starting the fork raises `RunMismatch`.

        Args:
            at: The last round to take over. 0 is the parent's start.
            run_dir: The fork's own folder. Without one it runs in memory.
            without: Clients to leave out. They are drawn as before and never answer, so the result
                is that of a run in which they always failed.
            server_lr: Another learning rate for the server.
            **settings: Any other setting. `config` changes only the keys that it has, and `rounds`
                counts from the parent's start. A `model` must have the same tensors, and gives only
                its code and frozen tensors. With another strategy or compression, a stage keeps the
                state of the parent's stage of its class, and any other starts afresh. Of `privacy`,
                only `epsilon` may differ.
        """
        known = [each.name for each in dataclasses.fields(self)]
        for name in settings.keys() - known:
            raise InvalidInput(f"There is no setting {name!r}.{checks.did_you_mean(name, known)}")
        parent, changed = self._run_config, set(settings)
        if server_lr is not None:
            changed.add("server_lr")
        if isinstance(config := settings.get("config"), Mapping):
            changed = changed - {"config"} | {f"config.{key}" for key in config}
            settings["config"] = _updated(self.config or {}, dict(config))
        own: dict[str, Any] = {"run_dir": run_dir, "storage": None, "subscribers": None}
        if run_dir is None:
            own["snapshots"] = None
        if not isinstance(self.clients, Collection):  # An iterator, which is used up by now.
            own["clients"] = parent.setup.clients or parent.roster
        fork = dataclasses.replace(self, **own | settings)
        added = {} if "clients" in settings else dict(parent.added)
        child = structs.replace(fork._run_config, added=added)
        past = Fork(parent, child, at=at, without=without, server_lr=server_lr, changed=changed)
        fork._run_config = structs.replace(child, past=past)
        return fork

    def replay(self) -> Replay:
        """Run the rounds in `run_dir` again, in memory, until one's weights differ from the log's.

        Raises:
            InvalidInput: The run's privacy noise had no `key`, and so cannot be drawn again.
        """
        return replay.replay(self._run_config)

    def __repr__(self) -> str:
        run_config = self._run_config
        facts = {
            "model": type(as_given(run_config.setup.model)).__name__,
            "clients": len(run_config.roster) + len(run_config.test_only),
            "rounds": self.rounds,
            "cohort": self.cohort or "all",
            "strategy": type(run_config.plan.strategy).__name__,
            "run_dir": self.run_dir and repr(str(self.run_dir)),
        }
        return f"Federation({', '.join(f'{key}={value}' for key, value in facts.items())})"

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_run_config" in vars(self) and name in self.__dataclass_fields__
        if built and value is not getattr(self, name):
            message = (
                f"Setting {name} on a federation that is built has no effect. Build another, as "
                f"with dataclasses.replace(federation, {name}=...)."
            )
            warnings.warn(FedcoreWarning(message, "setting-unused"), stacklevel=2)
        super().__setattr__(name, value)

    def _tested(self, weights: evaluation.Tested) -> evaluation.Tested:
        if weights is None and self.run_dir is None and "_has_run" in vars(self):
            message = (
                "This tests the starting weights, since without a run_dir a federation does not "
                "keep what it trained. Pass the result of run(), or else the model itself."
            )
            channel = WarningChannel(strict=self.strict, origin=self._run_config.origin)
            channel.warn(Notice("weights-untrained", message))
            channel.raise_if_strict()
        return weights

    def _trainable(self) -> RunConfig:
        self._has_run = True
        if not self._run_config.roster:
            arguments.check_trainable(min(self._run_config.test_only), ClientData())
        return self._run_config


def _updated(config: Any, changes: dict[str, Any]) -> Any:
    if callable(config):
        return lambda round: {**config(round), **changes}
    return {**config, **changes}
