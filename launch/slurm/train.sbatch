#!/usr/bin/env bash
# sbatch [sbatch options] launch/slurm/train.sbatch [--config FILE_OR_NAME] [key=value ...]
# Submit from the checkout, or set MEGARL_ROOT to it. docs/slurm.md has the rest.
#SBATCH --job-name=megarl
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# SLURM runs a copy of this file, so its own path says nothing.
root=${MEGARL_ROOT:-${SLURM_SUBMIT_DIR:?submit this script with sbatch}}
# shellcheck source=launch/slurm/job.sh
source "$root/launch/slurm/job.sh"

torchrun=$root/.venv/bin/torchrun
[[ -x $torchrun ]] || torchrun=$(command -v torchrun) ||
  fail "there is no torchrun. Run launch/setup.sh, or activate your environment before sbatch."
run_job "$torchrun" "$@"
