#!/bin/sh
# Trains on two nodes, with two ranks on each. Submit it from a checkout, in an environment
# that has switchsum and the SWITCHSUM_* settings of your controller:
#
#     sbatch examples/train.sbatch --epochs 2
#
#SBATCH --job-name=digits
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Jobs that share a node need different ports.
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

srun --kill-on-bad-exit sh -c \
    'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec python "$@"' \
    rank examples/train_digits.py "$@"
