import json
from typing import NamedTuple

import pytest

from fedcore.cli import main

QUICK = ("--workers", "0", "--model", "linear", "--clients", "4", "--batch-size", "64")


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def fedcore(capsys, tmp_path, monkeypatch):
    """Call the command in this process, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def call(*argv):
        capsys.readouterr()
        return Ended(main([str(word) for word in argv]), *capsys.readouterr())

    return call


@pytest.fixture
def run(fedcore):
    """A quick `fedcore run` on the embedded digits."""
    return lambda *argv: fedcore("run", *QUICK, *argv)
