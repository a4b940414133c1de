"""An offline Weights & Biases run, for `wandb sync` to upload."""

import shutil
import time
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from fedcore.errors import InvalidInput
from fedcore.events import RunFinished, RunStarted
from fedcore_adapters.trackers.resumable_file import place
from fedcore_adapters.trackers.tracker import (
    TrackedRound,
    Tracker,
    check_label,
    require,
    run_key,
    settings_of,
)

if TYPE_CHECKING:
    from wandb import Run


class WandB(Tracker):
    """Writes an offline Weights & Biases run, for `wandb sync` to upload. There is no online mode.

    An offline run cannot be appended to. So each start writes the whole run under the same id, and
    when it ends, removes the shorter copies that earlier starts left. The host's own `wandb.run`
    and console are left alone. Making this tracker sets `WANDB_ERROR_REPORTING=false`, unless the
    host has set it.

    Args:
        folder: The run goes into its subfolder `wandb`.
        project: As for `wandb.init`.
        entity: As for `wandb.init`.
        run_name: The `name` for `wandb.init`.
    """

    def __init__(
        self,
        folder: str | PathLike[str] = ".",
        *,
        project: str = "fedcore",
        entity: str | None = None,
        run_name: str | None = None,
    ) -> None:
        require("The Weights & Biases tracker", "wandb", WANDB_ERROR_REPORTING="false")
        import wandb

        for setting, label in {"project": project, "entity": entity, "run_name": run_name}.items():
            check_label(setting, label)
        try:
            wandb.Settings(project=project)
        except wandb.errors.UsageError as error:
            raise InvalidInput(f"Weights & Biases refuses this project: {error}") from error
        super().__init__()
        self.folder = place("folder", folder, folder=True)
        self._project, self._entity, self._run_name = project, entity, run_name
        self._made = time.time()
        self._first: RunStarted | None = None
        self._points: list[TrackedRound] = []
        self._run: Run | None = None

    def close(self) -> None:
        """Finish the offline run. The end of a federation's run does this."""
        run, self._run = self._run, None
        if run is not None:
            run.finish()

    def _begin(self, first: RunStarted) -> None:
        self._first, self._points = first, []

    def _write(self, point: TrackedRound) -> None:
        self._points.append(point)
        unwritten = self._points if self._run is None else [point]
        self._run = self._run or self._open()
        for each in unwritten:
            self._run.log({**each.values, "_timestamp": each.time}, step=each.round, commit=True)

    def _finished(self, event: RunFinished) -> None:
        # An earlier start's end is passed over, or each would cost a copy of the run.
        if self._run is None or event.time < self._made:
            return
        run, self._run = self._run, None
        own, pattern = Path(run.dir).parent, f"offline-run-*-{run.id}*"
        run.finish(exit_code=int(event.reason == "failed"))
        for copy in set(own.parent.glob(pattern)) - {own}:
            shutil.rmtree(copy)

    def _open(self) -> "Run":
        import wandb

        assert self._first is not None
        self.folder.mkdir(parents=True, exist_ok=True)
        return wandb.init(
            mode="offline",
            reinit="create_new",
            dir=self.folder,
            id=run_key(self._first),
            project=self._project,
            entity=self._entity,
            name=self._run_name,
            config=settings_of(self._first),
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_code=True,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
