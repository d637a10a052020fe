"""What a job can see of its node: its files, network, GPUs, limits and variables."""
