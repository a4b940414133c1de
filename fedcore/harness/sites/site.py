"""What a site brings to a run that is offered: its task, its model and its rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct, structs
from torch import nn
from torch.utils.data import TensorDataset

from fedcore.clients import ClientData
from fedcore.data import Preprocessing
from fedcore.data.schema.definition import Schema
from fedcore.data.wording import counted
from fedcore.errors import InvalidInput, PolicyRefused
from fedcore.harness.arguments import located
from fedcore.harness.assembly import seeded_model, task_of
from fedcore.harness.experiment import Experiment
from fedcore.harness.registry import PartSpec, describe, names_code
from fedcore.harness.sites.offer import ExperimentOffer, digest_of
from fedcore.harness.sites.rows import SiteRows, own_rows, share_of
from fedcore.harness.sites.scales import ScaleSums, ScaleTask
from fedcore.harness.sites.schema_file import column_rules, schema_of
from fedcore.harness.sites.tables import ReadableTable, read_tables, study_table
from fedcore.training import LocalSGD
from fedcore.training.local_sgd import CONFIG_KEYS

_OFFERED_MODELS = ("linear", "mlp", "cnn", "lenet")
_MOST_OFFERED_WEIGHTS = 10**8


class SiteRun(Struct, frozen=True, kw_only=True):
    """A site's task, model and rows for one run."""

    task: Any
    model: nn.Module
    model_spec: PartSpec
    rows: SiteRows
    data: ClientData
    """As much of `rows` as the task gets."""
    own_config: dict[str, Any]
    """What the task uses for each key that the run's `config` leaves alone."""
    training: str
    """The training in words, for a dry run that is offered only the pooling of the scales."""


class Site:
    """One site's experiment, from which it builds each run that it is offered.

    Args:
        experiment: The site's own settings. If it has a `schema`, the site accepts no other.
        preprocessing: The only preprocessing that the site accepts.
        client: The share of the data to train on in a rehearsal.
        own_model: If false, the site builds the built-in model that the run names.
        withheld: The columns that the site's policy withholds.
    """

    def __init__(
        self,
        experiment: Experiment,
        *,
        preprocessing: Preprocessing | None = None,
        client: str | None = None,
        own_model: bool = True,
        withheld: Sequence[str] = (),
    ) -> None:
        self._experiment = experiment
        self._schema = schema_of(experiment)
        self._preprocessing = preprocessing
        self._client = client
        self._own_model = own_model
        self._withheld = withheld
        with located("data"):  # A slip in these shows now, rather than when a run needs them.
            column_rules(experiment.data.get("columns", {}))
        if (
            self._schema is not None
            and preprocessing
            and self._schema.scales_in(preprocessing) is None
        ):
            raise InvalidInput("The preprocessing is not of the schema. Give one of the two.")

    @property
    def pinned(self) -> bool:
        """Whether a schema or preprocessing of the site's own says how its rows are encoded."""
        return self._schema is not None or self._preprocessing is not None

    def may_need_schema(self) -> bool:
        """Whether the site has tables that only a run's schema can say how to encode."""
        return not self.pinned and bool(read_tables(self._experiment))

    def training(self, offer: ExperimentOffer | None) -> SiteRun:
        """Build the training that is offered. Without an offer, the site's own files decide."""
        spec, rows, experiment = self._model_spec(offer), self._rows(offer), self._experiment
        shape = (Path(experiment.folder), rows.data.input_shape, rows.data.outputs, experiment.seed)
        if offer is not None and not self._own_model:
            with torch.device("meta"):
                weights = sum(each.numel() for each in seeded_model(spec, *shape).parameters())
            if weights > _MOST_OFFERED_WEIGHTS:
                raise PolicyRefused(
                    "model",
                    f"the run's model has {weights:,} weights. To accept so many, the site must "
                    "name it itself, with --model.",
                )
        task = task_of(experiment, rows.data)
        keys = CONFIG_KEYS if isinstance(task, LocalSGD) else ()
        model = seeded_model(spec, *shape)
        values = sum(each.numel() for each in model.state_dict().values() if torch.is_tensor(each))
        plan = (
            "" if offer is None else f" with {offer.strategy} for {counted(offer.rounds, 'round')}"
        )
        return SiteRun(
            task=task,
            model=model,
            training=f"{type(task).__name__} trains {describe(spec)}{plan}, and each turn sends an "
            f"update of up to {values:,} values",
            model_spec=spec,
            rows=rows,
            data=rows.rows,
            own_config={key: getattr(task, key) for key in keys},
        )

    def scales(self, offer: ExperimentOffer, *, min_cell: int, private: bool) -> SiteRun:
        """Build the answer to an offer that asks for scales. A `private` site sends zeros."""
        assert offer.schema is not None
        run = self.training(offer)  # A site that could not train sends no scales either.
        if private:  # With no row in reach, no stage of the coordinator's can tell of one either.
            task, train = ScaleTask(), TensorDataset(torch.zeros(0))
        else:
            train = run.data.train
            task = ScaleTask.of(offer.schema, train, min_cell)
        return structs.replace(
            run, task=task, model=ScaleSums(offer.schema), data=ClientData(train=train)
        )

    def study(self) -> ReadableTable:
        """Read the site's table, with only the columns that a study may see."""
        pinned = self._preprocessing or (self._schema and self._schema.preprocessing())
        return study_table(self._experiment, pinned or None, self._withheld)

    def _rows(self, offer: ExperimentOffer | None) -> SiteRows:
        experiment, own, withheld = self._experiment, self._preprocessing, self._withheld
        if offer is not None and offer.schema is not None:
            self._check_schema(offer.schema)
            run = offer.schema.preprocessing(offer.scales or {})
            if offer.scales is not None and own is not None:
                _check_same(own, digest_of(run))
            return own_rows(experiment, run, withheld, pinned=self.pinned)
        digest = None if offer is None else offer.preprocessing
        if own is not None:
            _check_same(own, digest)
            return own_rows(experiment, own, withheld, pinned=True)
        if self._schema is not None:
            if offer is not None:
                raise PolicyRefused("schema", "the site has a schema, and the run has none.")
            return own_rows(experiment, self._schema.preprocessing(), withheld, pinned=True)
        rows = share_of(experiment, self._client, withheld)
        _check_same(rows.data.preprocessing, digest)
        return rows

    def _check_schema(self, offered: Schema) -> None:
        if self._schema is not None and self._schema.preprocessing() != offered.preprocessing():
            raise PolicyRefused(
                "schema",
                "the site's schema differs from the run's. Get the coordinator's file, or leave "
                "out --schema to accept the run's.",
            )
        if self._preprocessing is not None and offered.scales_in(self._preprocessing) is None:
            raise PolicyRefused(
                "preprocessing",
                "the site's preprocessing is not of the run's schema. Leave out --preprocessing.",
            )

    def _model_spec(self, offer: ExperimentOffer | None) -> PartSpec:
        if self._own_model or offer is None:
            return self._experiment.model
        name = offer.model if isinstance(offer.model, str) else offer.model.get("name")
        if str(name).lower() not in _OFFERED_MODELS or names_code(offer.model):
            raise PolicyRefused(
                "model",
                f"the run's model {describe(offer.model):.200} is not built in, and a coordinator "
                "may not run code at a site. The site must name it, with --model module:function.",
            )
        return offer.model


def _check_same(own: Preprocessing, digest: str | None) -> None:
    if digest is not None and digest_of(own) != digest:
        raise PolicyRefused(
            "preprocessing",
            "the site's preprocessing differs from the run's, so its inputs would mean something "
            "else. Pass --preprocessing with the file that this run's `serve --write-preprocessing`"
            " wrote, or in a rehearsal use the coordinator's data and seed.",
        )
