import asyncio

import pytest

from fedcore import events, get_platform, testing
from fedcore.errors import InvalidInput
from fedcore.executors import InProcess
from fedcore_adapters.cluster import StatusLine
from fedcore_adapters.kubernetes import KubernetesPlatform
from fedcore_adapters.slurm import SlurmPlatform
from fedcore_adapters.torchrun import TorchrunPlatform
from tests.adapters.cluster import seeded

BATCH = {"SLURM_JOB_ID": 77, "SLURM_NTASKS": 5, "SLURM_PROCID": 0}
STEP = {
    **BATCH,
    "SLURM_PROCID": 3,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 5,
    "SLURM_STEP_NODELIST": "gpu[09-10],big",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
INDEXED = {**POD, "JOB_COMPLETION_INDEX": 1, "JOB_NAME": "fl", "FEDCORE_RANKS": 2}
TORCHRUN = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "head", "MASTER_PORT": 4000}


@pytest.fixture(autouse=True)
def termination_log(monkeypatch, tmp_path):
    monkeypatch.setattr(KubernetesPlatform, "termination_log", tmp_path / "termination-log")
    KubernetesPlatform.termination_log.touch()
    return KubernetesPlatform.termination_log


@pytest.mark.parametrize(
    ("variables", "kind", "rank", "addresses"),
    [
        (BATCH, SlurmPlatform, 0, None),
        ({**STEP, "SLURM_STEP_ID": 0xFFFFFFFA}, SlurmPlatform, 0, None),
        (
            {**STEP, "MASTER_PORT": 9},
            SlurmPlatform,
            3,
            ["gpu09:9", "gpu09:9", "gpu10:9", "gpu10:9", "big:9"],
        ),
        ({**BATCH, **POD}, SlurmPlatform, 0, None),
        (POD, KubernetesPlatform, 0, None),
        ({**POD, "JOB_COMPLETION_INDEX": 7}, KubernetesPlatform, 0, None),
        (INDEXED, KubernetesPlatform, 1, ["fl-0.fl:29500", "fl-1.fl:29500"]),
        (
            {**INDEXED, "FEDCORE_SERVICE": "s"},
            KubernetesPlatform,
            1,
            ["fl-0.s:29500", "fl-1.s:29500"],
        ),
        (TORCHRUN, TorchrunPlatform, 1, ["head:4000"] * 2),
        ({**TORCHRUN, "MASTER_ADDR": "::1"}, TorchrunPlatform, 1, ["[::1]:4000"] * 2),
        ({**TORCHRUN, "RANK": 0, "WORLD_SIZE": 1}, TorchrunPlatform, 0, None),
        ({**STEP, **INDEXED, **TORCHRUN}, TorchrunPlatform, 1, ["head:4000"] * 2),
    ],
)
def test_detection_ranks_and_conformance(launched, tmp_path, variables, kind, rank, addresses):
    launched(**variables, FEDCORE_CHECKPOINT_ROOT=tmp_path)
    platform = get_platform()
    assert type(platform) is kind
    assert platform.get_distributed_addresses() == (rank, addresses)
    assert platform.create_checkpoint_directories(["a"]) == [tmp_path / "a"]
    testing.check_platform(platform)


@pytest.mark.parametrize("kind", [SlurmPlatform, KubernetesPlatform, TorchrunPlatform])
def test_a_platform_chosen_off_its_cluster_runs_alone(launched, kind):
    launched()
    assert not kind.detected()
    assert kind().get_distributed_addresses() == (0, None)


def test_steps_that_share_a_node_meet_at_different_ports(launched):
    def first_address(job, step):
        launched(**{**STEP, "SLURM_JOB_ID": job, "SLURM_STEP_ID": step})
        return SlurmPlatform().get_distributed_addresses()[1][0]

    assert len({first_address(job, step) for job in range(20) for step in range(5)}) == 100


def test_a_pod_finds_its_job_in_its_host_name(launched, monkeypatch):
    launched(**POD, JOB_COMPLETION_INDEX=1, FEDCORE_RANKS=2)
    monkeypatch.setattr("socket.gethostname", lambda: "try-1-1")
    assert KubernetesPlatform().get_distributed_addresses()[1][0] == "try-1-0.try-1:29500"


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({**TORCHRUN, "RANK": 2}, "rank 2, but the job has only 2"),
        ({**TORCHRUN, "WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        ({**TORCHRUN, "WORLD_SIZE": 10**12}, "WORLD_SIZE must be a whole number up to"),
        ({**TORCHRUN, "MASTER_PORT": 70000}, "MASTER_PORT must be"),
        ({**POD, "FEDCORE_RANKS": 2}, "completionMode: Indexed"),
        ({**STEP, "SLURM_STEP_NODELIST": "one"}, "names 1 nodes, but"),
        ({**STEP, "SLURM_STEP_NODELIST": ""}, "SLURM_STEP_NODELIST is not set"),
        ({**STEP, "SLURM_STEP_TASKS_PER_NODE": "2x3"}, "not a Slurm task count"),
    ],
)
def test_bad_variables_stop_the_job_before_it_starts(launched, variables, words):
    launched(**variables)
    with pytest.raises(InvalidInput, match=words):
        seeded.federation()


def test_torchrun_under_slurm_records_the_job(launched):
    launched(**BATCH, **TORCHRUN)
    context = get_platform().get_platform_context()
    assert (context["slurm_job"], context["ranks"]) == ("77", 2)
    assert {"host", "torch", "git_commit", "devices"} <= context.keys()


def test_the_status_line_follows_a_new_last_round(launched, termination_log):
    async def shorten():
        async with seeded.federation(executor=InProcess()).start(paused=True) as run:
            await run.configure(rounds=2)
            await run.resume()
            await run.result()

    launched(**POD)
    asyncio.run(shorten())
    assert termination_log.read_text() == "completed, 2 of 2 rounds done\n"


def test_a_pod_leaves_its_last_words(launched, termination_log):
    launched(**POD, POD_NAME="fl-x7")
    result = seeded.federation(executor=InProcess()).run()
    assert termination_log.read_text() == "completed, 6 of 6 rounds done\n"
    assert result.store.last(events.RunStarted).context["kubernetes_pod"] == "fl-x7"

    StatusLine(termination_log)(events.RunFinished("failed", "x" * 9999, round=2))
    assert termination_log.read_text().startswith("failed, 2 rounds done: xx")
    assert termination_log.stat().st_size == 4096
