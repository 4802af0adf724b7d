#!/bin/sh
# One Covey node for each task:  sbatch covey.sbatch RUN [options of covey run]
# RUN must be on a disk that the compute nodes share. Submit the same line again to go on after the time limit.
#SBATCH --job-name=covey
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --signal=TERM@120

set -e
run=${1:?give a run folder}
shift
[ -e "$run/roster.json" ] || covey init "$run" "$@"

# The others go on if one node dies.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=0 covey node "$run" || true
covey gather "$run"
