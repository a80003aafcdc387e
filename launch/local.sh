#!/usr/bin/env bash
# Runs one job as several processes on this machine, each with one GPU if there are any.
#
#   launch/local.sh [--dry-run] PROCESSES ARGUMENT...
#
# The arguments are those of mrfpn. PYTHON picks the interpreter (default: that of .venv).
set -eo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=launch/common.sh
source "$root/launch/common.sh"

if [[ ${1:-} == --dry-run ]]; then dry_run=true && shift; fi
[[ ${1:-} =~ ^[1-9][0-9]*$ && $# -gt 1 ]] || usage
count=$1
shift
python=${PYTHON:-$root/.venv/bin/python}
port=$("$python" -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])')

# Each process gets a group of its own, so that Ctrl-C reaches it once, from here.
set -m
pids=()
trap 'kill -INT "${pids[@]}" 2>/dev/null || true' INT
trap 'kill -TERM "${pids[@]}" 2>/dev/null || true' TERM HUP
for ((index = 0; index < count; index++)); do
  command=(
    env "JAX_COORDINATOR_ADDRESS=127.0.0.1:$port" "JAX_COORDINATOR_BIND_ADDRESS=127.0.0.1:$port"
    "JAX_NUM_PROCESSES=$count" "JAX_PROCESS_ID=$index" "JAX_LOCAL_DEVICE_IDS=$index"
    "$python" -m mrfpn_jax.main "$@"
  )
  if $dry_run; then
    quoted "${command[@]}"
  else
    "${command[@]}" </dev/null &
    pids+=($!)
  fi
done
set +m

# The first failure is the cause, so its status is the job's.
status=0
while ((${#pids[@]})); do
  for index in "${!pids[@]}"; do
    kill -0 "${pids[index]}" 2>/dev/null && continue
    ended=0
    wait "${pids[index]}" || ended=$?
    unset 'pids[index]'
    if ((ended && !status)); then
      status=$ended
      kill -TERM "${pids[@]}" 2>/dev/null || true
    fi
  done
  sleep 0.1 || true
done
exit "$status"
