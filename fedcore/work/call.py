"""One call of a trainer or a tester: what it and the stages are told, and what they keep."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from fedcore import seeds
from fedcore.clients import ClientId
from fedcore.codec import states
from fedcore.context import Context
from fedcore.metrics import Split, as_name, as_number
from fedcore.ports.executor import ProtocolConfig
from fedcore.ports.jobs import Assignment, Broadcast
from fedcore.ports.stage import ClientContext, Workload
from fedcore.results import TrainResult
from fedcore.work.replica import Replica
from fedcore.work.validation import context_fields


def seed_of(terms: ProtocolConfig, purpose: str, round: int, client: ClientId | None) -> int:
    """Of 32 bits, which is all that NumPy's global generator takes."""
    return seeds.derive(terms.seed, purpose, round, client) % 2**32


def unpacked(packed: bytes | None, device: torch.device | None = None) -> dict[Any, Any]:
    """A client's state or memory: one dict for the user, and one for each stage by its place."""
    return {} if packed is None else dict(states.unpack(packed, device))


class ClientCall:
    def __init__(
        self,
        terms: ProtocolConfig,
        split: Split,
        workload: Workload,
        assignment: Assignment,
        broadcast: Broadcast,
        device: torch.device,
        logged: Callable[[ClientId | None, Split, str, float], None],
    ) -> None:
        client = assignment.client

        def log(name: str, value: Any) -> None:
            number = as_number(value)
            if number is not None and (terms.client_metrics or client is None):
                logged(client, split, as_name(name), number)

        self._terms = terms
        self._assignment = assignment
        self._broadcast = broadcast
        self._state = unpacked(assignment.state, device)
        self._memory = unpacked(assignment.memory, device) if split == "train" else {}
        self.split = split
        self.workload = workload
        self.visits: list[ClientContext] = []
        self.context = Context(
            client=client,
            round=broadcast.round,
            rounds=broadcast.rounds or terms.rounds,
            seed=seed_of(terms, split, broadcast.round, client),
            device=device,
            state=self._state.setdefault("user", {}),
            log=log,
        )

    def meet_stages(self, replica: Replica) -> None:
        self.visits = [self._visit(place, replica) for place in range(len(self._terms.stages))]

    def hooked(self, replica: Replica) -> AbstractContextManager[object]:
        """Enter each stage's `training` or `testing`."""
        if not self._terms.stages:
            return nullcontext()
        self.meet_stages(replica)
        with ExitStack() as hooks:
            for stage, visit in zip(self._terms.stages, self.visits, strict=True):
                hook = stage.training if self.split == "train" else stage.testing
                hooks.enter_context(hook(visit))
            return hooks.pop_all()

    def returned(self, result: TrainResult) -> TrainResult:
        """Show the trainer's result to the stages."""
        for visit in self.visits:
            visit.result = result
        return result

    def kept(self) -> dict[str, bytes | None]:
        """The outcome's `state` and `memory`."""
        return {
            "state": _packed(self._state, self._assignment.state),
            "memory": _packed(self._memory, self._assignment.memory),
        }

    def _visit(self, place: int, replica: Replica) -> ClientContext:
        return ClientContext(
            **context_fields(self._terms, self._broadcast, place),
            model=replica.model,
            tensors=replica.tensors,
            context=self.context,
            state=self._state.setdefault(place, {}),
            note=self._assignment.notes.get(place, b""),
            memory=self._memory.setdefault(place, {}),
            workload=self.workload,
        )


def _packed(parts: dict[Any, Any], before: bytes | None) -> bytes | None:
    used = {owner: part for owner, part in parts.items() if part}
    return states.pack(used, exact=True) if used or before is not None else None
