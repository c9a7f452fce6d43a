#!/bin/bash
# Trains across machines, and carries on after pre-emption or the time limit:
#
#     sbatch --nodes=4 scripts/slurm.sh --config olmoe_1b_7b
#
# Arguments go to `fit`. Add your site's partition and account, and keep one task for each GPU.
#SBATCH --job-name=moe
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@600
set -uo pipefail

# A requeued job keeps its id, so it finds its own run folder and continues the run.
run_dir="runs/$SLURM_JOB_NAME-$SLURM_JOB_ID"
previous=
for argument in "$@"; do
    if [[ $argument == --run_dir=* ]]; then
        run_dir=${argument#--run_dir=}
    elif [[ $previous == --run_dir ]]; then
        run_dir=$argument
    fi
    previous=$argument
done
run_dir=${run_dir/#\~/$HOME}

# What each task runs: the run folder, and then the command. SLURM sends SIGUSR1 before the time limit, and
# `fit` then saves and exits with 128 + the signal. The first task, which writes the checkpoint, requeues the
# job. It decides that itself, because srun's status may be that of any task.
run_task() {
    local run_dir=$1
    shift
    local checkpoint=$run_dir/checkpoints/last.ckpt
    local saved_before saved_after status
    trap : USR1 TERM # `fit` gets these signals too, and this shell must wait for it

    saved_before=$(stat --dereference --format=%y "$checkpoint" 2>/dev/null)
    "$@"
    status=$?
    saved_after=$(stat --dereference --format=%y "$checkpoint" 2>/dev/null)

    if ((status != 128 + $(kill -l USR1))); then
        return "$status" # after pre-emption, SLURM requeues the job itself
    fi
    if ((SLURM_PROCID != 0)); then
        return 0 # or srun would kill the first task before it has requeued the job
    fi
    if [[ -e $run_dir/summary.json ]]; then
        return 0 # the warning came in the last step, and the run has finished
    fi
    # Tokenising keeps its progress, so a job without a new checkpoint is requeued too. But a time limit
    # that is too short for the first step would requeue it for ever.
    if [[ $saved_after == "$saved_before" ]] && ((${SLURM_RESTART_COUNT:-0} >= 10)); then
        return "$status"
    fi
    if [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then # SLURM_JOB_ID may stand for the whole array
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
}

export SLURM_KILL_BAD_EXIT=1 # when one task fails, srun ends the others
trap : TERM                  # on pre-emption, wait for the tasks to write their checkpoint

srun bash -c "$(declare -f run_task); run_task \"\$@\"" bash "$run_dir" \
    "${PYTHON:-.venv/bin/python}" -m moe_lightning fit --run_dir="$run_dir" \
    --trainer.num_nodes="$SLURM_NNODES" --trainer.devices="$SLURM_NTASKS_PER_NODE" "$@"
