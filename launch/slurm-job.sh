#!/usr/bin/env bash
# The job that launch/slurm.sh submits. With ssmjax already on PATH, give it to sbatch yourself.
#SBATCH --job-name=ssmjax
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --export=ALL
set -euo pipefail

# The warning before the time limit goes to the tasks alone. A SIGTERM here means that Slurm is ending the job: stay
# while the tasks save, and leave it to Slurm, which requeues a preempted job and not a cancelled one.
ending=false
trap 'ending=true' TERM

if ((${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES} > 1)); then
  set -- "$@" --distributed
fi
status=0
# The first task to exit with 143 must not have the one that is saving killed.
srun --kill-on-bad-exit=0 ssmjax "$@" || status=$?
if [[ $status == 143 && $ending == false ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
