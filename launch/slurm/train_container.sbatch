#!/usr/bin/env bash
# MEGARL_IMAGE=IMAGE sbatch [sbatch options] launch/slurm/train_container.sbatch [arguments]
# As train.sbatch, inside a container, through SLURM's pyxis plug-in. The image holds the packages;
# the checkout is mounted. MEGARL_MOUNTS adds mounts, as SOURCE:TARGET,SOURCE:TARGET.
#SBATCH --job-name=megarl
#SBATCH --ntasks-per-node=1
# --exclusive grants a node's cores and GPUs, but not its memory, which offloading needs.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

root=${MEGARL_ROOT:-${SLURM_SUBMIT_DIR:?submit this script with sbatch}}
# shellcheck source=launch/slurm/job.sh
source "$root/launch/slurm/job.sh"

[[ ${MEGARL_IMAGE:-} ]] || fail "set MEGARL_IMAGE to a container image"
mounts=$root:$root
[[ $PWD == "$root" ]] || mounts+=,$PWD:$PWD
srun_options+=(
  --container-image="$MEGARL_IMAGE"
  --container-mounts="$mounts${MEGARL_MOUNTS:+,$MEGARL_MOUNTS}"
  --container-workdir="$PWD"
)
run_job torchrun "$@"
