"""Running to the end without an event loop of the caller's."""

import threading

import anyio
from msgspec import structs

from fedcore.engine.result import RunResult
from fedcore.engine.run import started
from fedcore.engine.run_config import RunConfig

_POLL_SECONDS = 0.05


def run(run_config: RunConfig) -> RunResult:
    """Run to the end. The event loop gets a thread of its own, since the caller's may have one
    running already, and since asyncio would take over Ctrl-C on the main thread."""
    results: list[RunResult] = []
    failures: list[BaseException] = []
    interrupted, over = threading.Event(), threading.Event()

    async def main() -> None:
        watching = anyio.CancelScope()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_interrupt, watching, tasks.cancel_scope)
            try:
                async with started(run_config) as handle:
                    outcome = await handle.result()
                results.append(structs.replace(outcome, warnings=handle.warnings))
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                failures.append(error)
            watching.cancel()

    async def cancel_on_interrupt(watching: anyio.CancelScope, scope: anyio.CancelScope) -> None:
        # A task that ends by cancellation leaves a cycle, which would keep the result alive.
        with watching:
            while not interrupted.is_set():
                await anyio.sleep(_POLL_SECONDS)
            scope.cancel()

    def host() -> None:
        try:
            anyio.run(main)
        except BaseException as error:
            if not (results or failures):
                failures.append(error)
        finally:
            over.set()

    (thread := threading.Thread(target=host, name="fedcore-loop", daemon=True)).start()
    try:
        # Python may not run a signal's handler during a wait that has no timeout.
        while not over.wait(_POLL_SECONDS):
            pass
    except BaseException:
        interrupted.set()
        over.wait()
        raise
    thread.join()
    if failures:
        raise failures.pop()  # Its traceback holds the list, so leaving it there makes a cycle.
    return results[0]
