#!/usr/bin/env bash
# sbatch [sbatch options] launch/slurm/train.sbatch [--config FILE_OR_NAME] [key=value ...]
# sbatch [sbatch options] launch/slurm/train.sbatch selftest [key=value ...]
# Submit from the checkout, or set MEGARL_ROOT to it. docs/slurm.md has the rest.
#SBATCH --job-name=megarl
#SBATCH --ntasks-per-node=1
# --exclusive grants a node's cores and GPUs, but not its memory, which offloading needs.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# SLURM runs a copy of this file, so its own path says nothing.
root=${MEGARL_ROOT:-${SLURM_SUBMIT_DIR:?submit this script with sbatch}}
# shellcheck source=launch/slurm/job.sh
source "$root/launch/slurm/job.sh"

venv=${MEGARL_VENV:-.venv}
[[ $venv == /* ]] || venv=$root/$venv
torchrun=$venv/bin/torchrun
[[ -x $torchrun || ! ${MEGARL_VENV:-} ]] || fail "MEGARL_VENV: there is no $torchrun"
[[ -x $torchrun ]] || torchrun=$(command -v torchrun) ||
  fail "there is no torchrun. Run launch/setup.sh, or activate your environment before sbatch."
export PATH=${torchrun%/*}:$PATH # as if activated: kernels that compile at run time call its ninja
run_job "$torchrun" "$@"
