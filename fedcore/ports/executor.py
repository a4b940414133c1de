"""Executors run jobs: in this process, in workers, on a cluster or at real sites.

A job is a block of clients. The engine adds the blocks' sums in a fixed order, so where and when a
job runs cannot change the result. For a pool of workers, subclass
[`Supervisor`][fedcore.executors.Supervisor]. An executor that starts from nothing finds these parts
in `fedcore.work`:

- `runner.Runner(setup).perform(job)` runs a job in a worker.
- A `client.Observer`, given to the `Runner`, learns which client is running and hears
  `Context.log`. Its `log_entry` gets log records, on which the host should call `handle`.
- `pickling.dumps` sends the user's code to a worker that you started.
- `messages.encode` and `messages.decode` bring a result back without pickle.

To rerun a block without a client that crashed or hung, use `Job.excusing`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct
from torch import nn

from fedcore.clients import ClientData, ClientId
from fedcore.ports.jobs import Finished, Job, Progress, Result
from fedcore.ports.stage import Stage
from fedcore.ports.task import Task
from fedcore.weights import Layout, Weights


class ProtocolConfig(Struct, frozen=True, kw_only=True):
    """What a client and the server must agree on. It holds no code and no data."""

    seed: int
    rounds: int
    layout: Layout
    stages: tuple[Stage, ...] = ()
    collect: bool = False
    """Updates are returned one by one, for an aggregator, rather than summed."""
    raw_updates: bool = False
    """Updates are returned one by one as they would be sent, for a site to upload."""
    client_metrics: bool = True
    claimed_examples: int = 1
    """Without `client_metrics`, the count that a client gives in place of its own."""
    measure_bytes: bool = False
    max_examples: int = 10**9
    also_federate: tuple[str, ...] = ()
    dynamic_state: bool = False
    """Clients send their dynamic state, which no stage sees and so none can protect."""


class WorkerConfig(Struct, frozen=True, kw_only=True):
    """All that a worker needs for a whole run."""

    terms: ProtocolConfig
    task: Task
    model: nn.Module
    """Never changed: a worker trains a copy."""
    clients: Mapping[Any, ClientData] | None
    """None if the federation was given names alone, because the data is at the sites."""
    test_data: Any = None
    threads: int = 1
    device: str = "cpu"
    client_timeout: float | None = None
    test_timeout: float | None = None

    def timeout_for(self, client: ClientId | None) -> tuple[float | None, str]:
        """Give the time limit of a call, and its setting's name. None is the central test."""
        if client is None:
            return self.test_timeout, "test_timeout"
        return self.client_timeout, "client_timeout"


class ClusterInfo(Struct, frozen=True, kw_only=True):
    """What an executor may want to know, and its workers need not."""

    roster: Sequence[ClientId]
    cohort: int
    """The usual number of clients in a round."""
    run_id: str = ""
    """The same across restarts of one run; empty for a follower."""
    rank: int = 0
    addresses: Sequence[str] | None = None
    first_config: Callable[[], Mapping[str, Any]] = dict
    """Gives the `config` of the round that comes first. Call it only in `Executor.open`."""


class Session(Protocol):
    """An open executor, which the engine drives: `submit` jobs, `poll` for news, `take` results.

    One thread calls every method but `wake`. A session that sets `overlaps = True` may get a
    round's training while the last round's test runs.
    """

    @property
    def capacity(self) -> int:
        """How many jobs can run at once. The engine submits a few times as many ahead."""

    @property
    def starting(self) -> bool:
        """Whether workers are still starting up, which a round's deadline does not count."""

    def submit(self, job: Job) -> None:
        """Queue a job, without waiting for it."""

    def poll(self, timeout: float | None) -> Sequence[Progress | Finished]:
        """Wait for news; the wait may end early with none.

        Every job finishes exactly once, whatever its clients do: the executor enforces
        `client_timeout` and replaces dead workers. It raises `RunFailed` only if it cannot go on.
        """

    def take(self, job: int) -> Result:
        """A finished job's result, once. Its `total` is valid until the session's next call."""

    def abandon(self) -> None:
        """Drop every job not yet taken. None of them is heard of again."""

    def wake(self) -> None:
        """Make the current or next `poll` return. Any thread may call it, even after closing."""


def overlaps(session: Session) -> bool:
    """Say whether the session declares `overlaps`. Otherwise it gets one round at a time."""
    return bool(getattr(session, "overlaps", False))


class Executor(Protocol):
    """Where clients run, for `Federation(executor=...)`."""

    def open(self, setup: WorkerConfig, venue: ClusterInfo) -> AbstractContextManager[Session]:
        """Start a session for one run, without waiting for its workers.

        Leaving the context must stop all workers within a second. It is left with an exception if
        the run failed, and without one if it ended or was stopped.
        """


@runtime_checkable
class ChecksDevice(Protocol):
    """An executor whose workers may have devices that this machine lacks."""

    def check_device(self, device: str) -> None:
        """Raise `InvalidInput` if no worker could train there. It replaces the local check."""


class FinalState(Struct, frozen=True):
    """How a run ended: its last weights, how many rounds it completed, and why it stopped."""

    weights: Weights
    rounds: int
    reason: str


@runtime_checkable
class Collective(Protocol):
    """An executor for one script that runs on many ranks, of which one leads and owns the log.

    Its session also implements `SupportsFinish`, to tell the followers how the run ended.
    """

    def leads(self, venue: ClusterInfo) -> bool:
        """Say whether this rank is the leader."""

    def follow(self, setup: WorkerConfig, venue: ClusterInfo) -> FinalState:
        """Work for the leader until it ends the run. Followers call this instead of `open`."""


@runtime_checkable
class SupportsZeroCopy(Protocol):
    """A session whose sums are in memory that workers share.

    The driver updates such a sum in place to make the next weights, so no model is copied.
    """

    def hand_over(self) -> Weights | None:
        """Give away the delta of the total just taken, to change and keep; None declines."""


@runtime_checkable
class SupportsSpilling(Protocol):
    """A session that keeps large weights on disk. Each of its totals is the caller's to keep."""

    def spill(self, weights: Weights) -> None:
        """Move these tensors' memory to disk, if that is worth it. No other thread may use them."""


@runtime_checkable
class SupportsNewClients(Protocol):
    """A session that must hear of clients that a host adds. Their data comes in broadcasts."""

    def add_clients(self, names: Sequence[ClientId], data: Mapping[Any, ClientData]) -> None:
        """Get ready for them, or raise `InvalidInput`. Any thread may call it."""


@runtime_checkable
class SupportsRetirement(Protocol):
    """A session whose clients may stop working for good."""

    def reason_to_end(self, quorum: int) -> str | None:
        """Say why no further round can reach `quorum`, if so. It is asked before each round."""

    def retired(self) -> Sequence[ClientId]:
        """List the clients that take no more turns, so that others are drawn in their place."""


@runtime_checkable
class SupportsFinish(Protocol):
    """A session that wants to know how the run ended, just before it is left."""

    def conclude(self, ending: FinalState) -> None:
        """Take note of the run's end."""
