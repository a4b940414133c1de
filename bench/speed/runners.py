"""The contestants, and the setting at which each is fastest."""

from msgspec import Struct

from bench.speed.workloads import WORKLOADS


class Runner(Struct, frozen=True, kw_only=True):
    module: str
    flags: tuple[str, ...] = ()
    requirement: str | None = None
    """What a peer's venv holds. Peers open sockets, so they also run in the sandbox."""
    python: str | None = None
    """The interpreter to make it with, if not this one."""
    usual: tuple[str, ...] = tuple(WORKLOADS)
    """Its workloads when no runner is asked for by name, chosen to keep the whole run short."""
    repeats: int = 2


RUNNERS = {
    "plain": Runner(module="with_plain", usual=("mlp", "linear", "noop")),
    "plain-threads": Runner(module="with_plain", usual=("cnn", "big")),
    "fedcore": Runner(module="with_fedcore", usual=("mlp", "noop", "big")),
    "fedcore-fast": Runner(module="with_fedcore", flags=("fast",)),
    "fedcore-tuned": Runner(module="with_fedcore", flags=("tuned",), usual=("mlp", "noop", "big")),
    "fedcore-durable": Runner(module="with_fedcore", flags=("durable",), usual=("mlp",)),
    "pfl": Runner(module="with_pfl", requirement="pfl==0.6.*"),
    "flower": Runner(
        module="with_flower",
        requirement="flwr[simulation]==1.42.*",
        usual=("mlp", "linear", "noop"),
        repeats=1,
    ),
    "blazefl": Runner(
        module="with_blazefl",
        requirement="blazefl[contrib,reproducibility]==3.0.*",
        python="python3.14t",
        usual=("mlp", "own", "text", "linear"),
        repeats=1,
    ),
}


def entrants(workload: str, asked: list[str] | None) -> list[str]:
    names = asked or [name for name, runner in RUNNERS.items() if workload in runner.usual]
    trains = WORKLOADS[workload].trains
    return [name for name in names if trains or "fast" not in RUNNERS[name].flags]


def setting(
    runner: str, workload: str, *, cores: int, device: str, pfl_processes: int | None
) -> tuple[int, int]:
    """How many processes train, and the threads of each."""
    if runner.startswith("plain"):
        return 1, cores if runner == "plain-threads" else 1
    if runner == "pfl":
        # With no training, its all-reduce costs more than a second process saves.
        shares = WORKLOADS[workload].trains and device == "cpu"
        # It deals out the same cohorts as the others only to processes that take equal shares.
        even = max(n for n in range(1, cores + 1) if not WORKLOADS[workload].cohort % n)
        processes = pfl_processes or (even if shares else 1)
        return processes, max(1, cores // processes) if WORKLOADS[workload].threads_pay else 1
    return cores if device == "cpu" else 1, 1
