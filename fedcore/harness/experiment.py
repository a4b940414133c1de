"""An experiment: a federation, and a sweep over it, described in plain values."""

import re
from collections.abc import Mapping
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec import Struct, structs

from fedcore.errors import InvalidInput
from fedcore.harness.arguments import call, located
from fedcore.harness.registry import PartSpec, PartSpecs
from fedcore.harness.toml import check_limits, read_toml
from fedcore.metrics import Direction, Split
from fedcore.settings.checks import make_plain, number, whole_number
from fedcore.settings.run import RunSettings, checked_settings

HIDDEN = "(secret)"
_SECRET = re.compile(r"(^|[._])(key|tokens?|secret|password)$")


class Sweep(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What `fedcore bench` varies and compares: the `[sweep]` table of an experiment file.

    The runs are all combinations of `strategies`, `cases`, `grid` and `seeds`, up to 10,000.
    """

    strategies: list[PartSpecs] = []
    """The strategies to compare. The default is the experiment's own."""
    grid: dict[str, Any] = {}
    """Dotted keys, each with a list of values, as in `{"task.lr": [0.1, 0.01]}`."""
    cases: dict[str, dict[str, Any]] = {}
    """Named sets of changes to the experiment, for settings that go together."""
    seeds: list[int] = []
    """The seeds to repeat each run with. The default is the experiment's own."""
    metric: str | None = None
    """The metric to compare. The default is the accuracy if there is one, or else the loss."""
    direction: Direction | None = None
    """Whether `"highest"` or `"lowest"` is best. Any metric but those two needs it."""
    split: Split = "test"
    """Where the metric is measured: `"train"`, `"val"` or `"test"`."""
    target: float | None = None
    """A value of the metric. The report gives the cost of first reaching it; no run stops there."""

    def __post_init__(self) -> None:
        structs.force_setattr(self, "seeds", _as_list(self.seeds))
        structs.force_setattr(self, "grid", {k: _as_list(v) for k, v in self.grid.items()})
        make_plain(self)
        for seed in self.seeds:
            whole_number("Each seed", seed, at_least=0)
        if len(set(self.seeds)) < len(self.seeds):
            raise InvalidInput(f"seeds is {self.seeds}. List each seed once.")
        if self.target is not None:
            number("target", self.target, at_most=1 if self.metric == "accuracy" else None)


def _as_list(values: Any) -> Any:
    """A range, or an array as `numpy.logspace` gives it, as a list."""
    several = isinstance(values, range) or getattr(values, "ndim", 0) > 0
    return list(values) if several else values


_RunSettings: Any = msgspec.defstruct(
    "_RunSettings",
    [(each.name, cast(type, each.type), each.default) for each in fields(RunSettings)],
    frozen=True,
    kw_only=True,
)


class Experiment(_RunSettings, Struct, frozen=True, kw_only=True, omit_defaults=True):  # type: ignore[misc]
    """A federation described in plain values. The fields are the keys of an experiment file.

    ```python
    from fedcore.harness import Experiment, federation

    experiment = Experiment(rounds=2, model="linear", task={"batch_size": 50}, workers=0)
    result = federation(experiment.changed({"task.lr": 0.5})).run()
    ```

    Besides the fields below, it has these arguments of [`Federation`][fedcore.Federation], with the
    same meanings and defaults: `seed`, `cohort`, `quorum`, `over_select`, `round_deadline`,
    `client_timeout`, `test_timeout`, `test_every`, `max_examples`, `measure_bytes`, `overlap`,
    `block_size`, `threads`, `also_federate`, `strict` and `baseline`. Here the `seed` also draws
    the test rows, the partition and the starting weights.

    Many keys take a *part*: a name, or a table of its `name` and the keywords of its Python
    constructor. Case, `-` and `_` do not matter in a name. Where a policy has an argument `name`,
    the table spells it `metric`.

    The name `module:function` is code of your own, from a module that is installed or lies in
    `folder` or the working folder. It is called with the table's keywords. The value of a part's
    setting may name code too, as in `loss = "mine:focal_loss"`.

    A package adds names through entry points, in the groups `fedcore.strategies`, `.samplers`,
    `.partitioners`, `.models`, `.tasks`, `.stopping`, `.schedules`, `.checkpointing`,
    `.compression`, `.privacy`, `.executors`, `.platforms` and `.subscribers`.
    """

    name: str = ""
    """Names the run's folder and the report. The default is the file's name."""
    folder: str = "."
    """Where relative paths start and modules are looked for. The default is the file's folder."""
    data: dict[str, Any] = {}
    """The keywords of [`load`][fedcore.data.load], with its table options under `[data.table]`.

    Paths may have `~`, `$VARIABLES` and wildcards. `partition` is a part: `iid`, `dirichlet`,
    `shards`, `quantity`, `column` or `file`. Three more keys rearrange the clients, and keep the
    test rows the same:

    - `only = ["north"]` trains on these clients alone.
    - `pooled = true` trains on all rows as one client.
    - `test_on_clients = true` tests each client on its own held-out rows, for personalized models.
      Files or a column must name the clients.
    """
    schema: str | None = None
    """A file that describes the sites' table, for `fedcore serve` to use in place of `data`."""
    model: PartSpec = "mlp"
    """A part: `linear`, `mlp`, `cnn`, `lenet`, or a function of your own that returns a module.

    The function is called under the run's seed, and also gets `input_shape` and `outputs` if it has
    parameters of those names.
    """
    task: dict[str, Any] | str = {}
    """The settings of [`LocalSGD`][fedcore.training.LocalSGD], or a task of your own.

    For regression the defaults are the mean squared error, a rate of 0.01 and gradients clipped to
    a norm of 10. For several labels of two classes the loss is binary cross-entropy, and the
    accuracy is over all cells. `fedcore run` starts a new run with `fast = true` unless you set it;
    `bench` and `federation` do not.

    For your own loop, write `{ trainer = "mine:train", tester = "mine:test" }`, and put their
    arguments in `config`. Any other task is a part.
    """
    config: dict[str, Any] = {}
    """Values for the trainer's and tester's arguments, as in `Federation`."""
    strategy: PartSpecs = "FedAvg"
    """A part of `fedcore.strategies`, or a list of them, which are combined as by `|`."""
    rounds: int = 20
    """How many rounds to train."""
    sampler: PartSpec | None = None
    """A part of `fedcore.samplers`. By default each cohort is drawn uniformly."""
    stopping: PartSpecs = []
    """One or more parts of `fedcore.stopping`."""
    schedules: PartSpecs = []
    """One or more parts of `fedcore.schedules`."""
    compression: PartSpecs = []
    """One or more parts of `fedcore.compression`."""
    privacy: PartSpecs = []
    """One or more parts of `fedcore.privacy`."""
    checkpointing: PartSpecs = []
    """One or more parts of `fedcore.checkpointing`. The default keeps the last and the best."""
    snapshots: PartSpecs = []
    """Parts of `fedcore.checkpointing` that say which whole states to keep, to fork from."""
    merge: dict[str, str] = {}
    """How the clients' values of a metric are merged, by its name, such as `{ errors = "sum" }`."""
    storage: str | None = None
    """The URL of a remote copy of the run folder. A sweep gives each run a folder under it."""
    workers: int | None = None
    """How many worker processes train. The default is one for each core.

    With 0 the calling process trains, which is quicker for tiny runs.
    """
    executor: PartSpec | None = None
    """A part of `fedcore.executors`, or of an adapter, as in `{ name = "ray", workers = 4 }`."""
    device: str | None = None
    """Where to train, such as `"cuda"`."""
    platform: PartSpec | None = None
    """A part: `generic`, `slurm`, `kubernetes` or `torchrun`. By default it is detected."""
    subscribers: PartSpecs = []
    """Parts that are given every event, such as `csv`, `tensorboard` or `mlflow`."""
    sweep: Sweep = Sweep()
    """What `fedcore bench` varies. `fedcore run` trains once, without it."""

    def __post_init__(self) -> None:
        make_plain(self)
        whole_number("rounds", self.rounds, at_least=1)
        if self.workers is not None:
            whole_number("workers", self.workers, at_least=0)
        checked_settings(self)

    @classmethod
    def read(cls, path: str | Path) -> "Experiment":
        """Read an experiment file with [`read_toml`][fedcore.harness.read_toml], and check it."""
        path = Path(path)
        with located(str(path)):
            if not (written := read_toml(path)):
                raise InvalidInput("It sets nothing. Was it saved? For the defaults, name no file.")
            table = {"name": path.stem, **written}
            table["folder"] = str((path.parent / str(table.get("folder", "."))).absolute())
            return cls.of(table)

    @classmethod
    def of(cls, table: Mapping[str, Any]) -> "Experiment":
        """Make an experiment from a dict such as a file holds.

        An unknown key is refused with the nearest valid one, and a wrong value with its range.
        """
        check_limits(table)
        if "study" in table:
            raise InvalidInput(
                "[study] is for `fedcore study` and `fedcore serve`. A site needs no such file."
            )
        for key in ("clients", "label", "partition", "source"):
            if key in table:
                raise InvalidInput(f"The key {key!r} belongs under [data].")
        for key in ("lr", "epochs", "batch_size", "momentum", "weight_decay"):
            if key in table:
                raise InvalidInput(f"The key {key!r} belongs under [task].")
        for inner, key in product(("data", "task"), ("rounds", "cohort", "strategy", "model")):
            if isinstance(table.get(inner), dict) and key in table[inner]:
                raise InvalidInput(f"The key {key!r} belongs at the top, above [{inner}].")
        return call(cls, table)

    def table(self) -> dict[str, Any]:
        """Give the experiment as a dict of plain values, which `of` takes."""
        table: dict[str, Any] = msgspec.to_builtins(self, enc_hook=str)
        return table

    def public(self) -> dict[str, Any]:
        """Give `table()` without secrets, such as a privacy key, for run folders and reports."""
        table: dict[str, Any] = _without_secrets(self.table())
        return table

    def changed(self, changes: Mapping[str, Any]) -> "Experiment":
        """Give a copy with other values for dotted keys, such as `{"task.lr": 0.01}`."""
        table = {key: getattr(self, key) for key in ("model", "strategy")} | self.table()
        for key, value in flattened(changes).items():
            *parents, last = key.split(".")
            inner = table
            for parent in parents:
                found = inner.get(parent, {})
                inner[parent] = {"name": found} if isinstance(found, str) else found
                if not isinstance(inner := inner[parent], dict):
                    raise InvalidInput(f"{key} cannot be set, since {parent} is not one table.")
            inner[last] = value
        return self.of(table)


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys. A table with a `name` is one value: a whole part."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and value and "name" not in value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _without_secrets(value: Any) -> Any:
    if isinstance(value, str):
        # JSON cannot hold a byte of a path that is not UTF-8. As a pattern, "?" still finds it.
        value = value.encode(errors="replace").decode()
        return re.sub(r"(?<=://)[^/\s]+(?=@)", HIDDEN, value)  # A URL's user and password.
    if isinstance(value, dict):
        return {k: HIDDEN if _SECRET.search(k) else _without_secrets(v) for k, v in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value
