"""Both ends of real gloo links in one process, which test_distributed.py runs in a sandbox."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor

from fedcore.errors import RunFailed
from fedcore.ports.executor import ClusterInfo
from fedcore_adapters.distributed.rendezvous import Rendezvous

TIMEOUT = 4


def rendezvous(rank, port):
    venue = ClusterInfo(roster=[0], cohort=1, rank=rank, addresses=[f"127.0.0.1:{port}"] * 2)
    found = Rendezvous(venue, None, TIMEOUT)
    found._prefix = "test"  # Two real ranks would each count from zero.
    return found


def pair(port):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda rank: rendezvous(rank, port).link(1 - rank), (0, 1)))


def an_idle_link_outlives_the_timeout():
    ends, heard = pair(29600), queue.Queue()
    for end in ends:
        end.listen(str, heard.put)
    time.sleep(1.5 * TIMEOUT)
    ends[1].send_message("still here")
    assert heard.get(timeout=60) == "still here"
    for end in ends:
        end.close()


def silence_is_death():
    (leader, _frozen), heard = pair(29601), queue.Queue()
    leader.listen(str, heard.put)
    assert "Rank 1 died or cannot be reached" in str(heard.get(timeout=60))
    leader.close()


def a_rank_that_never_comes_is_named():
    try:
        rendezvous(0, 29602).link(1)
    except RunFailed as error:
        assert "could not meet rank 1 at 127.0.0.1:29602" in str(error)
    else:
        raise AssertionError("It met nobody.")


with ThreadPoolExecutor(3) as pool:
    cases = (an_idle_link_outlives_the_timeout, silence_is_death, a_rank_that_never_comes_is_named)
    list(pool.map(lambda case: case(), cases))
