"""A machine of its own for Ray, Flower, gloo and Slurm, which listen everywhere and call out.

It has only a loopback network, its own host names and home folder, and its own processes, which
all end with it. It needs Linux, root, `unshare` and `ip`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent

_HOSTS = "localhost node01 fedcore-0.fedcore fedcore-1.fedcore"
_SYSTEM_PATH = f"{os.defpath}:/usr/sbin:/sbin"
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
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # On a busy machine, Ray would take slow processes for dead ones.
    "RAY_health_check_timeout_ms": "60000",
    "RAY_raylet_start_wait_time_s": "45",
    "RAY_worker_register_timeout_seconds": "300",
}
_FOREIGN = ("SLURM", "KUBERNETES", "RAY_", "PYTEST")


class Sandbox:
    def __init__(self, home: Path, holder: int) -> None:
        self.home = home
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)},
            **_SETTINGS,
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "PYTHONPATH": f"{ROOT}:{ROOT / 'adapters'}",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:{_SYSTEM_PATH}",
        }
        spaces = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}
        self._enter = ["nsenter", *(f"--{k}=/proc/{holder}/ns/{v}" for k, v in spaces.items())]

    def start(self, *command: object, **env: str) -> "subprocess.Popen[str]":
        """Start in the home folder. Standard output and error go to one pipe."""
        return self._popen(command, env, subprocess.STDOUT)

    def run(self, *command: object, **env: str) -> str:
        """The command's standard output and error. It must succeed."""
        return finish(self.start(*command, **env))

    def _popen(
        self, command: tuple[object, ...], env: dict[str, str], stderr: int
    ) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            [*self._enter, f"--wd={self.home}", *map(str, command)],
            env={**self.env, **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )


def finish(process: "subprocess.Popen[str]") -> str:
    output, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{process.args!r} failed:\n{output[-20_000:]}{(errors or '')[-5000:]}")
    return output


def available() -> bool:
    if not (shutil.which("unshare") and shutil.which("ip", path=_SYSTEM_PATH)):
        return False
    return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


@contextmanager
def sandboxed() -> Iterator[Sandbox]:
    # Ray's sockets lie here, and a socket's path may be only 107 bytes long.
    with tempfile.TemporaryDirectory(prefix="fc", dir="/tmp", ignore_cleanup_errors=True) as name:
        home = Path(name)
        (home / "hosts").write_text(f"127.0.0.1 {_HOSTS}\n")
        (home / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud this is.
        with subprocess.Popen(
            [*_UNSHARE, "bash", "-ec", _BOOT],
            cwd=home,
            env={"PATH": _SYSTEM_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as holder:
            if holder.stdout is None or holder.stdout.readline() != b"up\n":
                raise RuntimeError("A sandbox needs Linux, root and the package iproute2.")
            yield Sandbox(home, holder.pid)


def run_offline(python: Path, script: Path, *arguments: object) -> str:
    """The standard output of a peer's script, run in a sandbox of its own."""
    with sandboxed() as box:
        env = {"PATH": f"{python.parent}:{_SYSTEM_PATH}", "PYTHONPATH": ""}
        return finish(box._popen((python, "-P", script, *arguments), env, subprocess.PIPE))
