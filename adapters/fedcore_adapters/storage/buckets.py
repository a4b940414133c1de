"""Named blobs on a remote system. No write is assumed to be atomic."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import urlsplit

import fsspec

from fedcore.errors import InvalidInput, MissingExtra

_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss"}
"""They have no folders, and fsspec's way to make one there is to create the bucket."""
_DELETES_AT_ONCE = 32


class BlobStore(Protocol):
    def lacks_bucket(self) -> bool: ...

    def put(self, folder: str, blobs: Mapping[str, bytes]) -> None: ...

    def get(self, folder: str, name: str) -> bytes | None: ...

    def names(self, folder: str) -> list[str]: ...

    def delete(self, folder: str, names: Iterable[str]) -> None: ...


def bucket_at(url: str, options: Mapping[str, Any]) -> BlobStore:
    in_redis = urlsplit(url).scheme in ("redis", "rediss", "valkey", "valkeys")
    try:
        return _Redis(url, options) if in_redis else _Files(url, options)
    except ImportError as error:
        if in_redis or url.startswith("s3"):
            raise MissingExtra.of(f"Storage at {without_secrets(url)}", "storage") from error
        raise InvalidInput(f"Storage at {without_secrets(url)} needs a package: {error}") from error
    except ValueError as error:
        raise InvalidInput(f"{without_secrets(url)} cannot be used as storage: {error}") from None


def without_secrets(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)


class _Files:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        # A cached listing would hide what another machine wrote.
        self._files, root = fsspec.core.url_to_fs(url, **{"use_listings_cache": False, **options})
        self._root = root.rstrip("/")
        self._made: set[str] = set()
        protocols = self._files.protocol
        names = [protocols] if isinstance(protocols, str) else protocols
        self._has_objects = not _OBJECT_STORES.isdisjoint(names)

    def lacks_bucket(self) -> bool:
        """Only if the server says so. Credentials for a prefix may not even ask."""
        if not self._has_objects:
            return False
        bucket = self._root.lstrip("/").partition("/")[0]
        # Some clients know of an empty bucket only by its listing.
        for ask in (self._files.info, self._files.ls):
            with suppress(Exception):
                try:
                    ask(bucket)
                except FileNotFoundError:
                    continue
            return False
        return True

    def put(self, folder: str, blobs: Mapping[str, bytes]) -> None:
        if not self._has_objects and folder not in self._made:
            self._files.makedirs(f"{self._root}/{folder}", exist_ok=True)
            self._made.add(folder)
        self._files.pipe({f"{self._root}/{folder}/{name}": data for name, data in blobs.items()})

    def get(self, folder: str, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self._root}/{folder}/{name}"))
        return None

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            paths = self._files.ls(f"{self._root}/{folder}", detail=False)
            return [path.rpartition("/")[2] for path in paths]
        return []

    def delete(self, folder: str, names: Iterable[str]) -> None:
        paths = [f"{self._root}/{folder}/{name}" for name in names]
        # Not `rm`: it reads paths as patterns, and some servers deny it to a prefix's credentials.
        if self._has_objects:
            with ThreadPoolExecutor(_DELETES_AT_ONCE, "fedcore-delete") as pool:
                list(pool.map(self._remove, paths))
        else:
            for path in paths:
                self._remove(path)

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(path)


class _Redis:
    """`redis://host:port/NAME` or `redis://host:port/DB/NAME`. Each folder is one hash."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import redis

        parts = urlsplit(url)
        found = re.fullmatch(r"(/\d+(?=/))?/(.+)", parts.path)
        if found is None:
            raise ValueError("it names no run. Write it as redis://host:6379/NAME.")
        server = parts._replace(scheme=parts.scheme.replace("valkey", "redis"), path=found[1] or "")
        timeouts = {"socket_connect_timeout": 5, "socket_timeout": 60}
        self._redis: Any = redis.Redis.from_url(server.geturl(), **{**timeouts, **options})
        self._name = found[2]

    def lacks_bucket(self) -> bool:
        return False

    def put(self, folder: str, blobs: Mapping[str, bytes]) -> None:
        self._redis.hset(f"{self._name}/{folder}", mapping=blobs)

    def get(self, folder: str, name: str) -> bytes | None:
        data: bytes | None = self._redis.hget(f"{self._name}/{folder}", name)
        return data

    def names(self, folder: str) -> list[str]:
        return [
            name.decode(errors="replace") for name in self._redis.hkeys(f"{self._name}/{folder}")
        ]

    def delete(self, folder: str, names: Iterable[str]) -> None:
        if unwanted := list(names):
            self._redis.hdel(f"{self._name}/{folder}", *unwanted)
