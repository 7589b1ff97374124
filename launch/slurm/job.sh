# shellcheck shell=bash
# What the sbatch scripts share: one torchrun on each node, and a save and requeue near the limit.

fail() { echo "megarl: error: $*" >&2; exit 1; }

# After sbatch --export=NONE, srun would drop the variables that are set here.
srun_options=(--ntasks-per-node=1 --export=ALL)

# Runs on each node, with the first node's name as $0, and sets two of torchrun's options from
# SLURM's names. torchrun would go by the host's full name, which other hosts may not know.
# shellcheck disable=SC2016
on_each_node='export PET_LOCAL_ADDR=${PET_LOCAL_ADDR:-$SLURMD_NODENAME}
[[ $SLURMD_NODENAME == "$0" ]] && is_host=1 || is_host=0
export PET_RDZV_CONF=is_host=$is_host${PET_RDZV_CONF:+,$PET_RDZV_CONF}
exec "$@"'

# run_job TORCHRUN [selftest] [arguments of that command, or of `megarl train`]
run_job() {
  local torchrun=$1 command=train hosts first ranks port step status warned=
  shift
  if [[ ${1:-} == selftest ]]; then
    command=selftest
    shift
  fi
  [[ ${SLURM_JOB_NODELIST:-} ]] || fail "SLURM_JOB_NODELIST is not set. Submit with sbatch."
  hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST") && [[ $hosts ]] ||
    fail "scontrol cannot expand the node list $SLURM_JOB_NODELIST"
  first=${hosts%%$'\n'*}
  ranks=${MEGARL_RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-}}
  [[ $ranks ]] || fail "the job has no GPUs. Add --gpus-per-node, or set MEGARL_RANKS_PER_NODE."
  # One for each job, below the range that the kernel hands out by itself.
  port=${MEGARL_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

  # The warning reaches the ranks as a file. As a signal it would make torchrun end with an
  # error, and a failed save could not be told from a good one.
  export MEGARL_STOP_FILE=$PWD/.megarl-stop-$SLURM_JOB_ID
  rm -f "$MEGARL_STOP_FILE"
  trap 'warned=1; touch "$MEGARL_STOP_FILE"' USR1
  [[ $command == train ]] || trap ':' USR1 # there is nothing to save or to requeue
  trap ':' TERM # the ranks get it too, and need the job alive while they save

  srun "${srun_options[@]}" --kill-on-bad-exit=0 --wait=120 \
    bash -c "$on_each_node" "$first" "$torchrun" \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="$ranks" \
    --rdzv-backend=c10d \
    --rdzv-endpoint="$first:$port" \
    --rdzv-id="$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}" \
    --max-restarts="${MEGARL_MAX_RESTARTS:-0}" \
    --shutdown-timeout=600 \
    "${root:?}/launch/$command.py" "$@" &
  step=$!
  # A trapped signal ends `wait` early.
  while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
  wait "$step" && status=0 || status=$?

  rm -f "$MEGARL_STOP_FILE"
  if [[ $warned && $status == 0 ]]; then
    echo "megarl: saved before the time limit; requeueing job $SLURM_JOB_ID"
    scontrol requeue "$SLURM_JOB_ID"
  fi
  return "$status"
}
