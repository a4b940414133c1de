"""The engine: a `Federation` is checked into a `RunConfig`, which a `Driver` runs on its own
thread, while a `Run` stands for it in the host's event loop."""

from fedcore.engine.federation import Federation
from fedcore.engine.result import RunResult
from fedcore.engine.run import Run

__all__ = ["Federation", "Run", "RunResult"]
