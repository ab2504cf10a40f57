#!/bin/bash
# Usage: sbatch requeue.sbatch RUN COMMAND...
# COMMAND is one rank. It saves to and loads from the folder RUN. See docs/requeue.md.
#SBATCH --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=4:00:00
#SBATCH --requeue --open-mode=append --signal=B:USR1@600
set -u
run=$1
shift
: "${MAX_RESTARTS:=100}" "${MAX_FAILURES:=3}" "${SAVE_SECONDS:=480}" "${ROLLBACK:=}" "${KEEP:=}"
failures=requeue-$SLURM_JOB_ID.failures

stop() {
    echo "not requeued: $1" >&2
    exit 1
}

requeue() {
    ((${SLURM_RESTART_COUNT:-0} < MAX_RESTARTS)) || stop "it has restarted $MAX_RESTARTS times"
    scontrol requeue Incomplete "$SLURM_JOB_ID"  # "Incomplete" leaves a cancelled job alone.
    exit
}

is_late=
trap is_late=1 USR1

export MEGATRON_CKPT_FIX_RECOVER=1
if [[ $ROLLBACK && -d $run ]]; then
    megatron-ckpt-fix rollback "$run" || stop "there is no checkpoint to resume from"
fi
if [[ $KEEP && -d $run ]]; then
    megatron-ckpt-fix prune "$run" --keep "$KEEP" --yes || echo "training without a prune" >&2
fi
[[ $is_late ]] && requeue

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500}
# In the background, since bash runs no trap while it waits for a command in the foreground.
srun --kill-on-bad-exit=1 bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    exec megatron-ckpt-fix run -- "$@"' rank "$@" &
step=$!
wait $step
status=$?

if [[ $is_late ]]; then
    scancel --signal=TERM "$SLURM_JOB_ID"  # It reaches the ranks, and not this script.
    timeout "$SAVE_SECONDS" tail --pid=$step --sleep-interval=0.1 -f /dev/null
    rm -f "$failures"
    requeue
elif ((status == 0)); then
    rm -f "$failures"
    exit 0
fi

echo "status $status" >>"$failures"
(($(wc -l <"$failures") < MAX_FAILURES)) || stop "it has failed $MAX_FAILURES times in a row"
if [[ -d $run ]]; then
    megatron-ckpt-fix rollback "$run"
    (($? != 1)) || stop "there is no checkpoint to resume from"
fi
requeue
