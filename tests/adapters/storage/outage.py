"""Runs in a sandbox: kill the server during a run, bring it back, and resume from it elsewhere."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from fedcore import errors, events
from fedcore_adapters.storage import RemoteStorage
from fedcore_adapters.storage.buckets import bucket_at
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
RIGHTS = {
    "admin": ["Admin", "Read", "Write", "List"],
    "tester": [f"{action}:runs/first/*" for action in ("Read", "Write", "List")],
}
USERS = [
    {"name": name, "actions": actions, "credentials": [{"accessKey": name, "secretKey": "secret"}]}
    for name, actions in RIGHTS.items()
]


def make_bucket(options):
    import s3fs

    files = s3fs.S3FileSystem(**options | {"key": "admin"})
    for name in ("runs", "empty"):
        files.makedirs(name, exist_ok=True)


def check_requests(options):
    """A mistyped bucket is refused before any training, and deletes do not wait for each other."""
    import s3fs

    requests, call = [], s3fs.S3FileSystem._call_s3

    async def noting(self, method, *arguments, **keywords):
        requests.append(method)
        answer = await call(self, method, *arguments, **keywords)
        requests.append("answer")
        return answer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem, "_call_s3", noting)
        mistyped = RemoteStorage("s3://rusn/first", **options | {"key": "admin"})
        with pytest.raises(errors.InvalidInput, match="bucket of s3://rusn/first does not exist"):
            stateful(run_dir="c", storage=mistyped).run()
        assert not {"create_bucket", "put_object"} & set(requests)
        assert not bucket_at("s3://empty/first", options | {"key": "admin"}).lacks_bucket()

        names, bucket = [str(n) for n in range(20)], bucket_at("s3://runs/first/more", options)
        bucket.put("blobs", dict.fromkeys(names, b"x"))
        requests.clear()
        bucket.delete("blobs", names)
        assert ("delete_object", "delete_object") in pairwise(requests)
        assert bucket.names("blobs") == []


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
    Path("users.json").write_text(json.dumps({"identities": USERS}))
    servers = [start()]
    for _ in range(120):
        with suppress(Exception):
            if url.startswith("s3"):
                make_bucket(options)
            storage()._bucket.put("probe", {"up": b"yes"})
            break
        time.sleep(0.5)

    first = stateful(rounds=4, config=config, run_dir="a", storage=storage()).run()
    assert first.store.events(events.SubscriberFailed)
    log = first.store.events()
    shutil.rmtree("a")
    second = stateful(run_dir="b", storage=storage()).run()
    assert second.store.events(limit=len(log)) == log
    if url.startswith("s3"):
        check_requests(options)
    print(second.weights_sha256)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*SERVERS[sys.argv[1]])
