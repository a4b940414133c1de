"""Values as short text for a terminal. The command imports this before it may load torch."""

import shlex
from collections.abc import Mapping
from typing import Any

import msgspec


def printable(value: object) -> str:
    """Escape the control characters in text from data or a site, which could steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def figure(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3g}"


def metrics_line(metrics: Mapping[str, Mapping[str, float]], limit: int = 4) -> str:
    """Such as `train loss 0.31 | test accuracy 0.93, loss 0.25`.

    Where clients and the server both test, the clients' results come first. Each part shows
    `limit` metrics, and never drops the accuracy or the loss for another.
    """
    parts = []
    for split in ("train", "val", "test"):
        values = metrics.get(split, {})
        at_clients = [name for name in values if name.startswith("clients/")]
        rest = [name for name in values if name not in at_clients]
        for title, names in ((split, at_clients), ("central " * bool(at_clients) + split, rest)):
            names.sort(key=lambda name: name.removeprefix("clients/") not in ("accuracy", "loss"))
            if shown := [f"{printable(name)} {figure(values[name])}" for name in names[:limit]]:
                parts.append(f"{title} {', '.join(shown)}")
    return " | ".join(parts)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def command(*words: object) -> str:
    """Write `fedcore` and these words as a command that can be pasted into a shell."""
    return shlex.join(["fedcore", *map(str, words)])


def json_line(value: Any) -> str:
    """Write a value as strict JSON, in which NaN and the infinities are null."""
    return msgspec.json.encode(value).decode()
