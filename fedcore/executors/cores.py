"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(
    membership: Path = Path("/proc/self/cgroup"), groups: Path = Path("/sys/fs/cgroup")
) -> int:
    """The least of the CPU affinity and the quotas of this control group and those above it."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [math.floor(quota) for quota in _quotas(membership, groups)]
    return max(1, min([allowed or 1, *quotas]))


def _quotas(membership: Path, groups: Path) -> Iterator[float]:
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 has a tree for each controller; version 2 has one, and names none.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for folder in (groups / controllers / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # There is no such file, or the quota is "max".
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)
