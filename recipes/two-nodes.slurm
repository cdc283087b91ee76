#!/bin/bash
# From the checkout: sbatch recipes/two-nodes.slurm [key=value ...]
# The output directory must be on a file system that both nodes share. A requeued job resumes by itself.
#SBATCH --job-name=pointrft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
# Ten minutes before the time limit the ranks finish their step and save, and torchrun waits for that.
#SBATCH --signal=TERM@600
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun .venv-sglang/bin/torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
    -m pointrft rft recipes/rft-7b.toml "$@"
