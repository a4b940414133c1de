"""A site and its coordinator: hear of a run, join or decline it, and wait for the next."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from msgspec import Struct, structs

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput, RunFailed
from fedcore.weights import Weights
from fedcore_adapters.http.protocol import Join, RequestRejected, RunEnded, RunInfo, Status, Wait
from fedcore_adapters.http.site.offer import SiteSetup
from fedcore_adapters.http.site.runner import SiteConfig, SiteRunner
from fedcore_adapters.http.site.transport import CoordinatorLost, HttpTransport
from fedcore_adapters.http.site.turns import LEAVING_SECONDS, RunDeclined, TurnTaker
from fedcore_adapters.http.spool import outcome_of

_log = logging.getLogger(__name__)
_ASKING_AGAIN_SECONDS = 0.5
_NEWS = RunInfo | Wait | RunEnded


class Participation(Struct, frozen=True, kw_only=True):
    """What became of a site's part in one run, as `join` returns it."""

    client: ClientId | None
    """The site's name, or `None` if the run was over before the site came."""
    rounds: int
    """The rounds that the run completed."""
    reason: str
    """Why the run ended, as in a federation's result, or else "retired" or "dry run". At a standing
    site it may also be "declined" or "failed"."""
    weights: Weights | None
    """The run's final weights as a state dict, if the site was there at its end."""
    stored: Weights | None = None
    """`weights` as the run stores them, with each tied tensor once."""
    problem: str = ""
    """Why the site retired or declined."""
    description: dict[str, Any] = {}
    """The coordinator's `description` of the run."""
    summary: dict[str, str] = {}
    """In words, what the site "reads", "runs" and "sends" in this run, and its "privacy"."""


_NO_PART = Participation(client=None, rounds=0, reason="", weights=None)


class SiteClient:
    def __init__(self, transport: HttpTransport, runner: SiteRunner, site: SiteConfig) -> None:
        self._transport = transport
        self._runner = runner
        self._site = site
        self._turns = TurnTaker(transport, runner, site)
        self._part = _NO_PART
        """What is known so far of the current run."""
        self._own: SiteSetup | None = None
        self._session: str | None = None
        self._joined = False

    async def take_part(
        self, *, standing: bool | Callable[[Participation], object], dry_run: bool
    ) -> Participation:
        try:
            if standing is not False and not dry_run:
                return await self._stand(standing)
            part = await self._next_run(standing=standing is not False, dry_run=dry_run)
        except RunDeclined as declined:
            raise declined.error from declined.error.__cause__
        except RequestRejected as rejection:
            raise InvalidInput(f"The coordinator refuses this site. {rejection}") from None
        finally:
            await self._leave()
            self._turns.thread.shutdown(wait=False)
        if part.reason == "failed":
            raise RunFailed("The run failed at the coordinator. Its log says why.")
        return part

    async def _stand(self, stays: bool | Callable[[Participation], object]) -> Participation:
        while True:
            try:
                part = await self._next_run(standing=True, dry_run=False)
            except RunDeclined as declined:
                _log.warning("Declined the run: %s", declined.error)
                part = structs.replace(self._part, reason="declined", problem=str(declined.error))
            except CoordinatorLost as lost:
                if stays is not True:
                    raise
                _log.warning("%s This standing site goes on waiting.", lost)
                part, self._session = _NO_PART, None
            await self._leave()
            if callable(stays) and not await self._turns.in_thread(stays, part):
                return part
            del part  # The wait may be long, and needs no weights.
            self._transport.rename()

    async def _next_run(self, *, standing: bool, dry_run: bool) -> Participation:
        past, self._part = self._session, _NO_PART
        while True:
            answer = await self._transport.poll("terms", None, _NEWS, standing=standing)
            if isinstance(answer, RunEnded):
                if self._joined or not (standing or dry_run):
                    return self._ended(answer, None)
                self._transport.rename()
            elif isinstance(answer, RunInfo) and answer.session == past:
                await anyio.sleep(_ASKING_AGAIN_SECONDS)
            elif isinstance(answer, RunInfo):
                await self._review(answer, standing=standing, dry_run=dry_run)
                if dry_run:
                    return structs.replace(self._part, reason="dry run")
                try:
                    await self._join(answer)
                    return self._ended(*await self._turns.until_the_end(answer))
                except RequestRejected as rejection:
                    if rejection.status != Status.JOIN_FIRST:
                        raise

    async def _review(self, info: RunInfo, *, standing: bool, dry_run: bool) -> None:
        """Build the site's side of the run, and check the run against it."""
        runner, in_thread, shared = self._runner, self._turns.in_thread, False
        self._transport.agree(info)
        self._session = info.session
        self._part = structs.replace(_NO_PART, client=info.client, description=info.description)
        try:
            if self._own is None or not runner.is_open_for(info):
                await in_thread(runner.close)
                self._own = await in_thread(self._site.setup, info.client, info.description)
            shared = self._own.policy.share_errors  # An error of `setup` may always quote data.
            summary = await in_thread(runner.review, info, self._own)
            self._part = structs.replace(self._part, summary=summary)
            if not dry_run:
                await in_thread(runner.open)
        except Exception as error:
            if not dry_run:
                shared = shared and isinstance(error, InvalidInput)
                await self._turns.object_to(info, error, shared=shared, final=standing)
            raise RunDeclined(error) from None

    async def _join(self, info: RunInfo) -> None:
        summary, policy = self._part.summary, self._runner.guard.policy.settings()
        await self._transport.post("join", Join(info.session), **summary, policy=policy)
        self._joined = True
        _log.info("Joined as %r.", info.client)
        for topic, text in summary.items():
            _log.info("  %s: %s", topic, text)

    def _ended(self, end: RunEnded, stored: Weights | None) -> Participation:
        retired = self._turns.retired if self._joined and end.reason != "failed" else None
        return structs.replace(
            self._part,
            description=end.description or self._part.description,
            rounds=end.rounds,
            reason="retired" if retired else end.reason,
            problem=str(retired or ""),
            stored=stored,
            weights=stored and self._runner.state_dict(stored),
        )

    async def _leave(self) -> None:
        with anyio.CancelScope(shield=True):
            closing = self._turns.thread.submit(self._runner.forget)
            if self._joined:
                with anyio.move_on_after(LEAVING_SECONDS), suppress(Exception):
                    await self._transport.post_once("leave", None)
            self._joined, self._own = False, None
            await outcome_of(closing)
