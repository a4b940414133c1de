"""Every case runs in process. On workers, those run whose model or data is hard to send
there; `--workers` without names runs them all."""

import subprocess
import sys
from pathlib import Path

import pytest

ON_WORKERS = {
    "torch_models": ["weight-normed lstm", "pruned", "quantization-aware by channel"],
    "own_models": ["extra state", "lambda over self", "decay by hook"],
    "changed_models": ["wrapped for checkpointing"],
    "data_forms": ["loader of a stream, LocalSGD", "generator"],
    "pretrained_models": ["lora over batch norm"],
}


@pytest.mark.parametrize("workers", [False, True], ids=["in process", "on workers"])
@pytest.mark.parametrize("zoo", ON_WORKERS)
def test_a_federation_ends_as_the_plain_loop_does_or_says_why_not(zoo, workers, tmp_path):
    script = Path(__file__).with_name(f"{zoo}.py")
    arguments = ["--workers", *ON_WORKERS[zoo]] if workers else []
    done = subprocess.run(
        [sys.executable, script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(" cases, 0 differences\n")


@pytest.mark.parametrize("zoo", ["torch_models", "own_models"])
def test_fast_training_ends_as_the_plain_path_does(zoo, tmp_path):
    command = [sys.executable, Path(__file__).with_name(f"{zoo}.py"), "--fast"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr.count("in groups") > 15
