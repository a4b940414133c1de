"""A machine of its own for Ray, gloo and Slurm, which listen on every interface and call out.

It has only a loopback network, its own host names and home folder, and its own processes, which
all end with it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
HOSTS = "localhost node01 fedcore-0.fedcore fedcore-1.fedcore"

_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
_BOOT = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm resolves no name on a host that has only 127.0.0.1.
hostname node01
mount --bind hosts /etc/hosts
mount --bind resolv.conf /etc/resolv.conf
echo up
read forever
"""
_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # On a busy machine, Ray would take slow processes for dead ones.
    "RAY_health_check_timeout_ms": "60000",
    "RAY_raylet_start_wait_time_s": "45",
    "RAY_worker_register_timeout_seconds": "300",
}
_FOREIGN = ("SLURM", "KUBERNETES", "RAY_", "PYTEST")


class Sandbox:
    def __init__(self, home, holder):
        self.home = home
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)},
            **_SETTINGS,
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "PYTHONPATH": str(ROOT),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
        }
        spaces = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}
        self._enter = ["nsenter", *(f"--{k}=/proc/{holder}/ns/{v}" for k, v in spaces.items())]

    def start(self, *command, **env):
        return subprocess.Popen(
            [*self._enter, f"--wd={self.home}", *map(str, command)],
            env={**self.env, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, **env):
        """The command's output. It must succeed."""
        return finish(self.start(*command, **env))


def finish(process):
    output, _ = process.communicate(timeout=550)
    assert process.returncode == 0, output
    return output


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.1)
    return found


@contextmanager
def sandboxed():
    usable = shutil.which("unshare") and shutil.which("ip", path=f"{os.defpath}:/usr/sbin:/sbin")
    if not usable or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs Linux namespaces: run .ci/cluster, and the tests as root")
    # Ray's sockets lie here, and a socket's path may be only 107 bytes long.
    with tempfile.TemporaryDirectory(prefix="fc", dir="/tmp", ignore_cleanup_errors=True) as name:
        home = Path(name)
        (home / "hosts").write_text(f"127.0.0.1 {HOSTS}\n")
        (home / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud this is.
        with subprocess.Popen(
            [*_UNSHARE, "bash", "-ec", _BOOT],
            cwd=home,
            env={"PATH": f"{os.defpath}:/usr/sbin:/sbin"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as holder:
            assert holder.stdout.readline() == b"up\n"
            yield Sandbox(home, holder.pid)
