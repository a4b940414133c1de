"""A coordinator and its sites on loopback. Like the programs, this runs on release 0.1.0 too.

`python -m tests.compatibility.deployment ROLE` plays one end for each line of its input.
"""

import sys
from contextlib import contextmanager

import anyio

import fedcore
from fedcore.weights import weights_sha256
from fedcore_adapters.http import Coordinator, join, serve
from tests.compatibility import programs

TOKENS = {site: f"token-of-{site}" for site in programs.SITES}


@contextmanager
def coordinating(settings, tokens=TOKENS, wrap=lambda app: app, **tls):
    """Gives the address, and the federation to run."""
    coordinator = Coordinator(tokens, wait=60)
    coordinator.app = wrap(coordinator.app)
    with serve(coordinator, **tls) as url:
        yield url, programs.federation(clients=programs.SITES, executor=coordinator, **settings)


def join_all(url, settings, options=lambda site: {"token": TOKENS[site]}):
    """Be all the sites, and return the digests of the final weights that they got."""
    digests, model = set(), settings.get("model") or programs.net()

    async def one(site):
        part = await join(
            url,
            task=programs.TASK,
            model=model,
            data=programs.data_of(site),
            stages=[programs.Handshake],
            executor=fedcore.executors.InProcess(),
            patience=60,
            **options(site),
        )
        digests.add(weights_sha256(part.weights))

    async def everyone():
        async with anyio.create_task_group() as tasks:
            for site in programs.SITES:
                tasks.start_soon(one, site)

    anyio.run(everyone)
    return digests


def main(role):
    print(fedcore.__file__, flush=True)
    for line in sys.stdin:
        name, *url = line.split()
        settings = programs.SERVED[name]()
        if role == "sites":
            print(*join_all(*url, settings), flush=True)
            continue
        with coordinating(settings) as (url, federation):
            print(url, flush=True)
            print(federation.run().weights_sha256, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
