"""`fedcore dashboard`: serve the page of one run or several until interrupted."""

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
from fedcore_adapters.dashboard.source import is_vacant, runs_within
from fedcore_adapters.http import Coordinator, Credentials, serve
from fedcore_adapters.http.addresses import is_loopback
from fedcore_adapters.http.tls import read_text


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    for folder in map(Path.expanduser, arguments.run_dirs):
        if not (runs_within(folder) or (arguments.wait and is_vacant(folder))):
            open_run(folder).close()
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
            watcher=Dashboard(arguments.run_dirs),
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


def _parser() -> argparse.ArgumentParser:
    parser = parser_for(
        "dashboard",
        "Watch a live or finished run in a browser, or compare several. It only reads the run "
        "folders, and serves until you press Ctrl-C.",
        "The page needs a token: give it as the password, with any name. The command makes a new "
        "one and keeps it, until it ends, in a file that only you can read. On a terminal it also "
        "prints a link that holds the token. A program sends `Authorization: Bearer TOKEN`.",
    )
    add = parser.add_argument
    folders = "a run folder, or a folder of runs such as that of `fedcore bench`"
    add("run_dirs", type=Path, nargs="+", metavar="RUN_DIR", help=folders)
    add("--wait", action="store_true", help="the run or the sweep need not have begun")
    host = "the address to listen on (default: 127.0.0.1); beyond loopback, use TLS or --insecure"
    add("--host", default="127.0.0.1", metavar="ADDRESS", help=host)
    add("--port", type=int, default=0, metavar="N", help="(default: any that is free)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--token-file", type=Path, metavar="FILE", help="use this token, and not a new one")
    made = "use the watch token and the certificate that `fedcore credentials` made"
    either("--credentials", type=Path, metavar="DIR", help=made)
    add("--certificate", type=Path, metavar="PEM", help="turn TLS on with your own certificate")
    add("--key", type=Path, metavar="PEM", help="its key, if that is in another file")
    add("--insecure", action="store_true", help="allow plain HTTP beyond loopback")
    return parser
