"""The engine's dealings with the platform. One that fails is reported, and the run goes on."""

import traceback
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import torch
from msgspec import msgpack

from fedcore.engine.arguments import subscriptions
from fedcore.engine.run_config import RunConfig
from fedcore.events import RoundCompleted, SubscriberFailed
from fedcore.executors import InProcess, Processes
from fedcore.platform import RUN_FOLDER
from fedcore.ports.executor import Executor
from fedcore.ports.jobs import Notice
from fedcore.subscribers import Subscription

T = TypeVar("T")

_SHARED_GENERATORS = Notice(
    "shared-generators",
    "Clients run inside this application, since InProcess is the default for this device. It "
    "reseeds Python's, NumPy's and torch's global generators for each client, so the application's "
    "own draws meanwhile disturb the run and are disturbed by it. Pass "
    "executor=executors.Processes(), or executor=executors.InProcess() to accept that.",
)


class GuardedPlatform:
    def __init__(self, run_config: RunConfig) -> None:
        self.failures: list[SubscriberFailed] = []
        self.notices: list[Notice] = []
        self._run_config = run_config
        self._platform = platform = run_config.platform
        RUN_FOLDER.set(run_config.folder)
        self.rank, self.addresses = self._guarded(self._ranks) or (0, None)
        self.context: dict[str, Any] = self._guarded(self._context) or {}
        self._defaults = self._guarded(lambda: subscriptions(platform.get_default_callbacks()))

    def subscriptions(self) -> tuple[Subscription, ...]:
        return (Subscription(self.consume_metrics, [RoundCompleted]), *(self._defaults or ()))

    def executor(self) -> Executor:
        if self._run_config.executor is not None:
            return self._run_config.executor
        if len(self.addresses or ()) > 1 and getattr(self._platform, "detected", bool)():
            (entry,) = entry_points(group="fedcore.executors", name="distributed")
            across_ranks: Executor = entry.load()()
            return across_ranks
        device = torch.device(self._run_config.setup.device)
        several = device.index is None and torch.get_device_module(device).device_count() > 1
        if Processes.SUPPORTED and (device.type == "cpu" or several):
            return Processes()
        self.notices += [_SHARED_GENERATORS] * self._run_config.embedded
        return InProcess()

    def checkpoint_folder(self, run_folder: Path, run_id: str) -> Path:
        def ask() -> Path:
            (made,) = self._platform.create_checkpoint_directories(["checkpoints"])
            return Path(made).resolve()

        place = self._guarded(ask) or run_folder / "checkpoints"
        return place if place.is_relative_to(run_folder) else place / run_id  # Others may use it.

    def consume_metrics(self, event: RoundCompleted) -> None:
        splits = event.metrics.items()
        flat = {
            f"{split}/{name}": value for split, values in splits for name, value in values.items()
        }
        self._platform.consume_metrics(flat, event.round, self.context)

    def _ranks(self) -> tuple[int, list[str] | None]:
        rank, addresses = self._platform.get_distributed_addresses()
        return rank, addresses

    def _context(self) -> dict[str, Any]:
        given = {str(k): v for k, v in dict(self._platform.get_platform_context() or {}).items()}
        plain: dict[str, Any] = msgpack.decode(msgpack.encode(given, enc_hook=str))
        return plain

    def _guarded(self, call: Callable[[], T]) -> T | None:
        try:
            return call()
        except Exception:
            self.failures.append(
                SubscriberFailed(type(self._platform).__name__, traceback.format_exc())
            )
            return None
