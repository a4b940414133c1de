"""Which sites are there, and when to stop waiting for one. There is no I/O and no clock here."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec import Struct

from fedcore.clients import ClientId
from fedcore.errors import RunFailed

_OBJECTIONS_SHOWN = 10


class Timing(Struct, frozen=True, kw_only=True):
    heartbeat: float
    patience: float
    wait: float | None


@dataclass(slots=True)
class SiteStatus:
    process: str | None = None
    """The process that joined last, if any has."""
    heard: float = -math.inf
    expected: float = -math.inf
    """When it was added to a run under way. It gets its full time from then on."""
    left: bool = False
    objection: str | None = None
    refusal: str | None = None
    """It has "declined" or "retired", and gets no more assignments."""


class Liveness:
    """A site's silence counts only up to the last time that any site was heard.

    So when the coordinator's own link fails, or everyone goes home, no site is blamed for it:
    the round stands still, and all get their full time again once the first one is back.
    """

    def __init__(
        self,
        roster: Iterable[ClientId],
        timing: Timing,
        client_timeout: float | None,
        admits: Callable[[ClientId], bool],
        now: float,
    ) -> None:
        self.sites = {client: SiteStatus() for client in roster}
        self._timing = timing
        self._admits = admits
        turn = math.inf if client_timeout is None else client_timeout + 2 * timing.heartbeat
        self._silence = min(timing.patience, turn)
        self._resumed = now
        self._last_heard = -math.inf
        self._last_attended = now + timing.patience

    def hear(self, site: SiteStatus, now: float) -> None:
        if site.refusal:  # It only waits for the end, and is no sign that others could work.
            site.heard = now
            return
        if now - self._last_heard > self._silence:
            self._resumed = now
        site.heard = self._last_heard = self._last_attended = now

    def present(self, now: float) -> list[ClientId]:
        return [client for client in self.sites if self._is_present(client, now)]

    def gathering(self, now: float) -> bool:
        """Whether the run waits for some site's first call, or for anyone to be there at all."""
        if not self._anyone_works(now):
            return True
        return self._last_heard - self._resumed <= self._timing.patience and any(
            site.process is None and self._may_work(client) for client, site in self.sites.items()
        )

    def attended(self, now: float) -> bool:
        """Whether anyone is there. Raises once no one has been for longer than `wait`."""
        if self._anyone_works(now):
            self._last_attended = now
            return True
        if not any(map(self._may_work, self.sites)):
            return False
        if self._timing.wait is not None and now - self._last_attended > self._timing.wait:
            came = self._last_heard > -math.inf
            what = "All sites are gone, and none came back" if came else "No site joined"
            raise RunFailed(
                f"{what} within wait={self._timing.wait:g} seconds. Start the sites, and run "
                f"again to go on from the last completed round.{self.objections()}"
            )
        return False

    def absence(self, client: ClientId, attended: bool) -> str | None:
        """Why the site is no longer waited for, if it is not."""
        site = self.sites[client]
        if not self._admits(client):
            return "the site's token is revoked"
        if site.refusal:
            return f"the site has {site.refusal}. {site.objection}"
        if not attended:
            return None
        if site.left:
            return "the site left"
        silent = self._last_heard - max(site.heard, site.expected, self._resumed)
        if site.process is not None:
            gone = silent > self._silence
            return f"timed out: the site was silent for {silent:.0f} seconds" if gone else None
        if silent <= self._timing.patience:
            return None
        return (
            f"the site cannot join: {site.objection}" if site.objection else "the site never joined"
        )

    def reason_to_end(self, quorum: int) -> str | None:
        """If sites have retired, and too few are left. Raises if they only declined."""
        refusals = [site.refusal for site in self.sites.values() if site.refusal]
        anyone = any(map(self._may_work, self.sites))
        if anyone and (not refusals or len(self.sites) - len(refusals) >= quorum):
            return None
        if "retired" in refusals:
            too_few = f"too few sites are left for the quorum of {quorum}, since others retired"
            return too_few if anyone else "every site has retired or declined"
        raise RunFailed(
            f"So many sites have declined that quorum={quorum} cannot be met.{self.objections()}"
            if anyone
            else f"Every site has declined the run, or is revoked.{self.objections()}"
        )

    def objections(self) -> str:
        said = [(name, site.objection) for name, site in self.sites.items() if site.objection]
        return "".join(f" Site {name!r}: {text!r:.500}" for name, text in said[:_OBJECTIONS_SHOWN])

    def _may_work(self, client: ClientId) -> bool:
        return not self.sites[client].refusal and self._admits(client)

    def _anyone_works(self, now: float) -> bool:
        return any(self._is_present(name, now) and self._may_work(name) for name in self.sites)

    def _is_present(self, client: ClientId, now: float) -> bool:
        site = self.sites[client]
        return not site.left and now - site.heard <= self._silence and self._admits(client)
