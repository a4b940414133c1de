"""The platform of a Slurm job."""

import math
import os
import re
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import ClassVar

from fedcore.errors import InvalidInput
from fedcore_adapters.cluster import (
    MAX_RANKS,
    ClusterPlatform,
    address,
    count,
    under_torchrun,
    variable,
)

__all__ = ["SlurmPlatform"]

_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Batch scripts and `salloc`'s shells are steps from here up."""
_RANGE = r"\d{1,18}(?:-\d{1,18})?"
_NAME = re.compile(rf"(?:[^\[\],\s]|\[{_RANGE}(?:,{_RANGE})*\])+")


class SlurmPlatform(ClusterPlatform):
    """A Slurm job, in which the tasks of one `srun` are the ranks.

    They meet at the step's first node, or at `MASTER_ADDR`, on a port that follows from the job and
    the step, or on `MASTER_PORT`. A batch script without `srun` and a shell from `srun --pty` run
    alone, but an `srun` from that shell has ranks like any other. To run a separate federation in
    each task, call `set_platform(GenericPlatform())`.
    """

    facts: ClassVar[Mapping[str, str]] = {
        "slurm_job": "SLURM_JOB_ID",
        "slurm_job_name": "SLURM_JOB_NAME",
        "slurm_array_job": "SLURM_ARRAY_JOB_ID",
        "slurm_array_task": "SLURM_ARRAY_TASK_ID",
        "slurm_cluster": "SLURM_CLUSTER_NAME",
        "slurm_partition": "SLURM_JOB_PARTITION",
        "slurm_nodes": "SLURM_JOB_NODELIST",
        "slurm_restarts": "SLURM_RESTART_COUNT",
    }
    """The variables that are recorded in `RunStarted.context`, by their names there."""

    @classmethod
    def detected(cls) -> bool:
        """Whether `SLURM_JOB_ID` is set, and torchrun did not start this process."""
        return "SLURM_JOB_ID" in os.environ and not under_torchrun()

    def ranks(self) -> tuple[int, list[str]]:
        """This task's rank and every task's address, in Slurm's usual block order."""
        # SLURM_NTASKS will not do: it is also set where only one process runs.
        step = count("SLURM_STEP_ID", _FIRST_SPECIAL_STEP, at_most=2**32)
        if step >= _FIRST_SPECIAL_STEP or count("SLURM_STEP_NUM_TASKS", 1) < 2 or _in_pty_step():
            return 0, []
        nodes = expand_nodes(variable("SLURM_STEP_NODELIST"))
        tasks = _expand_counts(variable("SLURM_STEP_TASKS_PER_NODE"))
        if len(nodes) != len(tasks):
            raise InvalidInput(
                f"SLURM_STEP_NODELIST names {len(nodes)} nodes, but SLURM_STEP_TASKS_PER_NODE "
                f"has {len(tasks)}. Leave both as srun sets them."
            )
        hosts = [node for node, times in zip(nodes, tasks, strict=True) for _ in range(times)]
        hosts[0] = variable("MASTER_ADDR", hosts[0])
        # Jobs and steps that share a node need different ports, below those that Linux hands out.
        port = 15000 + (count("SLURM_JOB_ID", at_most=2**64) * 101 + step) % 15000
        return count("SLURM_PROCID"), [address(host, port) for host in hosts]


def _in_pty_step() -> bool:
    """Whether this step is an `srun --pty`, whose other tasks are not running this script.

    A step that is started from such a shell inherits its variables. But its tasks get pipes or
    files, where those of `--pty` get the terminal or /dev/null.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    task = Path("/proc", os.environ.get("SLURM_TASK_PID", "self"), "fd")
    if not os.access(task, os.R_OK):  # As in a container with process ids of its own.
        task = Path("/dev/fd")
    return all((task / stream).is_char_device() for stream in ("0", "2"))


def expand_nodes(nodelist: str) -> list[str]:
    """The hosts of a compressed list, such as "login,rack[1-2]gpu[08-10,15]"."""
    names = _NAME.findall(nodelist)
    if not names or ",".join(names) != nodelist:
        raise InvalidInput(f"{nodelist!r:.100} is not a Slurm node list, such as node[01-04,07].")
    hosts: list[str] = []
    for name in names:
        # Text and the contents of brackets alternate.
        parts = re.split(r"\[(.*?)\]", name)
        choices = [_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
        _check_size(len(hosts) + math.prod(map(len, choices)))
        hosts += map("".join, product(*choices))
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for first, _, last in (each.partition("-") for each in ranges.split(",")):
        if not (span := range(int(first), int(last or first) + 1)):
            raise InvalidInput(f"The Slurm node range {first}-{last} runs backwards.")
        _check_size(len(numbers) + len(span))
        numbers += (str(number).zfill(len(first)) for number in span)
    return numbers


def _expand_counts(text: str) -> list[int]:
    """Slurm writes 2, 2, 2, 1 as "2(x3),1"."""
    counts: list[int] = []
    for part in text.split(","):
        if not (found := re.fullmatch(r"(\d{1,5})(?:\(x(\d{1,5})\))?", part)):
            raise InvalidInput(f"{text!r:.100} is not a Slurm task count, such as 2(x3),1.")
        counts += [int(found[1])] * int(found[2] or 1)
        _check_size(max(len(counts), sum(counts)))
    return counts


def _check_size(size: int) -> None:
    if size > MAX_RANKS:
        raise InvalidInput(f"This Slurm step has more than {MAX_RANKS} nodes or tasks. Use fewer.")
