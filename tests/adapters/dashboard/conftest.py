import asyncio
import math

import pytest

from fedcore import events
from fedcore.checkpointing import KeepLastN
from fedcore.harness import Experiment, bench
from tests import small
from tests.adapters.dashboard.browser import CHROMIUM, DRIVER, chromium
from tests.adapters.dashboard.runs import forged, played, troubled_run, ward_run


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    if not (CHROMIUM and DRIVER):
        pytest.skip("needs chromium and chromedriver on the PATH")
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "finished"
    troubled_run(path, checkpointing=KeepLastN(2))
    return path


@pytest.fixture(scope="session")
def long_run(tmp_path_factory):
    """10,000 rounds of a falling loss, with one spike, one NaN and one slow client."""
    path = tmp_path_factory.mktemp("runs") / "long"
    odd = {4321: 50.0, 7777: math.nan}
    with forged(path) as log:
        log.commit(
            *(
                event
                for n in range(2, 10_001)
                for event in played(n, {f"c{n}": 1, "b": 1.2, "slow": 4}, loss=odd.get(n, 1 / n))
            ),
            events.PrivacySpent(2.5, 1e-6, round=10_000),
            events.RunFinished("completed", round=10_000),
        )
    return path


@pytest.fixture(scope="session")
def wards(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "wards"
    ward_run(path)
    return path


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A folder with a run of 6 rounds, its fork after round 2, and a run that was steered."""
    path = tmp_path_factory.mktemp("family")
    parent = small.federation(run_dir=path / "parent", rounds=6, config={"lr": 0.1})
    parent.run()
    parent.fork(at=2, run_dir=path / "fork", config={"lr": 0.5}, without=["c0"]).run()

    async def steer():
        steered = small.federation(run_dir=path / "steered", rounds=2, config={"lr": 0.1})
        async with steered.start(paused=True) as run:
            await run.configure(config={"lr": 0.02}, rounds=4)
            await run.remove_clients(["c3"])
            await run.resume()
            await run.result()

    asyncio.run(steer())
    return path


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    """The folder and the report of two rates with three seeds each."""
    path = tmp_path_factory.mktemp("sweep")
    plan = {"grid": {"task.lr": [0.02, 0.2]}, "seeds": [0, 1, 2]}
    quick = {"model": "linear", "rounds": 3, "workers": 0, "task": {"batch_size": 400}}
    experiment = Experiment.of({**quick, "data": {"clients": 2}, "sweep": plan})
    return path, bench(experiment, path, plots=False)
