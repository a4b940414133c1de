"""A policy at work in one run: whether the run fits, whether a turn may run, and what may leave."""

import logging
import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs
from torch import Tensor
from torch.utils.data import DataLoader

from fedcore.errors import FedcoreWarning, InvalidInput, PolicyRefused
from fedcore.formats import identifier_of
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Broadcast, Kind, Notice, Outcome
from fedcore.ports.stage import Capability, Stage, capabilities_of
from fedcore.privacy.site import BudgetSpent, SitePrivacy, invited_threshold
from fedcore.training import LocalSGD
from fedcore.work import length_of
from fedcore_adapters.http.site.audit import AuditLog
from fedcore_adapters.http.site.offer import SiteSetup
from fedcore_adapters.http.site.policy import LOCAL_MECHANISMS, Requirement, same_value

WITHHELD = "the reason stays at the site, whose own log has it"

_log = logging.getLogger(__name__)
_LONGEST_VALUE = 200


class SiteRetired(PolicyRefused):
    """The run fits, but the site has given all that it may."""


class PolicyGuard:
    def __init__(
        self, own: SiteSetup, setup: WorkerConfig, audit: AuditLog, state_dir: Path | None
    ) -> None:
        """Raises `PolicyRefused` if the run does not fit. `self.setup` is what may be run."""
        self.policy = policy = own.policy
        self._own = own
        self._audit = audit
        self._shown: dict[str, Any] = {}
        weighs_rows = setup.terms.client_metrics
        policy.check_columns(own.columns)
        policy.check_rows(length_of(own.data.train))
        required = {}
        for each in policy.require:
            if each.name in LOCAL_MECHANISMS:
                required[each.name] = each.epsilon, each.delta
            else:
                _check_shared_mechanism(each, setup.terms.stages)
        self._privacy = SitePrivacy(setup, state_dir, own=policy.privacy, required=required)
        self.spent = self._privacy.spent()
        """The ledger's account of each local mechanism in force."""
        setup = self._privacy.setup
        terms = setup.terms
        self.noised = Capability.NOISES in capabilities_of(*terms.stages)
        """A local mechanism is in force, be it the site's own or the run's."""
        self.shares_errors = policy.share_errors and not self.noised
        self.hides_counts = self.noised and not terms.client_metrics
        small = {
            split: None
            for split in ("val", "test")
            if self.hides_counts or not self._large_enough(getattr(own.data, split))
        }
        self.data = structs.replace(own.data, **small)
        if policy.require:  # No mechanism covers it.
            terms = structs.replace(terms, dynamic_state=False)
        if self.hides_counts:
            claimed = policy.public_rows if weighs_rows else 1
            # Under a limit, whether a turn fails would tell how many rows there are.
            terms = structs.replace(terms, claimed_examples=claimed, max_examples=sys.maxsize)
        clients = dict.fromkeys(setup.clients or (), self.data)
        self.setup = structs.replace(setup, clients=clients, terms=terms)
        if self.hides_counts and weighs_rows and policy.public_rows == 1:
            message = (
                "This site's privacy hides its count of rows, and the run weighs updates by "
                "theirs, so its update weighs as one row. Set public_rows in its policy."
            )
            warnings.warn(FedcoreWarning(message, "site-weight"), stacklevel=1)

    def check_config(self, config: Mapping[str, Any]) -> None:
        """Refuse it, or else show the steward what is new in it."""
        own = self._own.own_config
        changed = {k: v for k, v in config.items() if not (k in own and same_value(v, own[k]))}
        self.policy.check_config(changed)
        self._check_rows_seen(config)
        if (shown := plain_config(changed)) != self._shown:
            self._shown = shown
            said = (f"{k}={v}{f' (here {own[k]})' if k in own else ''}" for k, v in shown.items())
            _log.info("The coordinator sets %s.", ", ".join(said) or "no config")

    def excuse(self, kind: Kind) -> str | None:
        """Why a test is not run. A test of the starting model is one more than the turns."""
        most = self.policy.max_turns
        if kind == "test" and most is not None and self._audit.turns[kind] > most:
            return str(PolicyRefused("max_turns", f"the site has run its {most + 1} tests."))
        return None

    def begin(self, kind: Kind, notes: dict[int, bytes], broadcast: Broadcast) -> dict[int, bytes]:
        """Count and pay for a turn, durably, before it runs. Returns the notes to run it with."""
        if kind == "ask":
            self._check_invitation(notes)
            return notes
        if kind == "train":
            if (most := self.policy.max_turns) is not None and self._audit.turns[kind] >= most:
                raise SiteRetired("max_turns", f"the site has taken its {most} turns.")
            notes = self._charge(notes, broadcast)
            self.spent = self._privacy.spent()
        self._audit.begin_turn(kind, self.in_force(broadcast.round, broadcast.config))
        return notes

    def released(self, kind: Kind, outcome: Outcome) -> Outcome:
        """All of the outcome that may leave."""
        if outcome.refused and not self.noised:
            raise PolicyRefused(outcome.refused, outcome.problem.partition(": ")[2])
        if not self.shares_errors:
            codes = () if self.noised else dict.fromkeys(each.code for each in outcome.notices)
            outcome = structs.replace(
                outcome,
                problem=outcome.problem and WITHHELD,
                notices=tuple(
                    Notice(code, f"It has the warning {code}; {WITHHELD}.") for code in codes
                ),
            )
        if self.noised:
            status = "done" if outcome.status == "done" else "failed"
            outcome = structs.replace(outcome, status=status, unchanged=False, dynamic=None)
        if outcome.status != "done" or kind == "ask":
            return outcome
        if kind == "test":
            large = {s: n for s, n in outcome.examples.items() if n >= self.policy.min_cell}
            metrics = {s: named for s, named in outcome.metrics.items() if s in large}
            return structs.replace(outcome, examples=large, metrics=metrics)
        if self.hides_counts:
            claimed = self.setup.terms.claimed_examples
            return structs.replace(outcome, examples={"train": claimed}, metrics={})
        if self.setup.terms.client_metrics:  # A task may have used fewer rows than the site has.
            self.policy.check_rows(outcome.examples["train"])
        return outcome

    def in_force(self, round: int, config: Mapping[str, Any]) -> dict[str, Any]:
        """For the audit log."""
        return {
            "round": round,
            "config": plain_config(config),
            "stages": self.stages(),
            "privacy": self.spent,
        }

    def stages(self, without: Sequence[type[Stage]] = ()) -> list[str]:
        """Each stage that runs at the site, with its settings."""
        hidden = (Stage, *without)  # A bare `Stage` stands for one that has no client half.
        halves = (stage for stage in self.setup.terms.stages if type(stage) not in hidden)
        return [
            f"{identifier_of(type(stage))}("
            + ", ".join(f"{key}={value!r}" for key, value in stage.settings().items())
            + ")"
            for stage in halves
        ]

    def turns_taken(self) -> int:
        return self._audit.turns["train"]

    def _charge(self, notes: dict[int, bytes], broadcast: Broadcast) -> dict[int, bytes]:
        try:
            return self._privacy.charge(notes, broadcast)
        except BudgetSpent as error:
            raise SiteRetired(error.rule, error.message) from None
        except PolicyRefused:
            raise
        except InvalidInput as error:
            _log.warning("%s", error)  # Its text may hold a count, and so stays here.
            rule = "privacy" if self.policy.privacy else "require"
            raise PolicyRefused(rule, "the site cannot protect this turn as it must.") from error

    def _check_invitation(self, notes: Mapping[int, bytes]) -> None:
        """The threshold that counts is the one in each round's invitation."""
        for required in self.policy.require:
            for threshold in map(invited_threshold, notes.values()):
                _check_threshold(required, threshold)

    def _check_rows_seen(self, config: Mapping[str, Any]) -> None:
        """One step on a small batch gives those rows away, however many the site has."""
        task, rows, least = self._own.task, self.data.train, self.policy.min_rows
        if self.noised or not isinstance(task, LocalSGD):
            return
        steps, size = config.get("steps", task.steps), config.get("batch_size", task.batch_size)
        size = (rows.batch_size or 1) if isinstance(rows, DataLoader) else size
        counts = [each for each in (steps, size) if isinstance(each, int | float)]
        if len(counts) == 2 and math.prod(each // 1 for each in counts) < least:
            raise PolicyRefused("min_rows", f"steps={steps} may see fewer than {least} rows here.")

    def _large_enough(self, rows: Any) -> bool:
        return (length_of(rows) or 0) >= self.policy.min_cell


def plain_config(config: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return f"a tensor of shape {list(value.shape)}"
        if isinstance(value, int | float | None):
            return value
        return (value if isinstance(value, str) else repr(value))[:_LONGEST_VALUE]

    return {str(key): plain(value) for key, value in config.items()}


def _check_shared_mechanism(required: Requirement, stages: Sequence[Stage]) -> None:
    """These have a client half, `Masking` or `Clip`, and leave the rest to the coordinator."""
    names = [identifier_of(type(stage)) for stage in stages]
    if required.name == "CentralDP":
        if "Clip" not in names:
            raise PolicyRefused("require", "the run has no CentralDP.")
        return
    if "Masking" not in names:
        raise PolicyRefused("require", "the run has no SecureAggregation.")
    if names.index("Masking") != len(names) - 1:
        raise PolicyRefused("require", "a stage comes after the masks of SecureAggregation.")
    _check_threshold(required, stages[-1].settings()["count"])


def _check_threshold(required: Requirement, threshold: int | None) -> None:
    if threshold is not None and threshold < (least := required.threshold or 0):
        raise PolicyRefused(
            "require", f"SecureAggregation has a threshold of {threshold}, and needs {least}."
        )
