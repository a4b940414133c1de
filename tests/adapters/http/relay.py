"""A TCP relay on loopback that plays a bad network."""

import select
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    """idle: cut connections after this many quiet seconds.
    budget: cut each connection once it has carried this many bytes in one direction.
    swallow: cut the connection in place of the answer to each request that this accepts.
    tunnel: expect a CONNECT first, as a forward proxy does.
    """

    def __init__(self, url, *, idle=None, budget=None, swallow=None, tunnel=False):
        self._target = ("127.0.0.1", urlsplit(url).port)
        self._idle, self._budget, self._swallow, self._tunnel = idle, budget, swallow, tunnel
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.down = False
        self.cuts = self.sent = self.received = 0
        self.tunnels = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.down = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[near], daemon=True).start()

    def _carry(self, near):
        with near, suppress(OSError), socket.create_connection(self._target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tunnel:
                self.tunnels.append(near.recv(4096))
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            if self._pump(near, far):
                self.cuts += 1

    def _pump(self, near, far):
        """Whether it was this relay that ended the connection."""
        left, doomed = dict.fromkeys((near, far), self._budget or 1 << 60), False
        while ready := select.select([near, far], [], [], self._idle)[0]:
            for source in ready:
                if not (data := source.recv(min(1 << 16, left[source]))):
                    return False
                if self.down or (doomed and source is far):
                    return True
                if source is near:
                    doomed = doomed or bool(self._swallow and self._swallow(data))
                    self.sent += len(data)
                else:
                    self.received += len(data)
                (far if source is near else near).sendall(data)
                left[source] -= len(data)
                if not left[source]:
                    return True
        return True
