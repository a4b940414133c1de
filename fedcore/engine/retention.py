"""Asking the policies which checkpoints and snapshots to keep, and doing as they say."""

from fedcore.checkpointing.strategy import DefaultRetention
from fedcore.engine.recovery import RunStorage
from fedcore.engine.run_config import RunConfig
from fedcore.events import CheckpointSaved, RunForked
from fedcore.ports.policy import Checkpointing, Delete, Save
from fedcore.ports.store import EventStore


class Retention:
    def __init__(self, run_config: RunConfig, storage: RunStorage) -> None:
        self._run_config = run_config
        self._storage = storage
        policy = run_config.checkpointing
        self._default = policy.label if isinstance(policy, DefaultRetention) else ""
        saved = storage.store.events(CheckpointSaved) if self._default else []
        self._protected = {each.round for each in saved if each.default != self._default}
        """A policy that the user did not choose leaves other policies' checkpoints alone."""
        self._snapshots = storage.store.of_snapshots()
        self._first = fork.round if (fork := storage.store.last(RunForked)) else 0

    def apply(self, round: int) -> None:
        committer = self._storage.committer
        save, delete = _decide(self._run_config.checkpointing, round, self._storage.store)
        delete -= self._protected
        committer.checkpoint(round, save=save, delete=delete, default=self._default)
        if self._run_config.snapshots is not None:
            save, delete = _decide(self._run_config.snapshots, round, self._snapshots)
            committer.snapshot(round, save=save, delete=delete - {self._first})


def _decide(policy: Checkpointing, round: int, store: EventStore) -> tuple[bool, set[int]]:
    actions = policy.checkpointing(round, store)
    save = Save() in actions
    unwanted = {each.round for each in actions if isinstance(each, Delete)}
    # After a restart the round may be kept already, and a strategy may both save and drop it.
    return save, unwanted - {round} if save else unwanted
