import msgspec
import pytest
import torch

from bench.speed import main
from bench.speed.inputs import Inputs
from bench.speed.report import report
from bench.speed.results import Figures, Repeat, Results, disagreements


def figures(seconds, memory=100, drift=0.0, accuracy=0.5):
    repeat = Repeat(
        seconds=[seconds] * 3, first_round=1, memory=memory, accuracy=accuracy, drift=drift
    )
    return Figures.of([repeat], processes=1, threads=1)


def results(**runners):
    return Results(hardware="a box", device="cpu", figures={"mlp": runners})


@pytest.mark.parametrize(
    ("plain", "ours", "memory", "status"),
    [(2, 1, 100, 0), (4, 2, 100, 0), (2, 1.3, 100, 1), (1, 1, 100, 1), (2, 1, 130, 1)],
)
def test_a_slower_machine_is_no_regression(tmp_path, plain, ours, memory, status):
    old = results(plain=figures(2), fedcore=figures(1))
    new = results(plain=figures(plain), fedcore=figures(ours, memory))
    (tmp_path / "old").write_bytes(msgspec.json.encode(old))
    (tmp_path / "new").write_bytes(msgspec.json.encode(new))
    assert main(["--compare", str(tmp_path / "old"), str(tmp_path / "new")]) == status


def test_targets_are_judged():
    text = report(results(plain=figures(2), pfl=figures(1.2), fedcore=figures(1)))
    met, missed = (line for line in text.splitlines() if "at least" in line)
    assert all(word in met for word in ("to plain", "2.00x", "met"))
    assert all(word in missed for word in ("to pfl", "1.20x", "missed"))


@pytest.mark.parametrize("fault", [{"drift": 0.1}, {"drift": float("nan")}, {"accuracy": 0.48}])
def test_a_runner_that_ends_elsewhere_is_named(fault):
    (found,) = disagreements(results(plain=figures(1), pfl=figures(1, **fault)))
    assert "pfl disagrees with plain" in found


def test_drift_is_a_share_of_the_way(tmp_path):
    inputs = Inputs(tmp_path, "noop")
    start = torch.load(tmp_path / "noop.pt")
    assert inputs.judge({name: t + 4 for name, t in start.items()}) == (None, 0)
    assert inputs.judge({name: t + 3 for name, t in start.items()})[1] == pytest.approx(0.25)
