#!/bin/bash
#SBATCH --job-name=twinrun
#SBATCH --ntasks=2
#SBATCH --time=01:00:00
#SBATCH --signal=TERM@60
#
# Compares the frameworks on as many workers as the job has tasks. From an activated environment:
#
#   sbatch --nodes=2 --ntasks=8 --gpus-per-task=1 compare.sbatch experiment=mnist_cnn out=runs/a
#
# A minute before the time is up, the workers stop. The same command then goes on from where they
# stopped. LAUNCHER=mpirun uses MPI in place of srun.
set -euo pipefail

"${LAUNCHER:-srun}" twinrun compare "$@"
