"""One MLflow run for one run of a federation, however often that is resumed."""

from fedcore.errors import InvalidInput
from fedcore.events import RunFinished, RunStarted
from fedcore_adapters.trackers.tracker import (
    ELAPSED,
    TrackedRound,
    Tracker,
    check_label,
    plain_name,
    require,
    run_key,
    settings_of,
)

_KEY_TAG = "fedcore.run"
_STATUSES = {"failed": "FAILED", "stopped": "KILLED"}


class MLflow(Tracker):
    """Logs a run to MLflow: its curves, its status, its strategy's settings as parameters, and its
    platform's context as tags.

    It has a client of its own, and leaves the host's active MLflow run alone. A resumed run finds
    its MLflow run again by the tag `fedcore.run`. MLflow cannot delete a point, so a completed
    round that recovery goes back on keeps its first values. In a name, any character but letters,
    digits, spaces and `_-./` becomes `_`, and the name gains a short hash.

    MLflow can be quieted only through the environment. So making this tracker sets
    `MLFLOW_DISABLE_TELEMETRY=true`, `MLFLOW_CONFIGURE_LOGGING=false` and
    `MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT=true`, where the host has not set them.

    Args:
        tracking_uri: A server's address or a database's. The default is MLflow's own.
        experiment: The MLflow experiment, which is made if need be.
        run_name: The default is made from the time of the run's first start.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str = "fedcore",
        run_name: str | None = None,
    ) -> None:
        require(
            "The MLflow tracker",
            "mlflow",
            MLFLOW_DISABLE_TELEMETRY="true",
            MLFLOW_CONFIGURE_LOGGING="false",
            MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",
        )
        from mlflow import MlflowClient, MlflowException

        check_label("tracking_uri", tracking_uri)
        check_label("experiment", experiment or "")
        check_label("run_name", run_name)
        super().__init__()
        try:
            self._client = MlflowClient(tracking_uri)
        except MlflowException as error:
            raise InvalidInput(f"MLflow cannot use this tracking_uri: {error}") from error
        self.run_id = ""
        """MLflow's id of the run, once it has begun."""
        self._experiment = experiment
        self._run_name = run_name
        self._whole: set[int] = set()
        self._doubtful: set[str] = set()

    def _begin(self, first: RunStarted) -> None:
        from mlflow.entities import Param

        client, key, experiment = self._client, run_key(first), self._experiment_id()
        found = client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{key}'", max_results=1)
        if found:
            run = found[0]
        else:
            began = _milliseconds(first.time)
            run = client.create_run(experiment, began, {_KEY_TAG: key}, self._run_name or key)
        self.run_id, self._doubtful = run.info.run_id, set(run.data.metrics)
        self._whole = self._rounds_of(ELAPSED) if ELAPSED in self._doubtful else set()
        settings = [Param(plain_name(k), str(v)) for k, v in settings_of(first).items()]
        client.log_batch(self.run_id, params=settings, synchronous=True)

    def _started(self, event: RunStarted) -> None:
        from mlflow.entities import RunTag

        facts = {**event.context, "rounds": event.rounds, "clients": event.clients}
        tags = [RunTag(plain_name(f"fedcore.{k}"), str(v)) for k, v in facts.items()]
        self._client.log_batch(self.run_id, tags=tags, synchronous=True)
        self._client.update_run(self.run_id, "RUNNING")

    def _write(self, point: TrackedRound) -> None:
        from mlflow.entities import Metric

        if point.round in self._whole:
            return
        values = {plain_name(name): value for name, value in point.values.items()}
        # A batch is not atomic, so a crash may have left a part of the first round that is missing.
        for name in self._doubtful & values.keys():
            if point.round in self._rounds_of(name):
                del values[name]
        self._doubtful = set()
        when = _milliseconds(point.time)
        metrics = [Metric(name, value, when, point.round) for name, value in values.items()]
        self._client.log_batch(self.run_id, metrics, synchronous=True)

    def _finished(self, event: RunFinished) -> None:
        status = _STATUSES.get(event.reason, "FINISHED")
        self._client.set_terminated(self.run_id, status, _milliseconds(event.time))

    def _rounds_of(self, name: str) -> set[int]:
        return {metric.step for metric in self._client.get_metric_history(self.run_id, name)}

    def _experiment_id(self) -> str:
        from mlflow import MlflowException

        if (found := self._client.get_experiment_by_name(self._experiment)) is None:
            try:
                return str(self._client.create_experiment(self._experiment))
            except MlflowException:  # Another run may have made it just now.
                if (found := self._client.get_experiment_by_name(self._experiment)) is None:
                    raise
        return str(found.experiment_id)


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
