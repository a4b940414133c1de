"""Federated learning that embeds in a Python application.

Start with [`Federation`][fedcore.Federation], which has all the settings of a run.
[`FLTask`][fedcore.FLTask] says what your trainer may take and return, [`Run`][fedcore.Run] steers a
run that is under way, and [`RunResult`][fedcore.RunResult] is what it ends with.
"""

from importlib import import_module
from importlib.util import find_spec

import lazy_loader

# The names in `__init__.pyi` are imported on first use. Torch takes seconds to load, and the
# `fedcore` command, which lives in this package, must be listening for Ctrl-C by then.
_exported, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    return _exported(name)
