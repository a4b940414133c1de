"""A proxy in front of a coordinator that notes every body on its way there, by the site's token."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Received:
    def __init__(self) -> None:
        self._bodies: dict[str, list[bytearray]] = defaultdict(list)
        self._uploads: dict[str, bytearray] = {}

    def add(self, token: str, query: dict[str, str], body: bytes) -> None:
        """The pieces of an upload make one message."""
        if (message := self._uploads.get(query.get("upload", ""))) is None:
            self._bodies[token].append(message := bytearray())
            self._uploads |= {query["upload"]: message} if "upload" in query else {}
        offset = int(query.get("offset", 0))
        message[offset : offset + len(body)] = body

    def messages(self, token: str) -> list[tuple[int, str]]:
        """The size and the SHA-256 of each."""
        return [(len(m), hashlib.sha256(m).hexdigest()) for m in self._bodies[token] if m]


@contextmanager
def recording(port: int) -> Iterator[tuple[str, Received]]:
    """The proxy's address, and what has passed. The coordinator is on loopback, without TLS."""
    received = Received()

    class Forwarder(BaseHTTPRequestHandler):
        def forward(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            token = self.headers["authorization"].removeprefix("Bearer ")
            received.add(token, dict(parse_qsl(urlsplit(self.path).query)), body)
            onward = HTTPConnection("127.0.0.1", port)
            with suppress(OSError):  # The site sees a broken connection, and tries again.
                onward.request(self.command, self.path, body, dict(self.headers))
                answer = onward.getresponse()
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer.read())
            onward.close()

        do_GET = do_POST = do_PUT = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()
