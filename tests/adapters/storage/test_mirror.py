import itertools
import os
import shutil
import sys

import pytest
from fsspec.implementations.local import LocalFileSystem

from fedcore import errors, events, open_run
from fedcore.stores import verify
from fedcore_adapters.storage import RemoteStorage
from tests.adapters.cluster.sandbox import sandboxed
from tests.engine.test_resume import flip, stateful, story


@pytest.fixture(scope="module")
def whole():
    return stateful().run()


def test_a_new_machine_resumes_from_the_remote_copy_alone(tmp_path, whole):
    url, assets = (tmp_path / "remote").as_uri(), {"note": b"kept"}
    first = stateful(rounds=3, run_dir=tmp_path / "a", storage=url, assets=assets).run()
    second = stateful(run_dir=tmp_path / "b", storage=url).run()
    assert (second.weights_sha256, story(second.store)) == (
        whole.weights_sha256,
        story(whole.store),
    )
    assert second.store.events(limit=first.store.count()) == first.store.events()
    assert (second.store.assets(), verify(tmp_path / "b").problems) == (assets, [])
    with pytest.raises(errors.RunMismatch, match="has gone on elsewhere"):
        stateful(run_dir=tmp_path / "a", storage=url).run()


def test_the_remote_copy_does_not_grow_with_the_rounds(tmp_path):
    stateful(rounds=64, run_dir=tmp_path / "run", storage=str(tmp_path / "remote")).run()
    assert len(list(tmp_path.glob("remote/*/*"))) < 25


def test_another_runs_copy_is_never_overwritten(tmp_path):
    stateful(rounds=1, run_dir=tmp_path / "a", storage=str(tmp_path / "remote")).run()
    stateful(rounds=1, run_dir=tmp_path / "b").run()
    with pytest.raises(errors.RunMismatch, match="holds another run"):
        stateful(run_dir=tmp_path / "b", storage=str(tmp_path / "remote")).run()


def test_a_write_that_is_cut_short_is_never_read_as_whole(tmp_path, monkeypatch, whole):
    """Before each write, the bucket is copied as it would be with half of that object in it."""
    remote, numbers, write = tmp_path / "remote", itertools.count(), LocalFileSystem.pipe_file

    def cut_first(self, path, data, **options):
        write(self, path, data[: len(data) // 2], **options)
        shutil.copytree(remote, tmp_path / f"cut-{next(numbers)}")
        write(self, path, data, **options)

    stateful(rounds=1, run_dir=tmp_path / "run", storage=str(remote)).run()
    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "pipe_file", cut_first)
        stateful(rounds=2, run_dir=tmp_path / "run", storage=str(remote)).run()
    starts = set()
    for cut in list(tmp_path.glob("cut-*")):
        resumed = stateful(run_dir=f"{cut}-run", storage=str(cut)).run()
        assert resumed.weights_sha256 == whole.weights_sha256
        assert not resumed.store.events(events.StateDamaged)
        starts.add(resumed.store.last(events.RunStarted).round)
        assert (
            stateful(run_dir=f"{cut}-again", storage=str(cut)).run().store.count(events.RunStarted)
            > 2
        )
    assert starts == {1, 2}


def test_damaged_remote_weights_fall_back_a_round(tmp_path, whole):
    settings = {"storage": str(tmp_path / "remote")}
    stateful(rounds=3, run_dir=tmp_path / "a", **settings).run()
    digest = open_run(tmp_path / "a")._files.find("server", 3)[1].digest
    flip(tmp_path / "remote" / "fedcore-blobs" / digest)
    resumed = stateful(run_dir=tmp_path / "b", **settings).run()
    assert resumed.weights_sha256 == whole.weights_sha256
    assert resumed.store.events(events.StateDamaged)


def test_a_bad_url_is_named_without_its_password():
    with pytest.raises(errors.InvalidInput, match=r"^abacus://host/run cannot be used") as caught:
        RemoteStorage("abacus://me:secret@host/run")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("server", "package"), [("weed", "s3fs"), ("valkey-server", "redis")])
def test_an_outage_of_a_real_server_loses_nothing(server, package, whole):
    pytest.importorskip(package)
    if shutil.which(server) is None:
        pytest.skip(f"needs {server} on the PATH")
    with sandboxed() as box:
        output = box.run(
            sys.executable, "-m", "tests.adapters.storage.outage", server, PATH=os.environ["PATH"]
        )
    assert output.split()[-1] == whole.weights_sha256
