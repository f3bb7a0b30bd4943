#!/bin/bash
#SBATCH --job-name=twinrun
#SBATCH --ntasks=2
#SBATCH --time=01:00:00
#SBATCH --signal=B:TERM@60
#
# Compares the frameworks on as many workers as the job has tasks. From an activated environment:
#
#   sbatch --nodes=2 --ntasks=8 --ntasks-per-node=4 --gpus-per-node=4 compare.sbatch out=runs/a
#
# twinrun gives each task one of its node's GPUs. With --gpus-per-task, Slurm would hide the others
# from it, and NCCL could not reach them peer to peer.
#
# A minute before the time is up, the workers stop. The same command then goes on from where they
# stopped. LAUNCHER=mpirun uses MPI in place of srun.
set -euo pipefail

# Slurm's signal would miss the ranks that mpirun starts on this node, and a launcher that gets it
# kills its ranks at once. So this script takes it, and passes it to the ranks here, which stop all.
pids=$(mktemp)
trap 'rm -f "$pids"' EXIT
rank='[ "$(uname -n)" != "$1" ] || echo $$ >> "$2"; shift 2; exec twinrun compare "$@"'
"${LAUNCHER:-srun}" bash -c "$rank" rank "$(uname -n)" "$pids" "$@" &
launcher=$!
trap 'xargs -r kill -TERM < "$pids" || true; wait "$launcher"; exit $?' TERM
wait "$launcher"
