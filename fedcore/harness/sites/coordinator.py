"""The coordinator's side of an experiment's data: a sample that it may hold, or only a schema."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, structs

from fedcore import events, open_run
from fedcore.data import FederatedData, Preprocessing, ZScore
from fedcore.data.schema.definition import Schema
from fedcore.data.wording import listed
from fedcore.engine import Federation, RunResult
from fedcore.errors import FedcoreWarning, InvalidInput, RunMismatch
from fedcore.harness.arguments import as_list
from fedcore.harness.assembly import federation, parts_of
from fedcore.harness.dataset import load_data
from fedcore.harness.experiment import Experiment
from fedcore.harness.history import has_started
from fedcore.harness.provenance import PREPROCESSING, restore
from fedcore.harness.registry import describe
from fedcore.harness.sites.offer import ExperimentOffer, digest_of
from fedcore.harness.sites.scales import ScaleSums, ScaleTask, pooled
from fedcore.harness.sites.schema_file import schema_of
from fedcore.ports.executor import Executor
from fedcore.stores.paging import paged


class ServedData(Struct, frozen=True):
    """What a coordinator knows of the data: a sample, or else a schema and its scales."""

    data: FederatedData
    schema: Schema | None = None
    scales: dict[str, ZScore] | None = None
    """The mean and deviation of a schema's numbers, or `None` while they are still to be pooled."""

    @classmethod
    def of(cls, runs: Sequence[Experiment]) -> "ServedData":
        """Load the sample of one run, or of all runs of a sweep. With a schema, no row is read."""
        if (schema := schema_of(runs[0])) is None:
            with warnings.catch_warnings(action="ignore", category=FedcoreWarning):
                return cls(load_data(runs[0]))  # Its warnings are among its notes.
        if not schema.unscaled:
            return cls._described(schema, {})
        if not any(as_list(run.privacy) for run in runs):
            return cls._described(schema, None)
        if bare := [repr(n) for n in schema.unscaled if schema.columns[n].range is None]:
            raise InvalidInput(
                "Under privacy no scale is pooled, since a site's exact means would show what the "
                f"mechanism hides. In the schema, give {listed(bare)} a range, or a mean and std."
            )
        note = "Under privacy no scale is pooled, so the numbers are scaled by their ranges."
        return cls._described(schema, {}, [note])

    @property
    def needs_scales(self) -> bool:
        """Whether the sites must be asked for the scales before training can begin."""
        return self.schema is not None and self.scales is None

    def offer(self, experiment: Experiment) -> ExperimentOffer:
        """What to tell the sites of this experiment."""
        public = experiment.public()
        return ExperimentOffer(
            model=public.get("model", experiment.model),
            strategy=describe(public.get("strategy", experiment.strategy)),
            rounds=experiment.rounds,
            privacy=[type(each).__name__ for each in parts_of(experiment, "privacy")],
            schema=self.schema,
            scales=self.scales,
            preprocessing=None if self.schema else digest_of(self.data.preprocessing),
        )

    def resuming(self, experiment: Experiment, run_dir: Path) -> "ServedData":
        """A copy with the scales of the run in `run_dir` or in its storage, if one has begun."""
        if self.schema is None:
            return self
        restore(experiment, run_dir)  # It also refuses a bad folder, before any site is asked.
        if not has_started(run_dir):
            return self
        with open_run(run_dir) as store:
            return self.continuing(store.assets().get(PREPROCESSING), run_dir)

    def continuing(self, preprocessing: bytes | None, place: Path) -> "ServedData":
        """A copy with the scales of an earlier start, which left this preprocessing in `place`."""
        assert self.schema is not None
        scales = preprocessing and self.schema.scales_in(Preprocessing.from_json(preprocessing))
        if not isinstance(scales, dict):
            raise RunMismatch(
                f"{place} was begun with another schema, or with none. Go on with what it had, or "
                "choose another run folder."
            )
        return self._described(self.schema, scales, ["The scales are those of the first start."])

    def pooling(
        self, experiment: Experiment, executor: Executor, sites: Sequence[str]
    ) -> "ServedData":
        """Pool the sites' scales in a run of one round, and return a copy with them.

        A mistake in the training's settings is raised before any site is asked.
        """
        assert self.schema is not None
        unstored = structs.replace(experiment, storage=None, snapshots=[])
        training = federation(unstored, self.data, executor=executor, sites=sites)
        run = Federation(
            task=ScaleTask(),
            model=ScaleSums(self.schema),
            clients=sites,
            rounds=1,
            config=training.config,
            executor=executor,
            round_deadline=experiment.round_deadline,
            client_timeout=experiment.client_timeout,
        )
        # The engine's warnings are about training. The notes say what became of the scales.
        with warnings.catch_warnings(action="ignore", category=FedcoreWarning):
            return self._with_scales(self.schema, run.run())

    def _with_scales(self, schema: Schema, result: RunResult) -> "ServedData":
        notes = list[str]()
        with result.store as store:
            absent = {each.client: each.error for each in paged(store, events.ClientFailed)}
            absent |= {each.client: each.reason for each in paged(store, events.UpdateRejected)}
        scales = pooled(schema, result.weights["sums"], notes)
        if scales:
            notes.insert(0, f"Pooled the scales of {listed(map(repr, scales), 14)}.")
        notes += [f"The scales are without {site}: {why}" for site, why in absent.items()]
        rest = [name for name in schema.unscaled if name not in scales]
        if ranged := [repr(name) for name in rest if schema.columns[name].range]:
            notes.append(f"Scaled by their ranges, as no site described them: {listed(ranged)}.")
        if bare := [repr(name) for name in rest if not schema.columns[name].range]:
            notes.append(
                f"Not scaled, as no site described them: {listed(bare)}. If they are to be learnt "
                "from, give each a range in the schema."
            )
        return self._described(schema, scales, notes)

    @classmethod
    def _described(
        cls, schema: Schema, scales: dict[str, ZScore] | None, notes: Sequence[str] = ()
    ) -> "ServedData":
        data = FederatedData(
            clients={},
            test=None,
            client_tests={},
            preprocessing=schema.preprocessing(scales or {}),
            examples=0,
            label_counts={},
            notes=tuple(notes),
        )
        return cls(data, schema, scales)
