"""The platforms' suite."""

import inspect
import json
import math
import re
from collections.abc import Awaitable, Mapping
from pathlib import Path

import anyio

from fedcore.events import RoundCompleted, RoundStarted, RunFinished
from fedcore.ports.platform import Platform
from fedcore.testing.assertions import require, require_same

_NAMES = ("conformance-first", "conformance-second")


def check_platform(platform: Platform) -> None:
    """Check a platform, by calling each method as a run does.

    Its rank and addresses must agree, its folders must last, and its context must be plain JSON.
    The platform sees a made-up round and makes two folders.
    """
    require(isinstance(platform, Platform), "A platform needs all five methods of Platform.")
    _check_addresses(platform)
    _check_folders(platform)
    context = platform.get_platform_context()
    require(
        isinstance(context, Mapping) and _is_plain(dict(context)),
        f"The context is logged, so it must map text to plain JSON values, not {context!r}.",
    )
    metrics = {"test/loss": 0.5, "train/odd name\n": math.nan}
    given = dict(metrics)
    platform.consume_metrics(given, 1, context)
    platform.consume_metrics({}, 1)  # A resumed run may report a round again.
    require_same(given, metrics, "consume_metrics must not change the metrics.")
    for callback in platform.get_default_callbacks():
        require(callable(callback), f"A default callback must be callable, not {callback!r}.")
        for event in (
            RoundStarted(2, round=1),
            RoundCompleted({}, round=1),
            RunFinished("completed", round=1),
        ):
            if inspect.iscoroutine(pending := callback(event)):
                anyio.run(_finish, pending)


async def _finish(pending: Awaitable[object]) -> None:
    await pending


def _check_addresses(platform: Platform) -> None:
    rank, addresses = platform.get_distributed_addresses()
    require_same(
        platform.get_distributed_addresses(verbose=False),
        (rank, addresses),
        "The rank and the addresses must be the same each time.",
    )
    ranks = 1 if addresses is None else len(addresses)
    require(
        type(rank) is int and 0 <= rank < ranks,
        f"The rank must be a place in the addresses, or 0 without any: {rank!r} of {addresses!r}.",
    )
    for address in addresses or ():
        port = re.fullmatch(r"\S+:(\d+)", address)
        require(port and 0 < int(port[1]) < 2**16, f'{address!r} must look like "host:port".')


def _check_folders(platform: Platform) -> None:
    folders = list(platform.create_checkpoint_directories(_NAMES))
    require(len(set(folders)) == len(_NAMES), "Each name must get a folder of its own.")
    local = [Path(folder) for folder in folders if "://" not in str(folder)]
    for folder in local:
        require(folder.is_dir(), f"create_checkpoint_directories must make {folder}.")
        (folder / "kept").touch()
    again = list(platform.create_checkpoint_directories(_NAMES))
    require_same(again, folders, "The same names must give the same folders, or nothing resumes.")
    for folder in local:
        require((folder / "kept").exists(), f"Asking for {folder} again must keep its files.")
        (folder / "kept").unlink()


def _is_plain(context: dict[str, object]) -> bool:
    try:
        json.dumps(context)
    except (TypeError, ValueError):
        return False
    return all(isinstance(key, str) for key in context)
