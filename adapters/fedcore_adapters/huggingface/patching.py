"""Replacing a library's method for one thread, for a while.

An unchanged script builds its own `Trainer`, so the only way in is through the class. The class
belongs to the whole process, whose other threads may be using it for work of their own.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fedcore.work import ProcessLock

Method = Callable[..., Any]

_lock = ProcessLock()
_patches: dict[tuple[object, str], "_Patch"] = {}


class _Patch:
    """Stands in for a method as long as any thread has a replacement for it."""

    def __init__(self, owner: object, name: str) -> None:
        self.original = vars(owner)[name]
        plain: Method = getattr(owner, name)  # The original may be a descriptor, as tqdm's is.
        self.replacements: dict[int, list[Method]] = {}

        @functools.wraps(plain)
        def call(*args: Any, **kwargs: Any) -> Any:
            method = plain
            for replacement in self.replacements.get(threading.get_ident(), ()):
                method = functools.partial(replacement, method)
            return method(*args, **kwargs)

        setattr(owner, name, call)


@contextmanager
def patched(owner: object, name: str, replacement: Method) -> Iterator[None]:
    """This thread's calls of the method become `replacement(original, self, ...)`."""
    thread = threading.get_ident()
    with _lock:
        patch = _patches[owner, name] = _patches.get((owner, name)) or _Patch(owner, name)
        own = patch.replacements.setdefault(thread, [])
        own.append(replacement)
    try:
        yield
    finally:
        with _lock:
            own.pop()
            if not own:
                del patch.replacements[thread]
            if not patch.replacements:
                setattr(owner, name, _patches.pop((owner, name)).original)
