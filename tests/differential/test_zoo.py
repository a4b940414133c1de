"""Every case runs in process. On workers, those run whose model or data is hard to send
there; `--workers` without names runs them all."""

import runpy
import sys
from pathlib import Path

import pytest

from fedcore.executors import Processes

ON_WORKERS = {
    "torch_models": ["weight-normed lstm", "pruned", "quantization-aware by channel"],
    "own_models": ["extra state", "lambda over self", "decay by hook"],
    "changed_models": ["wrapped for checkpointing"],
    "data_forms": ["loader of a stream, LocalSGD", "generator"],
    "pretrained_models": ["lora over batch norm"],
}


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """Runs a zoo as `__main__`, without the seconds that a new interpreter takes to start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(Processes, "_entered", 1)  # Its pool is then the one that all tests share.

    def run(zoo, *arguments):
        monkeypatch.setattr(sys, "argv", [zoo, *arguments])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(Path(__file__).with_name(f"{zoo}.py")), run_name="__main__")
        printed = capsys.readouterr()
        assert not ended.value.code, printed.out + printed.err
        return printed

    return run


@pytest.mark.parametrize("workers", [False, True], ids=["in process", "on workers"])
@pytest.mark.parametrize("zoo", ON_WORKERS)
def test_a_federation_ends_as_the_plain_loop_does_or_says_why_not(zoo, workers, run_script):
    printed = run_script(zoo, *(["--workers", *ON_WORKERS[zoo]] if workers else []))
    assert printed.out.endswith(" cases, 0 differences\n")


@pytest.mark.parametrize("zoo", ["torch_models", "own_models"])
def test_fast_training_ends_as_the_plain_path_does(zoo, run_script):
    assert run_script(zoo, "--fast").err.count("in groups") > 15
