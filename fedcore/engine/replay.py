"""Running a folder's rounds again: to audit them, or to rebuild a past round's state.

A replay is an ordinary run in memory, in which a `Recording` of the log says who counts in each
round. A fork copies the state that such a run ends in.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import closing

from msgspec import Struct, structs

from fedcore.checkpointing import KeepLastN
from fedcore.engine import blocking, identity
from fedcore.engine.recording import Recording
from fedcore.engine.recovery import first_snapshot
from fedcore.engine.run_config import Past, RunConfig, on_this_machine
from fedcore.engine.steering import COMMANDS, Steering
from fedcore.errors import InvalidInput
from fedcore.events import (
    CheckpointSaved,
    Event,
    PrivacySpent,
    RoundCompleted,
    RunForked,
    RunStarted,
)
from fedcore.stores import Store, event_codec, open_run, run_id
from fedcore.stores.paging import paged

_OF_ROUNDS = [
    k for k in event_codec.BUILT_IN.values() if k.provisional and k is not CheckpointSaved
]


class Replay(Struct, frozen=True, kw_only=True):
    """What [`Federation.replay`][fedcore.Federation.replay] found.

    Runs of release 0.1.0 have neither digests nor starting weights, so build the model as it was
    then. Their logged losses and kept weights are compared instead. Those weights count as the same
    within a relative 1e-4, which is what other hardware makes of them, and `cause` then says so.
    """

    first_difference: int | None
    """The first round whose weights differ from the log's, or None if all agree."""
    cause: str
    """What is known of why they differ."""
    rounds: range
    """The rounds that were run again. A fork's begin after the round that it was forked at."""


def replay(run_config: RunConfig) -> Replay:
    with closing(open_own(run_config, "replay()")) as store:
        first, last = first_round(store), last_round(store)
        refuse_secret(run_config, "The run cannot be replayed", "")
        recording = Recording(store, run_config.plan, last)
        end = run_again(run_config, store, recording, first).round
    rounds = range(first + 1, end + 1)
    return Replay(first_difference=recording.first_difference, cause=recording.cause, rounds=rounds)


def open_own(run_config: RunConfig, purpose: str) -> Store:
    """Open the federation's folder for reading, and check that it holds this federation's run."""
    if (folder := run_config.folder) is None:
        raise InvalidInput(
            f"{purpose} needs a run's log. Build and run the federation with run_dir=."
        )
    if run_id(folder) is None or (started := (store := open_run(folder)).last(RunStarted)) is None:
        raise InvalidInput(f"{purpose} needs a run's log, and {folder} has none yet. Run it first.")
    identity.check_same(folder, started, identity.opening(run_config), run_config)
    return store


def first_round(store: Store) -> int:
    return fork.round if (fork := store.last(RunForked)) else 0


def last_round(store: Store) -> int:
    return done.round if (done := store.last(RoundCompleted)) else 0


def refuse_secret(run_config: RunConfig, what: str, more: str) -> None:
    if mechanism := run_config.plan.secret:
        raise InvalidInput(
            f"{what}: the noise of {mechanism} was secret, and is gone.{more} A run whose "
            f"{mechanism} has a key= can be repeated."
        )


def saved_past(run_config: RunConfig, store: Store, round: int) -> Past:
    """The run as it was after a round that has a whole state.

    Release 0.1.0 did not save its starting weights, so there the model's own are used.
    """
    role = store.states.rounds().get(round, "")
    snapshot = store.states.read(round, role) if role or round else first_snapshot(run_config.setup)
    return Past(
        round=round,
        snapshot=snapshot,
        clients=store.states.clients(round),
        history=history(store, round),
        lasting=store.events(*COMMANDS, PrivacySpent, RunForked),
    )


def history(store: Store, last: int) -> Iterator[Event]:
    for event in paged(store, *_OF_ROUNDS):
        if event.round <= last:
            yield event


def run_again(run_config: RunConfig, store: Store, recording: Recording, first: int) -> Past:
    """Replay the recording's rounds from the state after round `first`."""
    past = saved_past(run_config, store, first)
    if first == recording.last:
        return past
    Steering(run_config, store).clients_from(first + 1, recording.last)
    result = blocking.run(
        structs.replace(
            on_this_machine(run_config),
            settings=dataclasses.replace(
                run_config.settings, strict=False, overlap=False, baseline=False
            ),
            checkpointing=KeepLastN(1),
            past=lambda stop: past,
            recording=recording,
        )
    )
    return structs.replace(
        past,
        round=result.rounds,
        snapshot=recording.snapshot or past.snapshot,
        clients=result.store.states.clients(result.rounds),
        history=history(store, result.rounds),
    )
