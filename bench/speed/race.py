"""Every runner on every workload, in turns, so that a slow spell of the machine hits them all."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from msgspec import Struct

from bench import sandbox
from bench.machine import hardware, peer_python
from bench.speed.inputs import Inputs
from bench.speed.launch import RunnerFailed, run_trial
from bench.speed.results import Figures, Repeat, Results
from bench.speed.runners import RUNNERS, entrants, setting
from bench.speed.trial import Trial
from bench.speed.workloads import WORKLOADS
from fedcore.executors.cores import usable_cores


class Race(Struct, frozen=True, kw_only=True):
    """None stands for each runner's or workload's own default."""

    workloads: list[str]
    runners: list[str] | None
    repeats: int | None
    rounds: int | None
    device: str
    pfl_processes: int | None

    def run(self) -> Results:
        skipped: dict[str, str] = {}
        with tempfile.TemporaryDirectory(prefix="fedcore-speed-") as folder:
            figures = {name: self._heat(name, Path(folder), skipped) for name in self.workloads}
        gpu = f", {torch.cuda.get_device_name(self.device)}" if "cuda" in self.device else ""
        return Results(
            hardware=f"{hardware()}, torch {torch.__version__}{gpu}",
            device=self.device,
            figures=figures,
            skipped=skipped,
        )

    def _heat(self, workload: str, folder: Path, skipped: dict[str, str]) -> dict[str, Figures]:
        inputs = Inputs(folder, workload)
        turns = {n: self.repeats or RUNNERS[n].repeats for n in entrants(workload, self.runners)}
        repeats: dict[str, list[Repeat]] = {name: [] for name in turns}
        figures = {}
        for turn in range(max(turns.values(), default=0)):
            for name in turns:
                if turn >= turns[name] or {name, f"{name} on {workload}"} & skipped.keys():
                    continue
                try:
                    python = _installed(name)
                except (OSError, subprocess.CalledProcessError) as error:
                    skipped[name] = f"It could not be set up: {error}"
                    continue
                print(f"{workload}: {name}, {turn + 1} of {turns[name]}", file=sys.stderr)
                with tempfile.TemporaryDirectory(dir=folder) as outputs:
                    trial = self._trial(name, workload, folder, outputs, watched=not turn)
                    try:
                        repeats[name].append(run_trial(RUNNERS[name], python, trial, inputs))
                    except RunnerFailed as error:
                        skipped[f"{name} on {workload}"] = str(error)
                        continue
                figures[name] = Figures.of(
                    repeats[name], processes=trial.processes, threads=trial.threads
                )
        return figures

    def _trial(
        self, runner: str, workload: str, inputs: Path, outputs: str, *, watched: bool
    ) -> Trial:
        processes, threads = setting(
            runner,
            workload,
            cores=usable_cores(),
            device=self.device,
            pfl_processes=self.pfl_processes,
        )
        return Trial(
            name=workload,
            rounds=self.rounds or WORKLOADS[workload].rounds,
            device=self.device,
            processes=processes,
            threads=threads,
            inputs=str(inputs),
            outputs=outputs,
            watched=watched,
        )


def _installed(runner: str) -> Path | None:
    requirement = RUNNERS[runner].requirement
    if requirement and not sandbox.available():
        raise OSError("its loopback-only sandbox needs Linux, root and iproute2.")
    return peer_python(runner, requirement, base=RUNNERS[runner].python) if requirement else None
