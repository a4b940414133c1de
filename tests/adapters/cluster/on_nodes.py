"""Run by two torchrun agents. Rank 1 fails once, and only its own agent counts that restart."""

import os
import time
from pathlib import Path

from fedcore import get_platform
from fedcore.ports.executor import ClusterInfo
from fedcore_adapters.distributed.rendezvous import Rendezvous

rank, addresses = get_platform().get_distributed_addresses()
restarted = Path("failed").exists()
cluster = ClusterInfo(roster=(), cohort=1, rank=rank, addresses=addresses)
link = Rendezvous(cluster, None, 120).link(1 - rank)
if not restarted:
    if rank == 0:
        Path("linked").touch()
        time.sleep(600)
    while not Path("linked").exists():
        time.sleep(0.05)
    Path("failed").touch()
    os._exit(1)
link.listen(int, lambda message: None)
link.close()
Path(f"met-after-{os.environ['TORCHELASTIC_RESTART_COUNT']}").touch()
