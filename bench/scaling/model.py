"""The cost model: how long a round takes, from the costs of its parts."""

import math

from msgspec import Struct

from fedcore.ports.jobs import blocks


class Costs(Struct, frozen=True, kw_only=True):
    """The leader's costs in seconds. They do not depend on what the clients compute."""

    per_round: float
    per_client: float
    """Sampling it, and logging its outcome and metrics."""
    commit_per_byte: float
    """The server's step and the durable write, once a round."""
    fold_per_byte: float
    receive_per_byte: float
    """Copying a sum from another machine into new memory, and reading it."""


class Workload(Struct, frozen=True, kw_only=True):
    cohort: int
    model_bytes: int
    client_seconds: float


class Machines(Struct, frozen=True, kw_only=True):
    workers: int
    cores: float = math.inf
    """How many cores the workers and the leader share, if they do."""
    link: float | None = None
    """The leader's bytes a second; None if sums arrive in shared memory."""


class Estimate(Struct, frozen=True, kw_only=True):
    workers: float
    leader: float
    serial: float
    round: float


def estimate(costs: Costs, work: Workload, machines: Machines) -> Estimate:
    count = len(blocks(range(work.cohort)))
    send = work.model_bytes / machines.link if machines.link else 0.0
    receive = send + work.model_bytes * costs.receive_per_byte if machines.link else 0.0
    per_block = receive + work.model_bytes * costs.fold_per_byte

    training = work.cohort * work.client_seconds
    workers = math.ceil(count / machines.workers) * training / count
    leader = work.cohort * costs.per_client + count * per_block
    # Blocks end in waves, and the leader cannot fold the last wave while anyone still trains.
    last_wave = leader * ((count - 1) % machines.workers + 1) / count
    overlapping = max(workers + last_wave, leader, (training + leader) / machines.cores)
    serial = (
        costs.per_round
        + work.model_bytes * costs.commit_per_byte
        + min(count, machines.workers) * send
    )
    return Estimate(workers=workers, leader=leader, serial=serial, round=serial + overlapping)
