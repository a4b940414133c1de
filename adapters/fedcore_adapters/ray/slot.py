"""One worker's place in the run: a thread that feeds an actor, and replaces it when it is lost.

Whose fault is a death? Ray also ends actors for its own reasons, and blaming a client for one of
those would change the model. So the job first runs again whole, and a client is left out only if
a second worker dies in its turn, on a node that is still there.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedcore.errors import RunFailed
from fedcore.ports.jobs import Progress, Result
from fedcore.work.failures import timed_out
from fedcore_adapters.ray.actor import Began, Calling
from fedcore_adapters.ray.desk import Desk, Ticket
from fedcore_adapters.ray.freight import from_array

_TICK = 0.2
"""Ray has no wait that another thread can end, so a wait looks up this often."""
_GRACE = 1.0
"""How long an abandoned job may go on before its actor is replaced, which takes longer."""
_MAX_LOSSES = 5
"""In a row: of one slot's actors as they start, or of one job's with no client to blame."""


class _GaveUp(Exception):
    """A wait was ended on purpose."""


class Slot:
    def __init__(
        self, desk: Desk, launch: Callable[[], tuple[Any, Any]], timeout: float | None
    ) -> None:
        """`launch` returns a new actor, and the reference to its `start`."""
        self.ready = False
        self._desk = desk
        self._launch = launch
        self._timeout = timeout
        self._actor: Any = None
        self._node = ""
        self._position: int | None = None
        self._deadline = math.inf

    def run(self) -> None:
        try:
            self._replace()
            while ticket := self._desk.claim():
                if not self._attempt(ticket):
                    self._replace()
                del ticket  # Its parcels should not outlive the round while this slot idles.
        except Exception as error:
            self._desk.news.put(error)
        finally:
            self._kill()

    def _replace(self) -> None:
        """While the cluster has no room for the new actor, the other slots do the work."""
        for _ in range(_MAX_LOSSES):
            self._kill()
            self._actor, started = self._launch()
            try:
                self._node = self._await(started)
            except RayTaskError as error:
                raise RunFailed(
                    "A Ray worker cannot load the task, the model or the data. Every node needs "
                    "the same packages, and your own modules: install them, or connect with "
                    f"ray.init(runtime_env={{'working_dir': '.'}}).\n{error}"
                ) from error
            except RayError as error:
                loss = error
            else:
                self.ready = True
                return
        raise RunFailed(f"{_MAX_LOSSES} Ray workers in a row died as they started: {loss}")

    def _attempt(self, ticket: Ticket) -> bool:
        """Finish the job or put it back, and say whether the actor can go on."""
        try:
            self._desk.news.put((ticket, self._perform(ticket)))
            return True
        except RayTaskError as error:
            raise RunFailed(f"A Ray worker failed outside any client's turn.\n{error}") from error
        except RayError as error:
            self._lost(ticket, error)
        except _GaveUp:
            self._kill()
            # A node that lost power is as silent as a client that hangs.
            if self._timeout is not None and not ticket.abandoned and self._node_lives():
                self._blame(ticket, timed_out(self._timeout))
        self._desk.post(ticket, first=True)
        return False

    def _perform(self, ticket: Ticket) -> Result:
        self._position, self._deadline = None, math.inf
        traced = ticket.losses > 0 or self._timeout is not None
        weights, broadcast = ticket.weights, ticket.broadcast
        reply = self._actor.perform.remote(
            ticket.job, traced, (weights.key, broadcast.key), weights.ref, broadcast.ref
        )
        while True:
            for notice in self._await(reply, ticket):
                if isinstance(notice, Began):
                    self._position = notice.position
                elif isinstance(notice, Calling):
                    allowed = self._timeout if notice.under_way else None
                    self._deadline = time.monotonic() + (allowed or math.inf)
                elif isinstance(notice, Progress):
                    self._desk.news.put((ticket, notice))
                else:
                    return cast(Result, from_array(notice, Result))
            reply = self._actor.news.remote()

    def _await(self, ref: Any, ticket: Ticket | None = None) -> Any:
        while not self._desk.closed.is_set() and time.monotonic() < self._deadline:
            if ticket is not None and ticket.abandoned:
                self._deadline = min(self._deadline, time.monotonic() + _GRACE)
            with suppress(GetTimeoutError):
                return ray.get(ref, timeout=_TICK)
        raise _GaveUp

    def _lost(self, ticket: Ticket, error: RayError) -> None:
        self._kill()
        ticket.losses += 1
        if ticket.losses > 1 and self._node_lives():
            self._blame(ticket, f"its worker died: {error}")
        if ticket.losses > _MAX_LOSSES:
            raise RunFailed(
                f"{ticket.losses} Ray workers were lost on one job, through no client's fault. "
                f"Check the nodes' memory. The last error was: {error}"
            ) from error

    def _blame(self, ticket: Ticket, problem: str) -> None:
        if self._position is not None and ticket.job.assignments[self._position].excuse is None:
            ticket.job = ticket.job.excusing(self._position, problem)
            ticket.losses = min(ticket.losses, 1)

    def _node_lives(self) -> bool:
        """Ask the node itself: `ray.nodes()` lists a dead one as alive for some seconds more."""
        there: Any = NodeAffinitySchedulingStrategy(self._node, soft=False)
        probe = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(lambda: True)
        try:
            return bool(self._await(probe.remote()))
        except RayError:
            return False

    def _kill(self) -> None:
        self.ready, self._deadline = False, math.inf
        if self._actor is not None and ray.is_initialized():
            ray.kill(self._actor)
        self._actor = None
