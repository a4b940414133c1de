"""`fedcore audit`: print and verify a site's record of what it sent."""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

from fedcore.cli.plugins import json_line, parser_for, printable
from fedcore.errors import InvalidInput, RunDamaged
from fedcore_adapters.http.site.audit import LOG, AuditEntry, AuditReader

_ABOUT = """
Print all that a site has sent, and check that its audit log is as it was written. Each entry has a
message's kind, size and SHA-256, its counts and metrics, and the settings and privacy in force.
Polls are only counted, and a setting is shown when it changes.

The exit status is 1 if an entry was changed, moved or lost, and the site then refuses to join.
Whoever can write to the folder could write a whole new log, so note the last hash somewhere else,
and compare it with that entry's line in audit.jsonl later.
"""


def main(argv: list[str]) -> int:
    parser = parser_for("audit", _ABOUT)
    parser.add_argument("state_dir", type=Path, metavar="STATE_DIR", help="the site's --state-dir")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print one JSON object with verified, problem, hash, bytes and all entries",
    )
    arguments = parser.parse_args(argv)
    reader = AuditReader(arguments.state_dir)
    entries, damage = list[AuditEntry](), None
    try:
        entries.extend(reader.entries())
    except RunDamaged as error:
        damage = str(error)
    except OSError as error:
        raise InvalidInput(f"{reader.path} cannot be read: {error.strerror}.") from None
    if damage is None and not reader.path.exists():
        raise InvalidInput(f"{arguments.state_dir} has no {LOG}. Name the site's --state-dir.")
    if arguments.json:
        verdict = {"verified": damage is None, "problem": damage, "hash": reader.hash}
        print(json_line({**verdict, "bytes": sum(e.bytes for e in entries), "entries": entries}))
    else:
        _print(entries)
        if damage is None:
            print(f"Verified: {reader.count:,} entries, and the last has the hash {reader.hash}")
    if damage is not None:
        print(printable(damage), file=sys.stderr)
    return int(damage is not None)


def _print(entries: list[AuditEntry]) -> None:
    counts, sizes = Counter[str](), Counter[str]()
    shown: dict[tuple[str, type], Any] = {}
    for entry in entries:
        if entry.bytes:
            counts[entry.what] += 1
            sizes[entry.what] += entry.bytes
        if entry.what == "poll":
            continue
        details = dict(entry.details)
        what = " ".join(filter(None, (details.pop("kind", ""), entry.what)))
        what += f" in round {details.pop('round')}" if "round" in details else ""
        sent = f": {entry.bytes:,} bytes, sha256 {entry.sha256[:16]}" if entry.bytes else ""
        print(printable(f"{entry.number:>5}  {entry.time}  {what}{sent}"))
        for key, value in details.items():
            setting = key in ("run", "config", "stages", "privacy")
            if not setting or value != shown.get((key, type(value)), type(value)()):
                text = value if isinstance(value, str) else json_line(value)
                print(printable(f"{'':7}{key}: {text}"))
            shown[key, type(value)] = value
    for what, count in counts.items():
        print(printable(f"{what}: {count:,} sent, {sizes[what]:,} bytes in all"))
