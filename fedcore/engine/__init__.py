"""The engine, which runs a federation's rounds.

A `Federation` checks its settings into a `RunConfig`. A `Driver` runs that on a thread of its own,
and a `Run` is its handle in the host's event loop.
"""

from fedcore.engine.federation import Federation
from fedcore.engine.replay import Replay
from fedcore.engine.result import RunResult
from fedcore.engine.run import Run

__all__ = ["Federation", "Replay", "Run", "RunResult"]
