"""Every rank but 0: it runs the leader's jobs on its own workers, and writes nothing."""

import queue
from contextlib import suppress

from msgspec import structs
from torch import Tensor

from fedcore.errors import RunFailed
from fedcore.ports.executor import FinalState, Session
from fedcore.ports.jobs import Broadcast, Finished, Job
from fedcore.weights import Weights
from fedcore.work import messages
from fedcore_adapters.distributed import protocol
from fedcore_adapters.distributed.link import RankLink


class Follower:
    def __init__(self, local: Session, link: RankLink) -> None:
        self._local = local
        self._link = link
        self._commands: queue.SimpleQueue[Job | protocol.Abandon | FinalState | Exception]
        self._commands = queue.SimpleQueue()
        self._broadcast = Broadcast(round=0, weights={})
        self._results: dict[int, Tensor] = {}

    def serve(self, hello: protocol.Hello) -> FinalState:
        self._link.listen(protocol.LeaderMessage, self._on_message)
        try:
            self._link.send_message(hello)
            while (final := self._run_commands()) is None:
                self._report()
            return final
        except Exception as error:
            with suppress(RunFailed):
                self._link.send_message(protocol.RankFailed(f"{type(error).__name__}: {error}"))
            raise
        finally:
            self._link.close()

    def _run_commands(self) -> FinalState | None:
        for _ in range(self._commands.qsize()):
            command = self._commands.get()
            if isinstance(command, FinalState):
                return command
            if isinstance(command, Exception):
                raise command
            if isinstance(command, Job):
                self._local.submit(command)
            else:
                self._local.abandon()
                self._results.clear()
        return None

    def _report(self) -> None:
        for item in self._local.poll(None):
            if isinstance(item, Finished):
                data = self._results[item.job] = messages.as_tensor(self._local.take(item.job))
                report: protocol.FollowerMessage = protocol.ResultReady(item.job, len(data))
            else:
                report = protocol.RankProgress(item)
            with suppress(RunFailed):  # If the leader has gone, its last message says why.
                self._link.send_message(report)

    def _on_message(self, command: protocol.LeaderMessage | Exception) -> None:
        """On the link's thread, so that the leader never waits for this rank's workers."""
        match command:
            case protocol.Fetch(job):
                self._link.bulk.send(self._results.pop(job))
            case protocol.Load(weights=True, size=size):
                weights = messages.decode(self._link.bulk.receive(size), Weights)
                self._broadcast = structs.replace(self._broadcast, weights=weights)
            case protocol.Load(size=size):
                rest = protocol.unpack_broadcast(self._link.bulk.receive(size))
                self._broadcast = structs.replace(rest, weights=self._broadcast.weights)
            case protocol.Submit(job):
                self._pass_on(structs.replace(job, broadcast=self._broadcast))
            case protocol.FinishRun(rounds, reason):
                # Views of one frame would look like tied weights to whoever saves them.
                final = {name: each.clone() for name, each in self._broadcast.weights.items()}
                self._pass_on(FinalState(final, rounds, reason))
            case protocol.RankFailed(error):
                self._pass_on(RunFailed(f"Rank 0 ended the run with {error}"))
            case _:
                self._pass_on(command)

    def _pass_on(self, command: Job | protocol.Abandon | FinalState | Exception) -> None:
        self._commands.put(command)
        self._local.wake()
