"""The usual local training loop and its tester, as a ready task."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count, islice
from typing import Any, ClassVar, Literal

import torch
from msgspec import Struct, structs
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import RandomSampler

from fedcore.clients import ClientData
from fedcore.context import Context
from fedcore.errors import InvalidInput, InvalidTask, UnsoundMix
from fedcore.metrics import Split
from fedcore.ports.batching import Batching
from fedcore.ports.groups import GroupTrainer
from fedcore.results import TestResult, TrainResult
from fedcore.settings.checks import did_you_mean, make_plain, number, whole_number
from fedcore.settings.run import fill
from fedcore.training.batches import (
    IGNORED,
    Collate,
    as_source,
    batch_size_of,
    batches,
    holds_rows,
    own_batch_size,
    padded,
    parts_of,
    whole_batches,
)
from fedcore.training.dense import DenseClassifier
from fedcore.training.descent import (
    DECAYS,
    LossScaler,
    Optimization,
    fusion,
    optimizer_named,
    stepper,
)
from fedcore.training.groups.block import GroupSettings, SGDGroupTrainer, takes_channels_last
from fedcore.training.groups.rows import Passes
from fedcore.training.groups.stacked import Rates
from fedcore.training.scoring import (
    Criterion,
    Mean,
    SplitScore,
    WeightedLoss,
    check_targets,
    lone_row_allowed,
    score_batch,
)
from fedcore.weights import Weights
from fedcore.weights.modules import layout_of, named_tensors
from fedcore.work.examples import RowCounter, rows_in
from fedcore.work.notices import notice
from fedcore.work.reporting import slow_matmuls

_SGD_RATES = {"lr": 0.1, "momentum": 0.0, "weight_decay": 0.0}
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
CONFIG_KEYS = ("lr", "epochs", "steps", "batch_size", "momentum", "weight_decay", "max_grad_norm")
_NOT_IN_GROUPS = (
    "optimizer",
    "schedule",
    "mixed_precision",
    "class_weights",
    "max_grad_norm",
    "collate",
)


class _WithLoss(Struct, frozen=True):
    """Holds the one setting of `LocalSGD` that may be passed by position."""

    loss: Criterion | None = cross_entropy
    """A function of `(outputs, targets)` that gives the batch's mean loss. Pass None if the model
    takes the whole batch and returns its own loss, as HuggingFace's models do.
    """


class LocalSGD(_WithLoss, frozen=True, kw_only=True):
    """The usual training loop and its tester, as a ready task.

    A federation's `config`, and so a schedule, overrides `lr`, `epochs`, `steps`, `batch_size`,
    `momentum`, `weight_decay` and `max_grad_norm`. Unless you set `fast` or one of its parts, the
    weights have the same bits as those of a plain loop with `torch.optim.SGD`.

    **Data.** A split is a `Dataset`, a `DataLoader`, a list of examples, `(X, y)`, a tuple of
    tensors, or an iterable of batches. A loader keeps its own batch size and order. Tensors are the
    fastest form, because they are sliced rather than indexed row by row. A last batch of one row
    goes through BatchNorm with the running statistics.

    | Batch | The call |
    | --- | --- |
    | `(*inputs, targets)` | `loss(model(*inputs), targets)` |
    | A dict with "labels", "label", "target" or "y" | `loss(model(**the_rest), targets)` |

    **Tests.** The tester reports the `loss`. It adds the `accuracy` if the targets are class
    numbers, with the classes in dimension 1 or last, or if the loss is a binary cross-entropy. For
    a language model that returns its own loss, that is the next token's accuracy.

    No metric depends on `test_batch_size`. To ensure that for `metrics`, or for a loss other than
    the default, a split's outputs are kept until its end. Beyond 1 GiB the value is a mean over
    parts, with a warning.

    ```python
    import torch

    from fedcore.training import LocalSGD

    task = LocalSGD(torch.nn.functional.mse_loss, optimizer="AdamW", lr=1e-3, batch_size=32)
    ```
    """

    pure: ClassVar[bool] = True
    """The task has no side effects, so rounds may overlap."""

    lr: float | None = None
    """The learning rate. The default is 0.1, or the `optimizer`'s own."""
    epochs: int = 1
    """How many passes a client makes over its data in a turn."""
    steps: int | None = None
    """If set, a turn takes exactly this many steps, however many epochs they need."""
    batch_size: int = 10
    """The rows of a training batch."""
    momentum: float | None = None
    """As in `torch.optim.SGD`. The default is 0, or the `optimizer`'s own. It starts afresh in each
    round.
    """
    weight_decay: float | None = None
    """As in `torch.optim.SGD`. The default is 0, or the `optimizer`'s own."""
    max_grad_norm: float | None = None
    """If set, each step's gradient is clipped to this norm."""
    shuffle: bool = True
    """Whether each epoch takes the rows in a new order."""
    test_batch_size: int = 256
    """The rows of a test batch."""
    channels_last: bool = False
    """A part of `fast`: train convolutions in the channels-last layout. The model must call
    `reshape` or `flatten` on their outputs, not `view`. It changes the rounding.
    """
    fused: bool = False
    """A part of `fast`: on a CPU and under cross-entropy, the linear layers and ReLUs that end a
    `Sequential` take their step without computing their gradients, unless a setting or a strategy
    needs those. Any layers may come before their `Flatten`. It changes the rounding.
    """
    together: int = 1
    """A part of `fast`: make blocks of this many clients, which train in groups where that pays. It
    changes the rounding.
    """
    metrics: Mapping[str, Criterion] = {}
    """Further test metrics, by name. Each is a function of `(outputs, targets)`, and is called once
    with those of the whole split.
    """
    collate: Collate | None = None
    """A function that makes a batch from a list of examples. The default stacks them, and pads
    ragged ones at the end: inputs with 0, and class numbers with -100, which the loss and the
    accuracy skip.
    """
    optimizer: str | Callable[..., Any] | None = None
    """A class such as `torch.optim.AdamW`, its name, a `functools.partial` of it, or a function of
    the parameters. The default is SGD. Its state starts afresh in each round.
    """
    schedule: str | Callable[..., Any] | None = None
    """"cosine" or "linear" lowers the rate from round to round, towards 0 at the end of the run. A
    function from the optimizer to a torch scheduler makes one that follows each step, and starts
    afresh in each round.
    """
    mixed_precision: Literal["bf16", "fp16"] | None = None
    """Train under `torch.autocast` in this type. The weights and the tests keep their precision.
    With fp16 the loss is scaled, and a step that overflows is repeated rather than skipped.
    """
    class_weights: Any = None
    """Weights for the classes in the training loss, which must be a cross-entropy: a list, a dict
    by class, or "balanced", which weighs by each client's own counts.
    """
    drop_last: bool = False
    """Leave out each epoch's short last batch, a `DataLoader`'s too. The client weighs as much as
    the rows that remain.
    """
    fast: bool = False
    """In a simulation, run the model's `forward` once for a whole group of clients, under `vmap`.

    Each client takes the steps that it would take alone, with the same batches and dropout masks,
    and clients may differ in size. Momentum, weight decay, FedProx, compression and privacy work as
    usual. Only the rounding changes: the weights are the same on any number of workers and after a
    crash, but they are not those of `fast=False` or of real sites.

    Estimates from shapes and row counts, never timings, decide who trains together. A group is
    formed only if it should save 15%, and it is split until it takes under 256 MiB. `MethodChosen`
    events give each choice with its reason, except under differential privacy, where they would
    reveal the clients' row counts. Clients train one by one, with `fused` steps and in
    `channels_last` if the model allows it, when:

    - the data is not tensors: `(X, y)`, a `TensorDataset`, a `Subset` of one, or a `DataLoader`
      over one with no sampler, generator or `collate_fn` of its own;
    - the task has `optimizer`, `schedule`, `mixed_precision`, `class_weights`, `max_grad_norm` or
      `collate`;
    - the run has `client_timeout`, or a stage that acts on training, such as SCAFFOLD, FedBN or
      `ExampleDP`;
    - the model has two-dimensional convolutions on a CPU, is not all float32 or all float64,
      branches on its tensors' values, changes its own attributes, has hooks on gradients, or draws
      from Python's or NumPy's generator.

    To find that out, each worker calls its copy of the model on a few made-up rows, and compares a
    trial group's step with the plain one.

    Each update is checked before it is summed, and if one is bad, the group trains again without
    that client. A worker that dies in a group costs no update. If it dies there again, the block
    trains one by one, so that a client that is to blame is found. If none is, that block's rounding
    differs from a replay's.
    """

    def __post_init__(self) -> None:
        make_plain(self)
        if self.loss is not None and (isinstance(self.loss, type) or not callable(self.loss)):
            raise InvalidInput(
                "loss must be a function of (outputs, targets), such as "
                f"torch.nn.CrossEntropyLoss(), not {self.loss!r}."
            )
        if self.optimizer is None:
            for name, value in (_SGD_RATES | self.rates).items():
                structs.force_setattr(self, name, value)
        elif isinstance(self.optimizer, str):
            structs.force_setattr(self, "optimizer", optimizer_named(self.optimizer))
        elif not callable(self.optimizer):
            raise InvalidInput(
                "Each turn builds its own optimizer, so pass a class, as in "
                f"optimizer=torch.optim.AdamW, not a {type(self.optimizer).__name__} object."
            )
        for name, value in self.rates.items():
            number(name, value, at_least=0, below=1 if name == "momentum" else None)
        if not (callable(self.schedule) or self.schedule in (None, *DECAYS)):
            raise InvalidInput(
                'schedule must be "cosine", "linear" or a function from the optimizer to a torch '
                f"scheduler, not {self.schedule!r}."
            )
        if self.mixed_precision not in (None, *_PRECISIONS):
            raise InvalidInput(
                f'mixed_precision must be "bf16" or "fp16", not {self.mixed_precision!r}.'
            )
        if hasattr(self.class_weights, "tolist"):
            structs.force_setattr(self, "class_weights", self.class_weights.tolist())
        if self.class_weights == "balanced":
            WeightedLoss(self.loss, {})
        elif isinstance(self.class_weights, list | tuple | Mapping):
            WeightedLoss(self.loss, self.class_weights)
        elif self.class_weights is not None:
            raise InvalidInput(
                f'class_weights must be a list, a dict or "balanced", not {self.class_weights!r}.'
            )
        if not isinstance(self.metrics, Mapping) or not all(map(callable, self.metrics.values())):
            raise InvalidInput(
                "metrics must map names to functions of (outputs, targets), "
                f"not {self.metrics!r:.100}."
            )
        for name in ("epochs", "batch_size", "test_batch_size", "together"):
            whole_number(name, getattr(self, name), at_least=1)
        if self.steps is not None:
            whole_number("steps", self.steps, at_least=1)
        if self.max_grad_norm is not None:
            number("max_grad_norm", self.max_grad_norm, above=0)

    @property
    def framework(self) -> str:
        """Always "pytorch"."""
        return "pytorch"

    @property
    def tests(self) -> bool:
        """Always true, since the tester is built in."""
        return True

    @property
    def rates(self) -> dict[str, float]:
        """Those of `lr`, `momentum` and `weight_decay` that are set, by name. Plain SGD has all
        three.
        """
        return {name: value for name in _SGD_RATES if (value := getattr(self, name)) is not None}

    @property
    def is_plain(self) -> bool:
        """Whether it is SGD at one rate, in full precision, on all rows with equal weights."""
        more = (self.optimizer, self.schedule, self.mixed_precision, self.class_weights)
        return not self.drop_last and all(each is None for each in more)

    @property
    def uses_optimizers(self) -> bool:
        """Whether a turn builds a `torch.optim` optimizer. Plain SGD steps without one."""
        return self.optimizer is not None or self.schedule is not None

    @property
    def grouping(self) -> GroupTrainer | None:
        """The trainer of groups, if `fast` or `together` asks for one."""
        ours = type(self).train_together is LocalSGD.train_together
        wanted = self.fast or self.together > 1
        return SGDGroupTrainer(self._group_settings) if ours and wanted else None

    def check(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        """Raise `InvalidInput` unless `config` holds only settings that it may override, with valid
        values.
        """
        for key in config:
            if key not in CONFIG_KEYS:
                fix = did_you_mean(key, CONFIG_KEYS) or f" Use {', '.join(CONFIG_KEYS)}."
                raise InvalidTask(f"LocalSGD has no setting {key!r} for config to change.{fix}")
        self._configured(config)._optimization([p for p in model.parameters() if p.requires_grad])

    def unused_settings(
        self, data: Sequence[ClientData], config: Mapping[str, Any], *, tested: bool
    ) -> Iterator[tuple[str, str]]:
        """Yield each setting that another one or the data leaves without effect, and the reason."""
        task, usual = self._configured(config), LocalSGD()
        if task.steps is not None and task.epochs != usual.epochs:
            yield "epochs", "steps sets the length of a turn. Remove steps"
        if task.metrics and not tested:
            yield "metrics", "nothing is tested. Pass test_data="
        training = [each.train for each in data if each.train is not None]
        if not training or any(map(holds_rows, training)):
            return
        why = "the clients' data comes in batches already. Give them data sets"
        other_sizes = set(map(own_batch_size, training)) - {0, task.batch_size}
        if task.batch_size != usual.batch_size and other_sizes:
            yield "batch_size", why
        samplers = (getattr(each, "sampler", None) for each in training)
        if not task.shuffle and any(isinstance(each, RandomSampler) for each in samplers):
            yield "shuffle", why
        tests = (split for each in data for split in (each.val, each.test))
        if task.collate is not None and not any(map(holds_rows, tests)):
            yield "collate", why

    def batching(self, config: Mapping[str, Any]) -> Batching:
        """Say how a turn takes its batches, for example-level privacy, which draws them itself."""
        task = self._configured(config)
        unfit = {
            'class_weights="balanced"': task.class_weights == "balanced",
            'mixed_precision="fp16"': task.mixed_precision == "fp16",
            "drop_last=True": task.drop_last,
        }
        if setting := next((name for name, given in unfit.items() if given), None):
            raise UnsoundMix(
                f"ExampleDP cannot be combined with {setting}, which makes a row's gradient "
                "depend on the other rows. Leave it out."
            )
        collate = task.collate or padded
        return Batching(
            batch_size=task.batch_size, epochs=task.epochs, steps=task.steps, collate=collate
        )

    def train(
        self, model: nn.Module, data: ClientData, config: Mapping[str, Any], context: Context
    ) -> TrainResult:
        """Train the model on one client's data, and return the mean loss of its steps."""
        task = self._configured(config)
        model.train()
        if task.channels_last or (
            task.fast and takes_channels_last(model, data.train, task._group_settings({}))
        ):
            for weight in model.parameters():
                if weight.ndim == 4:  # The activations follow the weights' layout.
                    weight.data = weight.data.to(memory_format=torch.channels_last)
        parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        source = as_source(data.train, model)
        task = task._with_class_weights(source)
        fused = task.fused or task.fast
        fusing = fused and task.is_plain and task.max_grad_norm is None
        fuse = fusion(**task.rates) if fusing else None
        dense = DenseClassifier.of(model, task.loss, fusion=fuse, any_front=fused)
        precision: Callable[[], Any] = nullcontext
        if task.mixed_precision is not None:
            dtype = _PRECISIONS[task.mixed_precision]
            dense, precision = None, partial(torch.autocast, context.device.type, dtype)
            if context.device.type == "cpu":
                slow_matmuls(dtype)
        propagate = (
            LossScaler(parameters).backward if task.mixed_precision == "fp16" else Tensor.backward
        )
        mean = Mean()

        def backward(batch: Any) -> Tensor:
            for parameter in parameters:
                parameter.grad = None
            if dense is not None and dense.takes(batch):
                loss, rows = dense.backward(*batch), batch[1].shape[0]
            else:
                lone = rows_in(batch) == 1
                with lone_row_allowed(model) if lone else nullcontext(), precision():
                    scored = score_batch(task.loss, model, batch)
                if not mean.weight:
                    check_targets(task.loss, scored.targets)
                propagate(scored.loss)
                loss, rows = scored.loss.detach(), scored.rows
            mean.add(loss, rows)
            if task.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(parameters, task.max_grad_norm)
            return loss

        counter = RowCounter(source, batches=not hasattr(source, "__getitem__"))
        stream = islice(task._epochs(counter.data, context.device), task.steps)
        if (optimization := task._optimization(parameters)) is None:
            step = stepper(parameters, **task.rates)
            for batch in stream:
                backward(batch)
                step()
        else:
            optimization.begin(context)
            for batch in stream:
                optimization.step(partial(backward, batch))
        examples = counter.rows()
        if task.drop_last and examples:
            examples -= examples % batch_size_of(source, task.batch_size)
            if not examples:
                notice("no-rows", "A client has less than one batch, and drop_last=True drops it.")
        return TrainResult(loss=mean.value, examples=examples)

    def train_together(
        self,
        model: nn.Module,
        clients: Sequence[ClientData],
        seeds: Sequence[int],
        config: Mapping[str, Any],
    ) -> Sequence[tuple[TrainResult, Weights] | None]:
        """Train several clients in groups. Return each one's result and trained tensors, or None
        for one that has to train alone.
        """
        live = dict(named_tensors(model))
        start = {name: live[name].detach().clone() for name in layout_of(model).tensors}
        found: list[tuple[TrainResult, Weights] | None] = [None] * len(clients)
        trainer = SGDGroupTrainer(self._group_settings)
        for part in trainer.train_block(model, start, clients, seeds, config, 0.0):
            for member, place in enumerate(part.places):
                if part.group is not None:
                    trained = {name: torch.empty_like(tensor) for name, tensor in start.items()}
                    part.group.trained(member, trained)
                    found[place] = part.group.results[member], trained
        return found

    @torch.no_grad()
    def test(
        self,
        model: nn.Module,
        data: ClientData,
        split: Split,
        config: Mapping[str, Any],
        context: Context,
    ) -> TestResult:
        """Return the model's metrics on one split of a client's data."""
        model.eval()
        score, source = SplitScore(self.loss, self.metrics), as_source(getattr(data, split), model)
        for batch in batches(
            source, self.test_batch_size, shuffle=False, device=context.device, collate=self.collate
        ):
            score.add(score_batch(self.loss, model, batch))
        return score.result()

    def _configured(self, config: Mapping[str, Any]) -> "LocalSGD":
        if not config:
            return self
        # A schedule computes in floats, so it gives 2.0 epochs.
        whole = {
            key: round(value)
            for key, value in config.items()
            if key in ("epochs", "steps", "batch_size") and isinstance(value, float)
        }
        return type(self)(**{**structs.asdict(self), **config, **whole})

    def _group_settings(self, config: Mapping[str, Any]) -> GroupSettings:
        task = self._configured(config)
        obstacles = [f"{name} is set" for name in _NOT_IN_GROUPS if getattr(task, name) is not None]
        if type(task).train is not LocalSGD.train:
            obstacles.append(f"{type(task).__name__} has a train() of its own")
        return GroupSettings(
            loss=task.loss,
            passes=fill(Passes, structs.asdict(task)),
            rates=Rates(**_SGD_RATES | task.rates),
            obstacle=" and ".join(obstacles),
        )

    def _epochs(self, data: Any, device: torch.device) -> Iterator[Any]:
        for _ in range(self.epochs) if self.steps is None else count():
            epoch = batches(
                data, self.batch_size, shuffle=self.shuffle, device=device, collate=self.collate
            )
            if self.drop_last:
                epoch = whole_batches(data, self.batch_size, epoch)
            if (first := next(epoch, None)) is None:
                return
            yield first
            yield from epoch

    def _optimization(self, parameters: list[Tensor]) -> Optimization | None:
        """None if plain steps will do."""
        if not self.uses_optimizers:
            return None
        build = self.optimizer if callable(self.optimizer) else torch.optim.SGD
        return Optimization(parameters, build, self.rates, self.schedule)

    def _with_class_weights(self, data: Any) -> "LocalSGD":
        """The task whose loss has them."""
        if (weights := self.class_weights) is None:
            return self
        if weights == "balanced":  # The loss divides by its weights' sum, so their scale is free.
            counts: Counter[int] = Counter()
            cpu, size = torch.device("cpu"), self.test_batch_size
            for batch in batches(data, size, shuffle=False, device=cpu, collate=self.collate):
                counts.update(parts_of(batch, own_loss=False)[2].flatten().tolist())
            counts.pop(getattr(self.loss, "ignore_index", IGNORED), None)
            weights = {label: 1 / rows for label, rows in counts.items()}
        return structs.replace(self, loss=WeightedLoss(self.loss, weights), class_weights=None)
