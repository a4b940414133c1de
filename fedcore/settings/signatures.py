"""Reading the signature of code that users wrote."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Python 3.14 evaluates annotations when they are read. If one names what is not defined, as
    under `TYPE_CHECKING`, all come as text, like those of `from __future__ import annotations`."""
    try:
        return inspect.signature(function)
    except NameError:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            return inspect.signature(function, annotation_format=Format.STRING)
        raise
