"""The run that is open, if one is: the app is up before a run opens, and after it has closed."""

import threading

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput
from fedcore.executors import Wakeup
from fedcore_adapters.http.coordinator.queues import join_first
from fedcore_adapters.http.coordinator.session import SiteSession
from fedcore_adapters.http.protocol import RunEnded


class SessionRegistry:
    def __init__(self) -> None:
        self.session: SiteSession | None = None
        self._lock = threading.Lock()
        self._wakeups: dict[ClientId, Wakeup] = {}
        self._end: RunEnded | None = None
        self._told: dict[ClientId, str] = {}

    def open(self, session: SiteSession) -> None:
        with self._lock:
            if self.session is not None:
                raise InvalidInput("This Coordinator is in use by another run. Make one for each.")
            self.session, self._end = session, None
            wakeups, self._wakeups = self._wakeups, {}
        for wakeup in wakeups.values():
            wakeup.set()

    def close(self, session: SiteSession) -> None:
        with self._lock:
            if self.session is session:
                self.session, self._end = None, session.end
                self._told = session.queues.departed()

    def current(self) -> SiteSession:
        if (session := self.session) is None:
            raise join_first()
        return session

    def enter(
        self, client: ClientId, process: str, wakeup: Wakeup | None, *, standing: bool
    ) -> SiteSession | RunEnded | None:
        """The open run; or the last one's end, for a site that missed it; or else wait."""
        with self._lock:
            session = self.session
            if standing and session is not None and not session.queues.is_member(client):
                session = None
            if session is not None and not (session.end and client in session.queues.departed()):
                return session
            if self._end is not None and self._told.setdefault(client, process) == process:
                return self._end
            if wakeup is not None:
                self._wakeups[client] = wakeup
            return None
