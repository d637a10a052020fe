"""A pod's container as the node sees it: its launcher, its namespaces and its files."""
