"""Where sites wait for a run: the app is up before a run opens, and after it has closed."""

import threading

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput
from fedcore_adapters.http.bell import Bell
from fedcore_adapters.http.coordinator.queues import join_first
from fedcore_adapters.http.coordinator.session import SiteSession
from fedcore_adapters.http.protocol import RunEnded


class SessionRegistry:
    def __init__(self) -> None:
        self.session: SiteSession | None = None
        self._lock = threading.Lock()
        self._bells: dict[ClientId, Bell] = {}
        self._end: RunEnded | None = None
        self._told: dict[ClientId, str] = {}

    def open(self, session: SiteSession) -> None:
        with self._lock:
            if self.session is not None:
                raise InvalidInput("This Coordinator is in use by another run. Make one for each.")
            self.session, self._end = session, None
            bells, self._bells = self._bells, {}
        for bell in bells.values():
            bell.ring()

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
        self, client: ClientId, process: str, bell: Bell | None
    ) -> SiteSession | RunEnded | None:
        """The open run; or the last one's end, for a site that missed it; or else wait."""
        with self._lock:
            session = self.session
            if session is not None and not (session.end and client in session.queues.departed()):
                return session
            if self._end is not None and self._told.setdefault(client, process) == process:
                return self._end
            if bell is not None:
                self._bells[client] = bell
            return None
