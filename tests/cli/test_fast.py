"""`fedcore run` and `LocalSGD(fast=True)`."""

from pathlib import Path

import pytest

from fedcore.harness import Experiment, federation


@pytest.mark.parametrize("fast", [True, False])
def test_a_new_run_is_fast_and_a_stored_one_goes_on_as_it_began(fedcore, fast):
    Path("e.toml").write_text('model = "linear"\nworkers = 0\n[task]\nbatch_size = 64')
    plain = Experiment.read("e.toml")
    stated = plain.changed({"task.fast": fast, "rounds": 3})
    expected = federation(stated).run().weights_sha256
    assert expected != federation(stated.changed({"task.fast": not fast})).run().weights_sha256
    if fast:
        assert fedcore("run", "e.toml", "--run-dir", "r", "--rounds", 2).status == 0
    else:
        federation(plain.changed({"rounds": 2}), run_dir="r").run()
    for words in (["run", "e.toml", "--run-dir", "r"], ["fork", "r", "e.toml", "--at", 1]):
        assert fedcore(*words, "--rounds", 3, "--json").json["weights_sha256"] == expected
    assert fedcore("replay", "r", "e.toml", "--rounds", 3).status == 0
