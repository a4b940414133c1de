"""Flower starts Ray, which listens on every interface and calls out. Here it has only loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
_BOOT = """
ip link set lo up
hostname localhost
mount --bind resolv.conf /etc/resolv.conf
exec "$@"
"""
_QUIET = {
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def run_offline(python: Path, script: Path, *arguments: object) -> str:
    """The script's standard output. It needs root, `unshare` and `ip`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "resolv.conf").write_text("nameserver 127.0.0.1\n")
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud this is.
        path = f"{python.parent}:{os.defpath}:/usr/sbin:/sbin"
        done = subprocess.run(
            [*_UNSHARE, "sh", "-ec", _BOOT, "sh", python, "-P", script, *map(str, arguments)],
            cwd=home,
            env={**_QUIET, "HOME": home, "RAY_TMPDIR": home, "PATH": path},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"{script.name} failed in its network namespace:\n{done.stderr[-3000:]}")
    return done.stdout
