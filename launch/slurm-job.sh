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

job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # the plain id of one element also stands for the whole array
fi
if [[ $1 == sweep ]] && ((${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES} > 1)); then
  echo "error: a sweep takes one task. For more cards, give sbatch --array, or the sweep --parallel." >&2
  exit 2
elif [[ $1 == sweep && -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  if ((${SLURM_ARRAY_TASK_MAX:?} - ${SLURM_ARRAY_TASK_MIN:?} + 1 != SLURM_ARRAY_TASK_COUNT)); then
    echo "error: a sweep's array must have no gaps. Write it like --array 1-8." >&2
    exit 2
  fi
  set -- "$@" --share "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1))/$SLURM_ARRAY_TASK_COUNT"
elif ((${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES} > 1)); then
  set -- "$@" --distributed
fi
status=0
# The first task to exit with 143 must not have the one that is saving killed. Some versions of srun do not inherit the
# job's --cpus-per-task, and would give each task one core.
srun --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} ssmjax "$@" || status=$?
if [[ $status == 143 && $ending == false ]]; then
  scontrol requeue "$job"
fi
exit "$status"
