#!/usr/bin/env bash
# Submits a job that requeues itself after pre-emption, its time limit or a lost node.
#
#   launch/slurm.sh [--dry-run] [SBATCH_OPTION...] -- ARGUMENT...
#   launch/slurm.sh --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 -- --config=mrfpn_d1_pod
#
# The arguments are those of mrfpn. Ask for one task per GPU, or one per node.
# PYTHON picks the interpreter (default: that of .venv). After MAX_RESTARTS restarts
# (default 20), a failure is final; a stop that saved is always requeued.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"

if [[ ${1:-} == --dry-run ]]; then dry_run=true && shift; fi
# The signal comes early enough to save. Later options win, so the user's go last.
options=(--job-name=mrfpn --requeue --open-mode=append --signal=TERM@120)
while (($#)) && [[ $1 != -- ]]; do
  options+=("$1")
  shift
done
(($# > 1)) || usage
shift

run sbatch "${options[@]}" "$root/launch/slurm_job.sh" \
  "$root" "${PYTHON:-$root/.venv/bin/python}" "${MAX_RESTARTS:-20}" "$@"
