#!/bin/bash
# One federation on all of a job's tasks. Its arguments go to `fedcore run`:
#
#     sbatch --nodes=4 --ntasks=32 fedcore.sbatch experiment.toml
#
# Two minutes before the time limit, the run stops cleanly and the job goes back in the queue.
# After that, or after pre-emption, it goes on from its last completed round.
#
#SBATCH --job-name=fedcore
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, and so its run folder. Every node must be able to see the folder.
# Rank 0 still saves and uploads after the others have left, so their exit must not end the step.
srun --kill-on-bad-exit=0 --wait=0 fedcore run "$@" --run-dir "runs/slurm-$SLURM_JOB_ID"
status=$?

if [ "$status" -eq 130 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
