"""Against a real Slurm on one node."""

import json
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest

from bench.sandbox import ROOT
from fedcore import events, open_run
from fedcore.cli import main
from fedcore.errors import InvalidInput
from fedcore.weights import weights_sha256
from fedcore_adapters.slurm import expand_nodes
from tests.adapters.cluster.sandbox import sandboxed, wait_until

EXPERIMENT = """
model = "linear"
rounds = 60
cohort = 3
workers = 0
stopping = "dawdling:Dawdle"
"""
DAWDLING = """
import os, time

class Dawdle:
    def stopping(self, round, store):
        if round >= 2 and "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            open("under-way", "w").close()
            time.sleep(2)
"""
PLACE = """
import sys
from fedcore_adapters.slurm import SlurmPlatform

rank, addresses = SlurmPlatform().get_distributed_addresses()
print(sys.argv[1], rank, len(addresses or "1"), file=open("places", "a"))
"""


@pytest.fixture(scope="module")
def slurm():
    if not shutil.which("slurmctld", path="/usr/sbin:/usr/local/sbin"):
        pytest.skip("needs Slurm: run .ci/cluster")
    with sandboxed() as box:
        template = Path(__file__).with_name("slurm.conf").read_text()
        (box.home / "slurm.conf").write_text(template.format(home=box.home))
        box.env["SLURM_CONF"] = str(box.home / "slurm.conf")
        box.run("sh", "-ec", "mkdir state spool; slurmctld; slurmd")
        wait_until(lambda: "idle" in box.start("sinfo").communicate()[0])
        yield box


def test_the_sbatch_script_stops_at_the_warning_and_resumes_exactly(slurm, capsys):
    experiment = slurm.home / "experiment.toml"
    experiment.write_text(EXPERIMENT)
    (slurm.home / "dawdling.py").write_text(DAWDLING)
    script = ROOT / "docs/examples/cluster/fedcore.sbatch"
    job = slurm.run("sbatch", "--parsable", script, experiment).strip()

    def reaches(text):
        shown = slurm.run("scontrol", "show", "job", job)
        assert "JobState=FAILED" not in shown, (slurm.home / f"slurm-{job}.out").read_text()
        return all(part in shown for part in text.split())

    wait_until(lambda: reaches("RUNNING") and (slurm.home / "under-way").exists())
    slurm.run("scancel", "--signal=USR1", job)  # What --signal sends before the time limit.
    wait_until(lambda: reaches("JobState=PENDING Restarts=1"))
    folder = slurm.home / f"runs/slurm-{job}"
    assert (folder / "status.txt").read_text().startswith("stopped, ")
    time.sleep(2)  # slurmd refuses to launch a job in the same second in which it was killed.
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")  # Not in two minutes.
    wait_until(lambda: reaches("JobState=COMPLETED"))

    assert main(["run", str(experiment), "--run-dir", str(slurm.home / "plain"), "--json"]) == 0
    expected = json.loads(capsys.readouterr().out)["weights_sha256"]
    with open_run(folder) as store:
        assert weights_sha256(store.latest()[1]) == expected
        assert [end.reason for end in store.events(events.RunFinished)] == ["stopped", "completed"]
        assert {each.worker for each in store.events(events.UpdateAccepted)} == {0, 1}
        again = store.last(events.RunStarted)
    assert 2 <= again.round < 60
    facts = {"slurm_job": job, "slurm_restarts": "1", "host": "node01", "ranks": 2}
    assert facts.items() <= again.context.items()


def test_a_terminals_shell_runs_alone_and_a_step_started_from_it_has_ranks(slurm):
    (slurm.home / "place.py").write_text(PLACE)
    place = f"{shlex.quote(sys.executable)} place.py"
    (slurm.home / "typed").write_text(
        f'test "$SLURM_PROCID" = 0 || exec {place} beside\n'
        f"{place} shell </dev/null 2>&1 | cat\n"
        f"srun --wait=0 --overlap --unbuffered --ntasks=2 {place} step\n"
    )
    in_terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    shell = ["srun", "--ntasks=2", "--wait=0", "--pty", "sh", "typed"]
    output = slurm.run(sys.executable, "-c", in_terminal, *shell)
    places = sorted((slurm.home / "places").read_text().splitlines())
    assert places == ["beside 0 1", "shell 0 1", "step 0 2", "step 1 2"], output


def test_the_sbatch_script_lets_rank_0_finish_after_the_others(slurm):
    """Even where the cluster's own default is to end a step soon after its first task."""
    (slurm.home / "slow").mkdir()
    (command := slurm.home / "slow/fedcore").write_text(
        '#!/bin/sh\ntest "$SLURM_PROCID" = 0 && sleep "$2" && touch uploaded\nexit 0\n'
    )
    command.chmod(0o755)
    script, path = ROOT / "docs/examples/cluster/fedcore.sbatch", slurm.env["PATH"]
    slurm.run("sbatch", "--wait", script, 4, PATH=f"{command.parent}:{path}")
    assert (slurm.home / "uploaded").exists()


def test_node_lists_expand_as_slurm_expands_them(slurm):
    for nodes in [
        "one",
        "a,b-1,c.example",
        "n[1-3]",
        "n[8-11,3,007-010]",
        "n[098-101],login,m[5]",
        "rack[1-2]gpu[08-10]",
        "[1-2]",
    ]:
        assert expand_nodes(nodes) == slurm.run("scontrol", "show", "hostnames", nodes).split()


@pytest.mark.parametrize(
    "nodes",
    [
        "",
        "a,,b",
        "n[1-",
        "n[]",
        "n[a-b]",
        "n[3-1]",
        "n[[1]]",
        "n[1-99999999999]",
        "[1-999]x[1-999]",
    ],
)
def test_bad_node_lists_are_refused(nodes):
    with pytest.raises(InvalidInput, match="Slurm"):
        expand_nodes(nodes)
