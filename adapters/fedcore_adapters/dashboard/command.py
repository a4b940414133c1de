"""`fedcore dashboard`: serve one run's page until interrupted."""

import argparse
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from starlette.responses import RedirectResponse
from starlette.routing import Route

from fedcore import open_run
from fedcore.cli.plugins import parser_for, printable
from fedcore.errors import InvalidInput
from fedcore_adapters.dashboard.app import Dashboard
from fedcore_adapters.http import Coordinator, Credentials, serve
from fedcore_adapters.http.addresses import is_loopback
from fedcore_adapters.http.tls import read_text


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    if not arguments.wait or (arguments.run_dir.exists() and not _is_empty(arguments.run_dir)):
        open_run(arguments.run_dir).close()
    credentials = Credentials(arguments.credentials) if arguments.credentials else None
    certificate = arguments.certificate or (credentials.certificate if credentials else None)
    if not (certificate or arguments.insecure or is_loopback(arguments.host)):
        raise InvalidInput(
            f"Plain HTTP on {arguments.host} would show the token to the network. "
            "Pass --credentials or --certificate, or else --insecure."
        )
    with ExitStack() as stack:
        made = None if credentials or arguments.token_file else secrets.token_urlsafe(24)
        token_file = stack.enter_context(_private_file(made)) if made else arguments.token_file
        # A coordinator without a run only checks callers, with a served run's limits and TLS.
        host = Coordinator(
            credentials.tokens if credentials else {},
            watch_token=read_text(token_file).strip() if token_file else None,
            watcher=Dashboard(arguments.run_dir),
            insecure=arguments.insecure,
        )
        host.app.routes.append(Route("/", RedirectResponse("watch/")))
        address = {"host": arguments.host, "port": arguments.port}
        url = stack.enter_context(
            serve(host, certificate=certificate, key=arguments.key, **address)
        )
        _announce(f"{url}/watch/", credentials.watch_token if credentials else token_file, made)
        while True:
            time.sleep(0.5)  # Not for ever at once: a signal may be delivered to another thread.


def _announce(url: str, token_file: Path, made: str | None) -> None:
    """A token is printed only on a terminal, since any other output may be a log."""
    print(f"Watching at {url}")
    print(f"Sign in with any name; the password is in {printable(token_file)}")
    if made and sys.stdout.isatty():
        print(f"Or open {url.replace('://', f'://watch:{made}@')}")
    print("Ctrl-C ends it.", flush=True)


@contextmanager
def _private_file(token: str) -> Iterator[Path]:
    descriptor, name = tempfile.mkstemp(prefix="fedcore-", suffix=".token")
    try:
        with os.fdopen(descriptor, "w") as file:
            print(token, file=file)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def _is_empty(place: Path) -> bool:
    return place.is_dir() and not any(place.iterdir())


def _parser() -> argparse.ArgumentParser:
    parser = parser_for("dashboard", "Watch a live or finished run in a browser.")
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR")
    add("--wait", action="store_true", help="the run need not have begun")
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", type=int, default=0, help="(any that is free)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--token-file", type=Path, metavar="FILE", help="use this token, and not a new one")
    either("--credentials", type=Path, metavar="DIR", help="use its watch token and certificate")
    add("--certificate", type=Path, metavar="PEM", help="turn TLS on")
    add("--key", type=Path, metavar="PEM", help="its key, if that is in another file")
    add("--insecure", action="store_true", help="allow plain HTTP beyond loopback")
    return parser
