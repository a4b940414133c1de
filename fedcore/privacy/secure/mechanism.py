"""Secure aggregation in a federation: the setting, and the stage that carries the protocol."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from msgspec import Struct, msgpack, structs

from fedcore.clients import ClientId
from fedcore.errors import InvalidInput, InvalidUpdate, RoundAborted
from fedcore.formats import identifier
from fedcore.ports.plan import Plan
from fedcore.ports.stage import (
    Capability,
    ClientContext,
    InteractiveStage,
    ServerContext,
    Total,
    Update,
)
from fedcore.privacy.compatibility import refuse, require, require_plain_sum
from fedcore.privacy.secure.client import Participant
from fedcore.privacy.secure.fixedpoint import FixedPoint, word_count
from fedcore.privacy.secure.server import Aggregation, MessagesByParty
from fedcore.privacy.secure.sizing import TOLERATED, abort_chance
from fedcore.settings.checks import make_plain, number, whole_number
from fedcore.weights import Layout, Specs, TensorSpec

WORDS = "masked"
_MOST_NEIGHBOURS = 1000


class SecureAggregation(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Lets the server learn the sum of a round's updates, and no single one.

    Clients add masks that cancel in the sum, and share the keys to them so that the round survives
    dropouts. It works the same in simulation and over HTTP, where every site needs the `privacy`
    extra. If fewer than `threshold` clients of a group remain in any phase, or dropouts split the
    circle of clients, the round keeps the old model, and `RoundCompleted.skipped` says why.

    Values travel as 64-bit fixed point, so an upload is 8 bytes a parameter. The point is placed so
    that the sum cannot overflow even if every client is at both `max_value` and `max_examples`.
    With the defaults, 29 bits follow it for 16 clients and 23 for 1,000; settings that leave fewer
    than 16 are refused. Rounding is towards zero, after weighting by examples. Most of the time
    goes into masks, and grows with parameters times cohort times group.

    - An update beyond a limit is never saturated. Its client withholds it, and `UpdateRejected`
      names the tensor and the limit. A client with no examples is rejected too, since it would hide
      no one.
    - Integer buffers are not updated, because their maximum is not a sum.
    - Other stages' extras, such as SCAFFOLD's control variates, are masked with the update. Their
      floats may reach `max_value * max_examples`, and their integers are summed exactly.
    - Robust rules, `FedBuff`, `FedDyn`, `QFedAvg` and `compression=` need single updates, and raise
      `UnsoundMix`.
    """

    threshold: int | float | None = None
    """How many of a group must stay to the end of the round: a count of at least 2, or a float for
    a fraction of the group. The default is a majority."""
    neighbours: int | None = None
    """An even number of others with whom each client forms a group, so that its work stops growing
    with the cohort. The default is everyone. Set this, or `dropout`, above about 100 clients a
    round.

    Small groups abort more rounds: with 8 neighbours among 1,000 clients, of whom 10% drop out,
    about 3 in 10. They are also easier to fill with clients that collude, so give more neighbours,
    or a count as `threshold`, if you expect those.
    """
    max_value: float = 1000.0
    """The largest change of any one weight in a client's update."""
    max_examples: int = 1_000_000
    """The most examples that one client may have."""
    dropout: float | None = None
    """The share of clients that may leave in a round. It sets `neighbours` to the fewest with which
    at most 1 round in 1,000 is aborted, if clients drop out independently. If no number will do, or
    the `neighbours` that you give are too few, the federation is refused. With the default
    threshold, it takes:

    | Cohort | 5% drop out | 10% | 20% | 30% |
    | --- | --- | --- | --- | --- |
    | 100 | 10 | 16 | 36 | 88 |
    | 1,000 | 12 | 20 | 46 | 112 |
    | 10,000 | 14 | 24 | 56 | 138 |
    """

    def __post_init__(self) -> None:
        make_plain(self)
        if isinstance(self.threshold, Integral):
            whole_number("threshold", self.threshold, at_least=2)
        elif self.threshold is not None:
            number("A threshold that is not a count", self.threshold, above=0, at_most=1)
        if (
            self.neighbours is not None
            and whole_number("neighbours", self.neighbours, at_least=2) % 2
        ):
            raise InvalidInput(f"neighbours must be even, not {self.neighbours}.")
        if self.dropout is not None:
            number("dropout", self.dropout, above=0, below=1)
        number("max_value", self.max_value, above=0)
        whole_number("max_examples", self.max_examples, at_least=1)

    def adapt(self, plan: Plan) -> Plan:
        """Add masking to a plan. The engine calls this."""
        name = "SecureAggregation"
        require(name, "cryptography")
        if plan.masking:
            raise refuse(name, "another SecureAggregation", "an update is masked once. Keep one")
        require_plain_sum(name, plan)
        if plan.compression:
            raise refuse(
                name,
                f"compression ({type(plan.compression[0]).__name__})",
                "masks cancel only if all clients send every value in one encoding, which rules "
                "out sparsity and scales of their own. Leave out compression=",
            )
        counted = isinstance(self.threshold, Integral)
        stage = Masking(
            count=int(self.threshold) if self.threshold and counted else None,
            fraction=float(self.threshold) if self.threshold and not counted else None,
            neighbours=int(self.neighbours) if self.neighbours else None,
            max_value=float(self.max_value),
            max_examples=int(self.max_examples),
        )
        cohort = min(plan.cohort or plan.population, plan.population)
        if self.dropout is not None:
            stage = _sized(stage, cohort, self.dropout)
        if stage.threshold(cohort) > stage.group(cohort):
            raise InvalidInput(
                f"SecureAggregation needs a threshold of {stage.threshold(cohort)} clients, but a "
                f"group has only {stage.group(cohort)}, so every round would be aborted. "
                "Lower threshold, or raise the cohort or neighbours."
            )
        stage.encoding(cohort)
        return structs.replace(plan, masking=(stage,))


def _sized(stage: "Masking", cohort: int, dropout: float) -> "Masking":
    """With the fewest neighbours that bear the dropouts, unless it has enough of its own."""

    def chance(sized: Masking) -> float:
        return abort_chance(cohort, sized.group(cohort) - 1, sized.threshold(cohort), dropout)

    if stage.neighbours and chance(stage) <= TOLERATED:
        return stage
    sizes = [*range(2, min(cohort - 1, _MOST_NEIGHBOURS), 2), None]
    options = (structs.replace(stage, neighbours=size) for size in sizes)
    enough = next((each for each in options if chance(each) <= TOLERATED), None)
    if enough is not None and not stage.neighbours:
        return enough
    fix = (
        "Leave out neighbours, and dropout sets it"
        if enough
        else "Lower threshold, or raise the cohort"
    )
    raise InvalidInput(
        f"With dropout={dropout:g}, up to {chance(stage):.1%} of SecureAggregation's rounds would "
        f"be aborted, since {stage.threshold(cohort)} of each group of {stage.group(cohort)} must "
        f"stay. {fix}."
    )


class _MaskedRound(Struct):
    """What the server keeps from `brief` to `combine`."""

    cohort: list[ClientId]
    aggregation: Aggregation

    def ask(self, messages: MessagesByParty, server: ServerContext) -> MessagesByParty:
        return self.by_party(server.ask(self.addressed(messages)))

    def addressed(self, messages: MessagesByParty) -> dict[ClientId, bytes]:
        return {self.cohort[party - 1]: message for party, message in messages.items()}

    def by_party(self, replies: Mapping[ClientId, bytes]) -> MessagesByParty:
        return {party: replies[c] for party, c in enumerate(self.cohort, 1) if c in replies}


@identifier("Masking")
class Masking(InteractiveStage, frozen=True, kw_only=True):
    capabilities = Capability.BRIEFS | Capability.ANSWERS | Capability.SENDS
    seals: ClassVar[bool] = True

    count: int | None
    fraction: float | None
    neighbours: int | None
    max_value: float
    max_examples: int

    def group(self, cohort: int) -> int:
        return min(cohort, (self.neighbours or cohort) + 1)

    def threshold(self, cohort: int) -> int:
        group = self.group(cohort)
        share = math.ceil(round(self.fraction * group, 9)) if self.fraction else group // 2 + 1
        return self.count or max(share, 2)

    def encoding(self, cohort: int) -> FixedPoint:
        return FixedPoint(clients=cohort, max_value=self.max_value, max_examples=self.max_examples)

    def sealed(self, layout: Layout, others: Specs) -> Specs:
        return {WORDS: TensorSpec((word_count(layout.deltas(), others),), "int64")}

    def brief(self, cohort: Sequence[ClientId], server: ServerContext) -> Mapping[ClientId, bytes]:
        try:
            self.encoding(len(cohort))
        except InvalidInput as error:  # This cohort is larger than the plan's.
            raise RoundAborted(str(error)) from None
        aggregation = Aggregation.among(len(cohort), self.threshold(len(cohort)), self.neighbours)
        this = _MaskedRound(list(cohort), aggregation)
        keys = this.ask(aggregation.invite(), server)
        envelopes = this.ask(aggregation.introduce(keys), server)
        notes = this.addressed(aggregation.deliver(envelopes))
        server.state["round"] = msgpack.encode(this)
        return notes

    def answer(self, message: bytes, client: ClientId, memory: dict[str, Any]) -> bytes:
        return Participant(memory).answer(message)

    def send(self, update: Update, visit: ClientContext) -> Update:
        if not update.weight:
            raise InvalidUpdate("it has no examples, so it would hide no one in the secure sum")
        participant = Participant(visit.memory)
        words = self.encoding(participant.parties).encode(update, visit.layout.deltas())
        participant.mask(words, visit.note)
        masked = {WORDS: torch.from_numpy(words.view(np.int64))}
        return structs.replace(update, delta={}, counters={}, extras=masked)

    def combine(self, total: Total, server: ServerContext) -> Total:
        this = msgpack.decode(server.state.pop("round"), type=_MaskedRound)
        summed = this.by_party(dict.fromkeys(total.clients, b"")).keys()
        shares = this.ask(this.aggregation.close(summed), server)
        words = total.extras[WORDS].numpy().view(np.uint64)
        this.aggregation.unmask(words, shares)
        encoding = self.encoding(len(this.cohort))
        return encoding.decode(words, total.clients, server.layout.deltas(), server.extras)
