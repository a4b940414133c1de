"""Reading and checking what a run stores: its log, its saved states and its checkpoints.

Every later release opens a run folder of this format, which is format 1. Nothing in it is pickled
or run.

| File | Holds |
| --- | --- |
| `fedcore-run.json` | `{"format": 1, "id": "..."}`, which marks a run folder |
| `fedcore-run.lock` | The lock of the one writer |
| `fedcore-run.writer` | JSON with `format`, `host`, `process` and `token`, while a run writes |
| `log.sqlite` | The log. It has a `-wal` and a `-shm` file while it is open |
| `state/round-000012-0.fct` | The weights after round 12 |
| `state/round-000012-0.server.fct` | The strategy's state, if it has any |
| `state/round-000010-0.snapshot.fct` | A snapshot's weights, beside any `.snapshot.server.fct` |
| `checkpoints/round-000012-0.fct` | The weights again, if the round is a checkpoint |

A `.fct` file is a [`codec`][fedcore.codec] container, which
`fedcore.codec.decode(path.read_bytes())` reads. The last number in its name differs for each start
of the run, so no file is ever overwritten. Checkpoints and snapshots are hard links to the state's
file where the file system allows. The round that a run starts from is always a snapshot. The
weights include the model's dynamic state; extra state that is no tensor is packed like a client's
state, under its name and `:packed`.

| Table of the log | Holds |
| --- | --- |
| `events(seq, round, kind, body)` | Every event, only ever appended. `body` is a MessagePack map |
| `voided(seq)` | The events of abandoned attempts |
| `metrics(split, name, round, value)` | Completed rounds' merged metrics. NULL is NaN |
| `files(path, role, round, bytes, digest)` | Each file that belongs to the run |
| `client_states(client, round, part, digest, body)` | Packed states, in parts of up to 64 MiB |
| `assets(name, digest, body)` | Small files that are kept with the run |

Digests are XXH3-128. A file's `role` is `weights`, `server`, `checkpoint`, `snapshot`, `snapshot
server`, or `set aside` after damage. The asset `fedcore-constants` is a container of the buffers
that are never federated, for a model without frozen parameters.

Another user can read a run, and leaves no file in its folder. Other programs, such as `sqlite3`,
may leave a `-wal` and a `-shm` that the owner cannot write. The next start removes those, or names
them if it may not.
"""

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
