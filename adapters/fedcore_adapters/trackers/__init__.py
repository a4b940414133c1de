"""Subscribers that keep a run's curves in an experiment tracker, a monitor or a plain file.

`CSV` and `JSONLines` need nothing more, and the others need the `trackers` extra. An experiment
file names them as `csv`, `jsonl`, `tensorboard`, `mlflow`, `wandb` and `prometheus`. Give each
federation that runs at the same time trackers of its own.

They record one point for each completed round, whose step is the round:

| Name | Value |
| --- | --- |
| `train/NAME`, `val/NAME`, `test/NAME` | The round's merged metrics |
| `run/accepted`, `run/rejected`, `run/failed` | Clients' turns so far |
| `run/uploaded_bytes`, `run/elapsed` | Bytes of accepted updates, and seconds, so far |
| `privacy/epsilon` | The privacy loss so far, under a privacy mechanism |
| `settings/NAME` | A setting, once a schedule has changed it |

Each start replays the run's log to its trackers, which write only what they lack. So starting a run
again, even a finished one, catches up a tracker that failed or is new. A run that ends well waits
for its trackers. One that fails or is interrupted may leave them behind until its next start.

`CSV`, `JSONLines` and `TensorBoard` keep one file for the whole run. They mend a torn record, and
replace the points of completed rounds that recovery had to go back on. Another run's file at the
same path is first renamed, as to `curves.1.csv`, and a file that no tracker wrote is refused.
"""

from fedcore_adapters.trackers.mlflow import MLflow
from fedcore_adapters.trackers.prometheus import Prometheus
from fedcore_adapters.trackers.tables import CSV, JSONLines
from fedcore_adapters.trackers.tensorboard import TensorBoard
from fedcore_adapters.trackers.wandb import WandB

__all__ = ["CSV", "JSONLines", "MLflow", "Prometheus", "TensorBoard", "WandB"]
