"""A second copy of a run folder, at any fsspec URL or in Redis or Valkey."""

from fedcore_adapters.storage.mirror import RemoteStorage

__all__ = ["RemoteStorage"]
