"""Run clients on a Ray cluster."""

from fedcore_adapters.ray.executor import RayExecutor

__all__ = ["RayExecutor"]
