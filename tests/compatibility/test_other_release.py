"""This tree and release 0.1.0, from git's history, are the two ends of one run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fedcore import events
from fedcore.errors import FedcoreWarning, RunMismatch
from fedcore.harness import Experiment, federation
from tests.compatibility import deployment, programs

ROOT = Path(__file__).parents[2]
RELEASE = "00ab50f"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "archive", RELEASE, "fedcore", "adapters"]
    found = subprocess.run(archive, cwd=ROOT, capture_output=True)
    if found.returncode:
        pytest.skip("this copy has no git history")
    subprocess.run(["tar", "-x", "-C", folder], input=found.stdout, check=True)
    return folder


def playing(release, role):
    path = os.pathsep.join(map(str, (release, release / "adapters", ROOT)))
    with subprocess.Popen(
        [sys.executable, "-m", deployment.__name__, role],
        cwd=release,
        env={**os.environ, "PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    ) as process:
        try:
            assert Path(process.stdout.readline()).is_relative_to(release)
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def old_sites(release):
    yield from playing(release, "sites")


@pytest.fixture(scope="module")
def old_coordinator(release):
    yield from playing(release, "coordinator")


@pytest.mark.parametrize("name", programs.SERVED)
def test_released_sites_complete_a_run_of_this_coordinator(name, old_sites):
    expected = programs.federation(**programs.SERVED[name]()).run().weights_sha256
    with deployment.coordinating(programs.SERVED[name]()) as (url, federation):
        print(name, url, file=old_sites.stdin)
        assert federation.run().weights_sha256 == expected
        assert old_sites.stdout.readline().split() == [expected]


@pytest.mark.parametrize("name", programs.SERVED)
def test_these_sites_complete_a_run_of_the_released_coordinator(name, old_coordinator):
    expected = programs.federation(**programs.SERVED[name]()).run().weights_sha256
    print(name, file=old_coordinator.stdin)
    url = old_coordinator.stdout.readline().strip()
    assert deployment.join_all(url, programs.SERVED[name]()) == {expected}
    assert old_coordinator.stdout.readline().strip() == expected


def test_a_run_goes_on_with_the_identifiers_and_codes_that_it_began_with(release, tmp_path):
    rows = (f"{7000 + n},{n * 37 % 50},250.{'1' + '0' * (n % 2)},{n % 3 % 2}" for n in range(120))
    (tmp_path / "rows.csv").write_text("\n".join(["patient_id,age,icd9,ill", *rows]))
    table = {"data": {"source": "rows.csv", "label": "ill"}, "workers": 0, "folder": str(tmp_path)}
    program = (
        "from fedcore.harness import Experiment, federation\n"
        f"federation(Experiment.of({table | {'rounds': 1}}), run_dir='run').run()"
    )
    variables = os.environ | {"PYTHONPATH": f"{release}{os.pathsep}{release / 'adapters'}"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, check=True)
    with pytest.warns(FedcoreWarning, match="preprocessing that it began with"):
        result = federation(Experiment.of(table | {"rounds": 2}), run_dir=tmp_path / "run").run()
    assert [start.round for start in result.store.events(events.RunStarted)] == [0, 1]
    other = table | {"rounds": 3, "data": table["data"] | {"ignore": ["age"]}}
    with pytest.raises(RunMismatch, match="other data"):
        federation(Experiment.of(other), run_dir=tmp_path / "run")
