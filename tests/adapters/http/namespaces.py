"""Machines as network namespaces, each with one cable to a hub. None reaches anything else."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.adapters.http.rig import until

_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


class Machine:
    """A namespace, which lasts as long as the process that holds it."""

    def __init__(self, stack):
        self._stack = stack
        holder = self._keep(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        self.pid = holder.pid
        own = Path("/proc/self/ns/net").readlink()
        until(lambda: Path(f"/proc/{self.pid}/ns/net").readlink() != own)
        self.do("ip", "link", "set", "lo", "up")

    def do(self, *command):
        subprocess.run(self._inside(command), check=True, env={"PATH": _PATH})

    def start(self, *command, log, **settings):
        with log.open("ab") as errors:
            process = subprocess.Popen(
                self._inside(command), stdout=subprocess.PIPE, stderr=errors, **settings
            )
        return self._keep(process)

    def _inside(self, command):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, command)]

    def _keep(self, process):
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


class Network(ExitStack):
    HUB = "10.77.0.1"

    def __enter__(self):
        tools = all(shutil.which(name, path=_PATH) for name in ("ip", "nft", "unshare", "nsenter"))
        if (
            not tools
            or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode
        ):
            pytest.skip("needs root, iproute2 and nftables")
        self.hub = Machine(self)
        self.hub.do("ip", "link", "add", "switch", "type", "bridge")
        self.hub.do("ip", "address", "add", f"{self.HUB}/24", "dev", "switch")
        self.hub.do("ip", "link", "set", "switch", "up")
        self._count = 1
        return self

    def machine(self):
        """Its firewall lets no connection in."""
        self._count += 1
        machine, port = Machine(self), f"port{self._count}"
        peer = ["peer", "name", "cable", "netns", machine.pid]
        self.hub.do("ip", "link", "add", port, "type", "veth", *peer)
        self.hub.do("ip", "link", "set", port, "master", "switch", "up")
        machine.do("ip", "address", "add", f"10.77.0.{self._count}/24", "dev", "cable")
        machine.do("ip", "link", "set", "cable", "up")
        machine.do("nft", _table("wall", "tcp flags & (syn | ack) == syn drop"))
        return machine


def partition(machine):
    """Packets to the machine vanish, and neither end is told."""
    machine.do("nft", _table("cut", "drop"))


def heal(machine):
    machine.do("nft", "delete table ip cut")


def _table(name, rule):
    chain = "chain {0} {{ type filter hook {0} priority 0; {1}; }};"
    return f"table ip {name} {{ {chain.format('input', rule)} }}"
