"""Runs in a sandbox: kill the server during a run, bring it back, and resume from it elsewhere."""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from fedcore import events
from fedcore_adapters.storage import RemoteStorage
from tests.engine.test_resume import stateful

SERVERS = {
    "weed": (
        "weed server -dir=data -ip=127.0.0.1 -s3 -master.telemetry=false -volume.max=20 "
        "-master.volumeSizeLimitMB=8 -s3.config=users.json",
        "s3://runs/first",
        {
            "key": "tester",
            "secret": "secret",
            "endpoint_url": "http://127.0.0.1:8333",
            "config_kwargs": {"retries": {"max_attempts": 0}},
        },
    ),
    "valkey-server": (
        "valkey-server --bind 127.0.0.1 --dir data --appendonly yes --appendfsync always",
        "valkey://127.0.0.1:6379/0/first",
        {},
    ),
}
USERS = """{"identities": [{"name": "tester", "actions": ["Admin", "Read", "Write", "List"],
"credentials": [{"accessKey": "tester", "secretKey": "secret"}]}]}"""


def main(command, url, options):
    def storage():
        return RemoteStorage(url, patience=200, **options)

    def start():
        return subprocess.Popen(
            command.split(), stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )

    def config(round):
        if round == 2:
            servers[-1].kill()
            servers[-1].wait()
        if round == 4:
            servers.append(start())
        return {"lr": 0.1}

    Path("data").mkdir()
    Path("users.json").write_text(USERS)
    servers = [start()]
    for _ in range(400):
        with suppress(Exception):
            storage()._bucket.put("probe", {"up": b"yes"})
            break
        time.sleep(0.5)

    first = stateful(rounds=4, config=config, run_dir="a", storage=storage()).run()
    assert first.store.events(events.SubscriberFailed)
    log = first.store.events()
    shutil.rmtree("a")
    second = stateful(run_dir="b", storage=storage()).run()
    assert second.store.events(limit=len(log)) == log
    print(second.weights_sha256)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*SERVERS[sys.argv[1]])
