"""Four hospitals go from Table 1 to a fitted model, and no row leaves any of them.

The sites run in this process, each with its own file, policy and audit log, and call a coordinator
on loopback. That is `fedcore serve` in another process, which is killed in the middle of the fit
and started again. The patients are made up.

    pip install ".[analytics,http,plots]"
    python docs/examples/four_hospitals.py [FOLDER]
"""

import asyncio
import json
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedcore import events, executors, open_run
from fedcore.analytics import GLM, Study, StudySite
from fedcore.cli import main as fedcore
from fedcore.errors import InvalidInput
from fedcore_adapters.http import SitePolicy, join

HOSPITALS = {"north": 420, "east": 310, "south": 180, "west": 60}
POLICY = SitePolicy(min_rows=20, min_cell=5, withhold=["name"], require=["SecureAggregation"])

TABLE_ONE = """
privacy = "SecureAggregation"

[study]
job = "describe"
by = "treatment"
"""
MODEL = """
privacy = "SecureAggregation"

[study]
job = "glm"
family = "binomial"
outcome = "relapse"
predictors = ["treatment", "age", "smoker"]
reference = { treatment = "placebo" }
"""


def write_patients(path, rows, seed):
    draw = np.random.default_rng(seed)
    lines = ["name,age,smoker,treatment,relapse"]
    for number in range(rows):
        age, smoker, drug = round(draw.normal(55 + 3 * seed, 11)), *(draw.random(2) < (0.3, 0.5))
        relapse = draw.logistic() < (age - 75) / 20 + 0.6 * smoker - 0.7 * drug
        words = (
            ["no", "yes"][int(smoker)],
            ["placebo", "drug"][int(drug)],
            ["no", "yes"][int(relapse)],
        )
        lines.append(f"Patient {number},{age if draw.random() > 0.03 else ''},{','.join(words)}")
    path.write_text("\n".join(lines) + "\n")


async def hospital(folder, name, port):
    """At a real hospital: fedcore join URL --data patients.csv --policy site.toml --standing"""
    await join(
        f"https://localhost:{port}",
        bundle=folder / "credentials" / "sites" / f"{name}.pem",
        setup=StudySite(folder / f"{name}.csv"),
        policy=POLICY,
        state_dir=folder / name,
        standing=True,
        executor=executors.InProcess(),
    )


async def coordinate(folder, study, port, *, kill_after=None):
    flags = ["--credentials", "credentials", "--run-dir", study, "--port", str(port)]
    command = [sys.executable, "-m", "fedcore", "serve", f"{study}.toml", *flags]
    coordinator = await asyncio.create_subprocess_exec(*command, cwd=folder)
    try:
        while kill_after and coordinator.returncode is None:
            if (answered := await asyncio.to_thread(questions, folder / study)) >= kill_after:
                print(f"Killing the coordinator after {answered} questions.", flush=True)
                return
            await asyncio.sleep(0.05)
        if await coordinator.wait():
            sys.exit("The coordinator failed.")
    finally:
        with suppress(ProcessLookupError):
            coordinator.kill()
        await coordinator.wait()


def questions(run_dir):
    with suppress(InvalidInput), open_run(run_dir) as store:  # It may not exist yet.
        return len(store.events(events.RoundCompleted))
    return 0


async def consortium(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sites = [asyncio.create_task(hospital(folder, name, port)) for name in HOSPITALS]
    try:
        await coordinate(folder, "table-one", port)
        await coordinate(folder, "model", port, kill_after=8)
        await coordinate(folder, "model", port)
    finally:
        for site in sites:
            site.cancel()
        await asyncio.wait(sites)


def main(folder):
    for seed, (name, rows) in enumerate(HOSPITALS.items()):
        write_patients(folder / f"{name}.csv", rows, seed)
    (folder / "table-one.toml").write_text(TABLE_ONE)
    (folder / "model.toml").write_text(MODEL)
    fedcore(["credentials", str(folder / "credentials"), "--sites", *HOSPITALS])
    asyncio.run(consortium(folder))

    served = json.loads((folder / "model" / "results" / "result.json").read_text())
    job = GLM(
        "relapse", ["treatment", "age", "smoker"], "binomial", reference={"treatment": "placebo"}
    )
    simulated = Study(job, {name: folder / f"{name}.csv" for name in HOSPITALS}).run()
    print("Equal to a simulation, bit for bit:", served["coefficients"] == simulated.coefficients)
    print(f"To see all that one site sent: fedcore audit {folder / 'west'}")


if __name__ == "__main__":
    where = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="four-hospitals-"))
    where.mkdir(parents=True, exist_ok=True)
    main(where.resolve())
