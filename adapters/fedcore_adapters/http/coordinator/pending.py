"""One assignment on its way to a site and back, and the checks on what comes back."""

import time
from dataclasses import dataclass

from fedcore.clients import ClientId
from fedcore.errors import InvalidUpdate
from fedcore.ports.executor import ProtocolConfig
from fedcore.ports.jobs import Kind, Notice, Outcome
from fedcore.work import checked_count
from fedcore_adapters.http.limits import Limits
from fedcore_adapters.http.protocol import SiteAssignment, SiteReport
from fedcore_adapters.http.spool import Cursor, Spool

_SPLITS: dict[Kind, set[str]] = {"train": {"train"}, "test": {"val", "test"}, "ask": set()}
_AT_THE_SITE = b"\x01"


@dataclass(slots=True, frozen=True)
class PartialUpload:
    name: str
    """Chosen by the site. A site that restarts makes other bytes, under another name."""
    size: int
    spool: Spool


@dataclass(slots=True, eq=False)
class PendingAssignment:
    job: int
    client: ClientId
    message: SiteAssignment
    started: float = 0.0
    """When the site first got the assignment, in seconds since the epoch."""
    moved: float | None = None
    """When the assignment or its tensors last travelled, on the monotonic clock."""
    logged: int = 0
    upload: PartialUpload | None = None
    outcome: Outcome | None = None
    tensors: Cursor | None = None

    def judge(
        self, report: SiteReport, size: int, terms: ProtocolConfig, limits: Limits
    ) -> Outcome:
        """The outcome that a report with `size` bytes of tensors claims, or `InvalidUpdate`."""
        kind = self.message.kind
        if report.status != "done":
            status = report.status if kind == "train" else "failed"
            return Outcome(client=self.client, status=status, problem=report.problem)
        _check_numbers(report, kind, terms, limits)
        if bool(size) != (kind == "train"):
            raise InvalidUpdate("it has tensors that no one asked for" if size else "it is empty")
        metrics, examples = report.metrics, report.examples
        if kind == "train" and not terms.client_metrics:
            metrics, examples = {}, {"train": min(examples["train"], 1)}
        return Outcome(
            client=self.client,
            metrics=metrics,
            examples=examples,
            size=size,
            state=report.state if kind == "train" else None,
            memory=_AT_THE_SITE if report.remembers else None,
            reply=report.reply if kind == "ask" else b"",
            testable=report.testable,
            dynamic=report.dynamic,
            unchanged=report.unchanged,
            notices=tuple(
                Notice(c, f"At the site {self.client!r}: {m}", s) for c, m, s in report.notices
            ),
            started=self.started,
            seconds=time.time() - self.started,
        )

    def refuse(self, error: InvalidUpdate) -> Outcome:
        if self.message.kind == "train":
            return Outcome(client=self.client, status="rejected", problem=str(error))
        return self.fail(f"the site's answer was refused: {error}")

    def fail(self, problem: str, *, absent: bool = False) -> Outcome:
        return Outcome(client=self.client, status="failed", problem=problem, absent=absent)


def _check_numbers(report: SiteReport, kind: Kind, terms: ProtocolConfig, limits: Limits) -> None:
    if stray := (report.metrics.keys() | report.examples.keys()) - _SPLITS[kind]:
        raise InvalidUpdate(f"it reports on the split {min(stray)!r:.50} in answer to {kind!r}")
    for split in ("train",) if kind == "train" else report.metrics:
        if split not in report.examples:
            raise InvalidUpdate(f"it has no example count for {split!r}")
    for count in report.examples.values():
        checked_count(count, terms.max_examples)
    for named in report.metrics.values():
        if len(named) > limits.metrics:
            raise InvalidUpdate(
                f"it has {len(named):,} metrics, over Limits.metrics={limits.metrics:,}"
            )
