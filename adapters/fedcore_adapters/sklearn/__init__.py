"""Federating scikit-learn's linear models and MLPs. It needs the `sklearn` extra."""

from importlib.util import find_spec

from fedcore.errors import MissingExtra

if find_spec("sklearn") is None:
    raise MissingExtra.of("SklearnTask", "sklearn")

from fedcore_adapters.sklearn.task import SklearnTask

__all__ = ["SklearnTask"]
