import pytest

from bench import gpu
from tests.devices.accelerated import DEVICE

SMALL = f"--device {DEVICE} --megabytes 4 --repeats 1 --rounds 2 --cohort 2".split()


def test_the_benchmark_reports_its_three_goals(capsys):
    assert gpu.main([*SMALL, "--only", "transfers", "rounds", "--workloads", "mlp"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("The goal of") == 3
    assert "Clients trained one by one" in printed


def test_it_fails_if_the_runners_disagree(monkeypatch, capsys):
    monkeypatch.setattr(gpu.rounds, "LR", 0.05)
    assert gpu.main([*SMALL, "--only", "rounds", "--workloads", "mlp"]) == 1
    assert "disagree" in capsys.readouterr().out


def test_it_refuses_a_cpu(capsys):
    with pytest.raises(SystemExit):
        gpu.main(["--device", "cpu"])
    assert "needs an accelerator" in capsys.readouterr().err
