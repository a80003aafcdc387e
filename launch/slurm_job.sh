#!/usr/bin/env bash
# The batch script that slurm.sh submits. Slurm runs a copy, so the checkout is an argument.
set -uo pipefail
root=$1 python=$2 max_restarts=$3
shift 3
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"

# Only scancel, or a requeue by Slurm itself, signals this shell. It then waits for the save.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

# Some versions of srun do not take this from the job.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-}
[[ $SRUN_CPUS_PER_TASK ]] || unset SRUN_CPUS_PER_TASK
srun --wait=60 "$python" -m mrfpn_jax.main "$@"
status=$?

if ! $ended_by_slurm && is_resumable "$status"; then
  if ((status == 143 || ${SLURM_RESTART_COUNT:-0} < max_restarts)); then
    echo "Requeuing after exit status $status" >&2
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
