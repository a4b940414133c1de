"""The command hears signals from its start, since the package imports nothing until asked."""

import subprocess
import sys

import pytest

import fedcore

# A signal as torch begins to load. Like a compiled module, this one cannot be interrupted safely.
STOPPED_IN_IMPORT = """
import runpy, signal, sys

class Stop:
    def find_spec(self, name, *rest):
        if name == "torch":
            try:
                signal.raise_signal(signal.{stop})
            except KeyboardInterrupt:
                raise ImportError("initialization failed") from None

sys.meta_path.insert(0, Stop())
runpy.run_module("fedcore", run_name="__main__")
"""


def python(code, *argv, folder=None):
    done = subprocess.run(
        [sys.executable, "-c", code, *argv], capture_output=True, text=True, cwd=folder
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM"])
def test_a_signal_while_torch_loads_exits_130_quietly(tmp_path, stop):
    assert python(STOPPED_IN_IMPORT.format(stop=stop), "run", folder=tmp_path) == (130, "", "")
    assert not list(tmp_path.iterdir())


def test_the_overview_needs_no_torch():
    code = "import sys, fedcore.cli; fedcore.cli.main(['--help']); sys.exit('torch' in sys.modules)"
    assert python(code)[0] == 0


def test_every_name_and_module_is_an_attribute_of_the_package():
    code = """
import sys, fedcore
assert set(fedcore.__all__) <= set(dir(fedcore))
assert fedcore.errors.FedcoreError is fedcore.FedcoreError
from fedcore import *
assert not {'transformers', 'fedcore_adapters'} & set(sys.modules)
"""
    assert python(code) == (0, "", "")


@pytest.mark.parametrize("name", ["Federations", "__wrapped__", "no.such", ""])
def test_another_name_is_no_attribute(name):
    assert not hasattr(fedcore, name)
