"""Any mix of commands, crashes and restarts ends with the bytes of a run that had them planned."""

import shutil
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from msgspec import structs
from torch import nn
from torch.utils.data import DataLoader

from fedcore import Context, TrainResult, errors, events, federate, samplers, strategies
from tests import small

EVERYONE = small.clients(6)
FIRST = ("c0", "c1", "c2")
STRATEGIES = {
    "FedAvg": strategies.FedAvg,
    "FedAdam and EMA": lambda: strategies.FedAdam(server_lr=1.0) | strategies.EMA(),
    "FedPer": strategies.FedPer,
}


class Planned:
    """A schedule, a sampler and a config, which know nothing of commands."""

    def __init__(self):
        self.changes = [(0, {"lr": 0.1, "cohort": None, "server_lr": 1.0, "clients": {*FIRST}})]

    def at(self, round):
        return {k: v for first, change in self.changes if first <= round for k, v in change.items()}

    def adjust(self, settings, round, store):
        now = self.at(round)
        cohort = now["cohort"] or len(now["clients"])
        return structs.replace(
            settings, config={"lr": now["lr"]}, cohort=cohort, server_lr=now["server_lr"]
        )

    def sample(self, draw):
        members = sorted(self.at(draw.round)["clients"])
        return samplers.Uniform().sample(structs.replace(draw, clients=members))


class Steered(RuleBasedStateMachine):
    """Between two rules the run is paused, or its trainer waits in the round after `completed`."""

    @initialize(strategy=st.sampled_from(sorted(STRATEGIES)))
    def begin(self, strategy):
        self.strategy, self.planned, self.known = STRATEGIES[strategy], Planned(), {*FIRST}
        self.outer, self.inner = ExitStack(), ExitStack()
        self.folder = Path(self.outer.enter_context(tempfile.TemporaryDirectory()), "run")
        self.portal = self.outer.enter_context(start_blocking_portal())
        self.changed, self.completed = threading.Condition(), 0
        self.start()

    def start(self):
        @federate.trainer.pytorch
        def train(model: nn.Module, data: DataLoader, context: Context, lr: float) -> TrainResult:
            with self.changed:
                self.entered = context.round
                self.changed.notify_all()
                assert self.changed.wait_for(lambda: context.round <= self.allowed, 60)
            return small.train(model, data, context, lr)

        self.allowed, self.entered, self.paused = self.completed, 0, False
        self.federation = small.federation(
            train,
            clients={name: EVERYONE[name] for name in self.known},
            strategy=self.strategy(),
            config={"lr": 0.1},
            rounds=None,
            run_dir=self.folder,
            strict=True,
        )
        started = self.portal.wrap_async_context_manager(self.federation.start())
        self.run = self.inner.enter_context(started)
        self.allow(self.completed)

    def allow(self, round, *, wait=True):
        with self.changed:
            self.allowed = round
            self.changed.notify_all()
            assert not wait or self.changed.wait_for(lambda: self.entered > round, 60)

    def command(self, change, method, *arguments, **options):
        now = self.planned.at(10**9) | change
        if not now["clients"] or (now["cohort"] or 1) > len(now["clients"]):
            with pytest.raises(errors.InvalidInput):
                method(*arguments, **options)
            return False
        first = method(*arguments, **options)
        assert first in (self.completed + 1 + (not self.paused), self.completed + 2)
        self.planned.changes.append((first, change))
        return True

    @precondition(lambda self: not self.paused)
    @rule(rounds=st.integers(1, 2))
    def go_on(self, rounds):
        self.completed += rounds
        self.allow(self.completed)

    @rule()
    def pause_or_resume(self):
        if self.paused:
            self.run.controls.resume()
            self.allow(self.completed)
        else:
            self.run.controls.pause(wait=False)
            self.completed += 1
            self.allow(self.completed, wait=False)
            self.portal.call(self.run.pause)
        self.paused = not self.paused
        last = self.run.store.last(events.RoundCompleted)
        assert (last.round if last else 0) == self.completed

    @rule(lr=st.sampled_from([0.01, 0.1, 0.3]))
    def set_the_rate(self, lr):
        self.command({"lr": lr}, self.run.controls.configure, config={"lr": lr})

    @rule(cohort=st.sampled_from([None, 1, 2, 4]), server_lr=st.sampled_from([0.5, 1.0]))
    def set_the_server(self, **change):
        self.command(change, self.run.controls.configure, **change)

    @rule(name=st.sampled_from(sorted(EVERYONE)))
    def add_or_remove(self, name):
        members, controls = self.planned.at(10**9)["clients"], self.run.controls
        if name in members:
            self.command({"clients": members - {name}}, controls.remove_clients, [name])
        else:
            given = [name] if name in self.known else {name: EVERYONE[name]}
            self.command({"clients": members | {name}}, controls.add_clients, given)
            self.known.add(name)

    @rule()
    def crash_and_restart(self):
        """What a kill would leave is what is on the disk at this instant."""
        wreck = self.folder.with_name(f"{self.folder.name}+")
        with self.run.store._database.lock:
            shutil.copytree(self.folder, wreck, ignore=shutil.ignore_patterns("*-shm"))
        self.allow(10**9, wait=False)
        self.inner.close()
        self.folder = wreck
        self.start()

    def teardown(self):
        if not hasattr(self, "outer"):
            return
        with self.outer, self.inner:
            self.inner.callback(self.allow, 10**9, wait=False)
            self.run.controls.configure(rounds=(rounds := self.completed + 3))
            self.run.controls.resume()
            self.allow(rounds, wait=False)
            result = self.portal.call(self.run.result)
            replayed = self.federation.replay()
        expected = small.federation(
            clients=EVERYONE,
            strategy=self.strategy(),
            schedules=self.planned,
            sampler=self.planned,
            rounds=rounds,
        ).run()
        assert result.weights_sha256 == expected.weights_sha256
        assert (replayed.first_difference, replayed.rounds) == (None, range(1, rounds + 1))


TestSteered = Steered.TestCase
TestSteered.settings = settings(
    max_examples=25, stateful_step_count=12, suppress_health_check=list(HealthCheck)
)
