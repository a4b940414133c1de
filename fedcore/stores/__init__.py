"""What a run stores: the event log, the saved states and the checkpoints."""

from fedcore.stores.copying import RunReader, rebuild_run
from fedcore.stores.disk import replace as replace_file
from fedcore.stores.disk import sync as sync_file
from fedcore.stores.folder import run_id
from fedcore.stores.store import Store, open_run
from fedcore.stores.verify import verify

__all__ = [
    "RunReader",
    "Store",
    "open_run",
    "rebuild_run",
    "replace_file",
    "run_id",
    "sync_file",
    "verify",
]
