"""The sets of tensors that sites may fetch, each encoded once for all who hold the same base."""

import secrets
import threading
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from msgspec import Struct

from fedcore import codec
from fedcore.weights import Weights
from fedcore_adapters.http.payloads import name_of
from fedcore_adapters.http.spool import PagingOut, Spool

TensorRole = Literal["weights", "announced"]


class EncodedTensors(Struct, frozen=True):
    spool: Spool
    etag: str


class DownloadCache:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._tensors: dict[str, Weights] = {}
        self._encoded: dict[tuple[str, str | None], Future[EncodedTensors]] = {}
        # A site holds the last of each that it was sent, so the one before the newest is a base.
        self._recent: dict[TensorRole, deque[str]] = {
            "weights": deque(maxlen=2),
            "announced": deque(maxlen=2),
        }
        self._encoder = ThreadPoolExecutor(1, "fedcore-encoder")

    def put(self, role: TensorRole, tensors: Weights) -> str:
        """Offer these tensors, and return their name. Only the engine's thread may call this."""
        known = (name for name, held in self._tensors.items() if held is tensors)
        name = next(known, None) or name_of(tensors)
        with self._lock:
            self._tensors[name] = tensors
        recent = self._recent[role]
        if name in recent:
            recent.remove(name)
        recent.append(name)
        return name

    def keep(self, wanted: Collection[str | None]) -> None:
        """Drop all tensors but the `wanted` ones and those that sites may hold as a base."""
        kept = {*wanted, *self._recent["weights"], *self._recent["announced"]}
        newest = {recent[-1] for recent in self._recent.values() if recent}
        with self._lock:
            self._tensors = {name: held for name, held in self._tensors.items() if name in kept}
            self._encoded = {
                key: encoded
                for key, encoded in self._encoded.items()
                if key[0] in wanted or key[0] in newest
            }

    def encoded(self, name: str, base: str | None) -> Future[EncodedTensors] | None:
        """The tensors against `base` if that is still here, and else whole."""
        with self._lock:
            if name not in self._tensors:
                return None
            if (name, base) not in self._encoded and base not in self._tensors:
                base = None
            encoded = self._encoded.get((name, base))
            if encoded is None or (encoded.done() and encoded.exception()):
                encoded = self._encoded[name, base] = self._encoder.submit(
                    self._encode, self._tensors[name], self._tensors.get(base or "")
                )
            return encoded

    def close(self) -> None:
        with self._lock:
            self._tensors, self._encoded = {}, {}
            self._encoder.shutdown(wait=False, cancel_futures=True)

    def _encode(self, tensors: Weights, base: Weights | None) -> EncodedTensors:
        codec.write(PagingOut(spool := Spool(self._folder)), tensors, base)
        return EncodedTensors(spool, f'"{secrets.token_hex(8)}"')
