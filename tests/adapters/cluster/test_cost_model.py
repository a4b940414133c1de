import pytest

from bench.scaling.model import Costs, Machines, Workload, estimate

COSTS = Costs(
    per_round=1, per_client=0.01, commit_per_byte=0.2, fold_per_byte=0.01, receive_per_byte=0.02
)
WORK = Workload(cohort=100, model_bytes=10, client_seconds=2)  # 20 blocks of 10 seconds.


@pytest.mark.parametrize(
    ("machines", "seconds"),
    [
        (Machines(workers=1), 3 + 200 + 0.15),
        (Machines(workers=2, cores=2), 3 + (200 + 3) / 2),
        (Machines(workers=8), 3 + 30 + 4 * 0.15),
        (Machines(workers=64), 3 + 10 + 3),
        (Machines(workers=4, link=1), 3 + 4 * 10 + 1 + 20 * 10.3),
    ],
)
def test_rounds_worked_out_on_paper(machines, seconds):
    assert estimate(COSTS, WORK, machines).round == pytest.approx(seconds)
