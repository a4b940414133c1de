"""Odd names in a user's files reach run folders and terminals as text."""

import os

import pytest

from fedcore.cli.dispatch import main
from tests.data.samples import HEADER, patients, save

QUICK = ["--label", "outcome", "--clients", "2", "--model", "linear", "--workers", "0"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_on_a_path_that_is_not_utf8_resumes(tmp_path, capsys):
    path = save(tmp_path / os.fsdecode(b"m\xfcnchen.csv"), [HEADER, *patients()])
    assert main(["run", "--data", str(path), *QUICK, "--rounds", "1", "--run-dir", "r"]) == 0
    assert main(["run", "--rounds", "2", "--run-dir", "r"]) == 0
    assert "Resuming after round 1" in capsys.readouterr().out


def test_a_sweep_shows_an_escape_code_as_text(tmp_path, capsys):
    path = save(tmp_path / os.fsdecode(b"m\xfcnchen.csv"), [HEADER, *patients()])
    save(tmp_path / "e.toml", 'rounds = 1\n[sweep.cases."x\\u001bc"]\ntask.lr = 0.1\n')
    assert main(["bench", "e.toml", "--data", str(path), *QUICK, "--no-plots"]) == 0
    out, err = capsys.readouterr()
    assert "x1bc" in out.replace("\\", "")
    assert "\x1b" not in out + err
