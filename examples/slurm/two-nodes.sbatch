#!/bin/bash
#SBATCH --job-name=two-nodes
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=URG@120

# Usage: sbatch two-nodes.sbatch ../frameworks/with_trainer.py --steps 1000
# On GPUs, add --gpus-per-node, and make --nproc-per-node the same.

trap : TERM  # The script must outlast Slurm's SIGTERM, or the step would end with it.
first=$(scontrol show hostnames | head -n 1)
srun decamp exec --grace 2m --every 15m -- sh -c '
    exec torchrun --nnodes "$DECAMP_MEMBERS" --node-rank "$DECAMP_RANK" --nproc-per-node 1 "$@"
' sh --master-addr "$first" --master-port $((20000 + RANDOM % 10000)) "$@"
